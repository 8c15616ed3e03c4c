"""Losses. `reduction` is "mean", "sum" or "none". Half floats are computed in float32, and rounded once."""

from plait import ops
from plait.array.arguments import require_choice
from plait.errors import ArgumentError, DTypeError
from plait.ir import dtypes
from plait.nn.arguments import number, probability, strict
from plait.ops import Tensor
from plait.ops.axes import as_integer
from plait.ops.sources import TensorLike, floating

_REDUCTIONS = ("mean", "sum", "none")


@strict
def mse_loss(input: TensorLike, target: TensorLike, *, reduction: str = "mean") -> Tensor:
    """The squared error."""
    loss = _Loss("mse_loss", input, reduction)
    error = loss.x - loss.like_input(target)
    return loss.reduced(error * error)


@strict
def l1_loss(input: TensorLike, target: TensorLike, *, reduction: str = "mean") -> Tensor:
    """The absolute error."""
    loss = _Loss("l1_loss", input, reduction)
    return loss.reduced(abs(loss.x - loss.like_input(target)))


@strict
def huber_loss(input: TensorLike, target: TensorLike, reduction: str = "mean", delta: float = 1.0) -> Tensor:
    """Half the squared error up to an error of `delta`, and a straight line from there."""
    loss = _Loss("huber_loss", input, reduction)
    loss.require(number("delta", delta) > 0, "delta to be above 0", delta)
    return loss.reduced(_huber(loss.x - loss.like_input(target), delta))


@strict
def smooth_l1_loss(input: TensorLike, target: TensorLike, *, reduction: str = "mean", beta: float = 1.0) -> Tensor:
    """`huber_loss` divided by its threshold `beta`, so that the line has slope 1."""
    loss = _Loss("smooth_l1_loss", input, reduction)
    loss.require(number("beta", beta) >= 0, "beta to be at least 0", beta)
    error = loss.x - loss.like_input(target)
    return loss.reduced(_huber(error, beta) / beta if beta else abs(error))


@strict
def binary_cross_entropy(
    input: TensorLike, target: TensorLike, weight: TensorLike | None = None, *, reduction: str = "mean"
) -> Tensor:
    """For an `input` of probabilities. Logarithms stop at -100, so that certainty has a finite cost."""
    loss = _Loss("binary_cross_entropy", input, reduction)
    p, y = loss.x, loss.like_input(target)
    # A certainty that is wrong must still be pushed back: by PyTorch's slope, or by one that float16 can hold.
    slope = 2048 if loss.dtype == dtypes.float16 else 1e12
    yes = ops.where(p == 0, slope * p - 100, ops.maximum(ops.log(ops.where(p == 0, 1, p)), -100))
    no = ops.where(p == 1, slope * (1 - p) - 100, ops.log1p(-ops.where(p == 1, 0, p)))
    return loss.reduced(-loss.weighted(y * yes + (1 - y) * no, weight))


@strict
def binary_cross_entropy_with_logits(
    input: TensorLike,
    target: TensorLike,
    weight: TensorLike | None = None,
    *,
    reduction: str = "mean",
    pos_weight: TensorLike | None = None,
) -> Tensor:
    """`binary_cross_entropy` of `sigmoid(input)`, without overflow. `pos_weight` scales the cost of the ones."""
    loss = _Loss("binary_cross_entropy_with_logits", input, reduction)
    x, y = loss.x, loss.like_input(target)
    return loss.reduced(
        loss.weighted(loss.weighted(y, pos_weight) * ops.softplus(-x) + (1 - y) * ops.softplus(x), weight)
    )


@strict
def kl_div(input: TensorLike, target: TensorLike, *, reduction: str = "mean", log_target: bool = False) -> Tensor:
    """For an `input` of log probabilities. The reduction "batchmean" gives the mean divergence of a batch."""
    loss = _Loss("kl_div", input, reduction, (*_REDUCTIONS, "batchmean"))
    x, y = loss.x, loss.like_input(target)
    p, logs = (ops.exp(y), y) if log_target else (y, ops.log(ops.where(y == 0, 1, y)))
    terms = p * ops.where(p == 0, 0, logs - x)
    return loss.reduced(terms, x.type.shape[0] if reduction == "batchmean" and x.ndim else None)


