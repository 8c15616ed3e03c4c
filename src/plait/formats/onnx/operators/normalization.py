"""Normalisations."""

from collections.abc import Sequence

from plait import ops
from plait.errors import ArgumentError
from plait.formats.onnx.operators.reductions import euclidean_norm, root
from plait.formats.source.arguments import named_type, require_at_least, require_rank, rounding_once
from plait.formats.source.converters import converts
from plait.ir import dtypes, sizes
from plait.layers.normalization import inverse_rms, moments, standardize_groups
from plait.ops import Complaint, Tensor, Window
from plait.ops.shapes import along


def _stashed(x: Tensor, stash_type: int) -> Tensor:
    """`x` in the type for statistics, unless it has more digits than that already."""
    return x.astype(dtypes.promote(x.dtype, named_type(stash_type, "stash_type")))


def _per_channel(operation: str, values: Tensor, x: Tensor) -> Tensor:
    complaint = Complaint(operation, "one value for each channel", (values.type, x.type))
    return along(ops.conform(values, x.shape[1:2], complaint), 1, x).astype(x.dtype)


@converts("LayerNormalization")
def layer_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    outputs: int,
) -> list[Tensor]:
    axes = range(ops.normalize_axis("LayerNormalization", axis, x), x.ndim)
    wide = _stashed(x, stash_type)
    y = ops.standardize(wide, axes, epsilon).astype(x.dtype) * ops.broadcast_to(scale, x.shape)
    y = (y if bias is None else y + ops.broadcast_to(bias, x.shape)).astype(x.dtype)
    if outputs == 1:
        return [y]
    mean, variance = moments(wide, axes)
    stash = named_type(stash_type, "stash_type")
    return [y, mean.astype(stash), (1 / ops.sqrt(variance + epsilon)).astype(stash)]


@converts("RMSNormalization")
@converts("SimplifiedLayerNormalization")
def rms_normalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Tensor]:
    axes = range(ops.normalize_axis("RMSNormalization", axis, x), x.ndim)
    wide = _stashed(x, stash_type)
    inverse = inverse_rms(wide, axes, epsilon)
    y = (wide * inverse).astype(scale.dtype) * ops.broadcast_to(scale, x.shape)
    return [y, inverse.astype(named_type(stash_type, "stash_type"))]


@converts("InstanceNormalization")
@rounding_once
def instance_normalization(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    require_rank("InstanceNormalization", x, 2)
    scale, bias = (_per_channel("InstanceNormalization", values, x) for values in (scale, bias))
    return ops.standardize(x, range(2, x.ndim), epsilon) * scale + bias


@converts("GroupNormalization")
@rounding_once
def group_normalization(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1, opset: int
) -> Tensor:
    name = "GroupNormalization"
    require_rank(name, x, 2)
    require_at_least(name, "num_groups", num_groups, 1)
    y = standardize_groups(name, _stashed(x, stash_type), num_groups, epsilon).astype(x.dtype)
    # Before opset 21, the scale and the bias go by group.
    y = y if opset < 21 else ops.reshape(y, x.shape)
    return ops.reshape(y * _per_channel(name, scale, y) + _per_channel(name, bias, y), x.shape)


@converts("BatchNormalization")
def batch_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    is_test: int = 0,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
    opset: int,
    outputs: int,
) -> list[Tensor]:
    require_rank("BatchNormalization", x, 1)
    wide = ops.widened(x)
    is_training = not is_test if opset < 7 else outputs > 1 if opset < 14 else training_mode
    # Until opset 7 the stored statistics go by channel even without `spatial`, and MXNet went on writing them so.
    by_channel = x.ndim > 1 and (spatial or (not is_training and scale.shape == x.shape[1:2]))
    if not by_channel:
        wide = ops.reshape(wide, (x.shape[0], sizes.product(x.shape[1:])))
    factor, shift, centre, spread = (
        _per_channel("BatchNormalization", ops.reshape(values, (values.size,)), wide)
        for values in (scale, bias, mean, variance)
    )
    statistics = []
    if is_training:
        centre, spread = moments(wide, (0, *range(2, wide.ndim)))
        saved = [ops.reshape(centre, mean.shape), ops.reshape(spread, variance.shape)]
        running = [old * momentum + new * (1 - momentum) for old, new in zip((mean, variance), saved, strict=True)]
        statistics = [values.astype(mean.dtype) for values in (*running, *saved)]
    y = (wide - centre) * (factor / ops.sqrt(spread + epsilon)) + shift
    return [ops.reshape(y, x.shape).astype(x.dtype), *statistics]


def learning_batch_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
) -> list[Tensor]:
    """In a model that plait trains. The running variance moves as in PyTorch, towards the batch's unbiased one."""
    require_rank("BatchNormalization", x, 1)
    count = x.shape[0] * (sizes.product(x.shape[2:]) if spatial else 1)
    complaint = Complaint("BatchNormalization", "more than one value for each channel in training", (x.type,))
    ops.require_at_most(2, count, complaint)
    old_mean, old_variance = ops.widened(mean), ops.widened(variance)
    y, _, _, batch_mean, batch_variance = batch_normalization(
        x, scale, bias, old_mean, old_variance, epsilon=epsilon, spatial=spatial, training_mode=1, opset=14, outputs=5
    )
    new_mean = old_mean * momentum + batch_mean * (1 - momentum)
    new_variance = old_variance * momentum + batch_variance * count / (count - 1) * (1 - momentum)
    return [y, ops.stop_gradient(new_mean).astype(mean.dtype), ops.stop_gradient(new_variance).astype(variance.dtype)]


@converts("MeanVarianceNormalization")
@rounding_once
def mean_variance_normalization(x: Tensor, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9) -> Tensor:
    mean, variance = moments(x, ops.normalize_axes("MeanVarianceNormalization", axes or None, x))
    return (x - mean) / (root(variance) + epsilon)


@converts("LpNormalization")
@rounding_once
def lp_normalization(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    if p not in (1, 2):
        raise ops.complain("LpNormalization", "p to be 1 or 2", p, kind=ArgumentError)
    norm = ops.sum(abs(x), axis, keepdims=True) if p == 1 else euclidean_norm(x, (axis,))
    return ops.where(norm == 0, 0, x / ops.where(norm == 0, 1, norm))


@converts("LRN")
@rounding_once
def local_response_normalization(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    require_rank("LRN", x, 2)
    squares = ops.sum_pool(x * x, {1: Window(size, low=(size - 1) // 2, high=size // 2)})
    return x / (bias + alpha / size * squares) ** beta