@strict
def nll_loss(
    input: TensorLike,
    target: TensorLike,
    weight: TensorLike | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    """`cross_entropy` for an `input` of log probabilities, and integer labels."""
    loss, ignored = _Loss("nll_loss", input, reduction), as_integer("nll_loss", ignore_index)
    return _of_labels(loss, loss.classes_last(loss.x), ops.asarray(target), weight, ignored, 0.0)


@strict
def cross_entropy(
    input: TensorLike,
    target: TensorLike,
    weight: TensorLike | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """For logits [batch, classes, ...], and integer labels [batch, ...] or probabilities shaped like the logits.

    `weight` has one factor for each class. The mean over labels is weighted by it, and leaves out `ignore_index`.
    """
    loss, labels = _Loss("cross_entropy", input, reduction), ops.asarray(target)
    ignored, smoothing = as_integer(loss.name, ignore_index), probability("label_smoothing", label_smoothing)
    logs = ops.log_softmax(loss.classes_last(loss.x), -1)
    if not dtypes.is_float(labels.dtype):
        return _of_labels(loss, logs, labels, weight, ignored, smoothing)
    loss.require(ignored < 0, "integer labels with ignore_index", labels.type)
    shares = loss.classes_last(loss.like_input(labels, "integer labels, or probabilities with the input's shape"))
    if smoothing:
        shares = shares * (1 - smoothing) + smoothing / ops.asarray(logs.type.shape[-1], logs.dtype)
    return loss.reduced(-ops.sum(_by_class(loss, shares, weight) * logs, -1))


class _Loss:
    """The checks and the last step that all losses share. `x` is the input, widened."""

    def __init__(self, name: str, input: TensorLike, reduction: str, choices: tuple[str, ...] = _REDUCTIONS) -> None:
        require_choice(name, "reduction", reduction, choices)
        self.name, self._reduction, self._input = name, reduction, floating(input)
        self.x, self.dtype = ops.widened(self._input), self._input.dtype

    def require(self, holds: bool, need: str, got: object) -> None:
        if not holds:
            raise ops.complain(self.name, need, got, kind=ArgumentError)

    def like_input(self, target: TensorLike, need: str = "a target with the input's shape") -> Tensor:
        """A target never broadcasts: [n] against [n, 1] would compare every pair."""
        y = ops.asarray(target, self.x.dtype)
        return ops.conform(y, self.x.type.shape, ops.Complaint(self.name, need, (self._input.type, y.type)))

    def weighted(self, terms: Tensor, weight: TensorLike | None) -> Tensor:
        return terms if weight is None else terms * ops.broadcast_to(ops.asarray(weight, terms.dtype), terms.type.shape)

    def classes_last(self, x: Tensor) -> Tensor:
        if not x.ndim:
            raise ops.complain(self.name, "an input with an axis of classes", x.type)
        return ops.moveaxis(x, min(1, x.ndim - 1), -1)

    def reduced(self, terms: Tensor, divisor: TensorLike | None = None) -> Tensor:
        if self._reduction != "none":
            count = terms.type.size if divisor is None else divisor
            terms = ops.sum(terms) if self._reduction == "sum" else ops.sum(terms) / count
        return terms.astype(self.dtype)


def _huber(error: Tensor, delta: float) -> Tensor:
    size = abs(error)
    near = ops.where(size < delta, error, 0)
    return ops.where(size < delta, 0.5 * near * near, delta * (size - 0.5 * delta))


def _by_class(loss: _Loss, x: Tensor, weight: TensorLike | None) -> Tensor:
    if weight is None:
        return x
    factors = ops.asarray(weight, x.dtype)
    complaint = ops.Complaint(loss.name, "one weight for each class", (factors.type, loss.x.type))
    return x * ops.conform(factors, x.type.shape[-1:], complaint)


def _of_labels(
    loss: _Loss, logs: Tensor, labels: Tensor, weight: TensorLike | None, ignored: int, smoothing: float
) -> Tensor:
    if not dtypes.is_integer(labels.dtype):
        raise ops.complain(loss.name, "integer labels", labels.type, kind=DTypeError)
    complaint = ops.Complaint(loss.name, "one label for each row of scores", (loss.x.type, labels.type))
    labels, classes = ops.conform(labels.astype(dtypes.int64), logs.type.shape[:-1], complaint), logs.type.shape[-1]
    counted = labels != ignored
    labels = ops.checked(ops.where(counted, labels, 0), classes, labels=True)
    # A comparison, unlike a gather, has a derivative that fuses with that of the softmax.
    chosen = labels[..., None] == ops.iota(classes)
    logs = _by_class(loss, logs, weight)
    terms = ops.sum(ops.where(chosen, logs, 0), -1)
    if smoothing:
        terms = (1 - smoothing) * terms + smoothing * ops.mean(logs, -1)
    shares = 1.0 if weight is None else ops.lookup(ops.asarray(weight, logs.dtype), labels, 0)
    return loss.reduced(ops.where(counted, -terms, 0), ops.sum(counted.astype(logs.dtype) * shares))
