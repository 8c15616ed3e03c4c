"""Losses for classification."""

from plait import ops
from plait.formats.source.arguments import chosen, require_rank, rounding_once
from plait.formats.source.converters import converts
from plait.ops import Complaint, Tensor


@converts("NegativeLogLikelihoodLoss")
@rounding_once
def negative_log_likelihood(
    log_probabilities: Tensor,
    labels: Tensor,
    class_weights: Tensor | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Tensor:
    name, x = "the loss", log_probabilities
    require_rank(name, x, 2)
    complaint = Complaint(name, "one label for each row of scores", (labels.type, x.type))
    labels = ops.conform(labels, (x.shape[0], *x.shape[2:]), complaint)
    counted = ops.full(labels.shape, True) if ignore_index is None else labels != ops.asarray(ignore_index)
    labels = ops.checked(ops.where(counted, labels, 0), x.shape[1], labels=True)
    losses, weights = -ops.take_along_axis(x, labels[:, None], 1)[:, 0], counted.astype(x.dtype)
    if class_weights is not None:
        complaint = Complaint(name, "one weight for each class", (class_weights.type, x.type))
        weights = ops.where(counted, ops.take(ops.conform(class_weights, x.shape[1:2], complaint), labels), 0)
        losses = losses * weights
    losses = ops.where(counted, losses, 0)
    if chosen(name, "reduction", reduction, ("none", "sum", "mean")) == "none":
        return losses
    return ops.sum(losses) if reduction == "sum" else ops.sum(losses) / ops.sum(weights.astype(x.dtype))


@converts("SoftmaxCrossEntropyLoss")
def softmax_cross_entropy(
    scores: Tensor,
    labels: Tensor,
    class_weights: Tensor | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> list[Tensor]:
    logs = ops.log_softmax(ops.widened(scores), 1)
    loss = negative_log_likelihood(logs, labels, class_weights, ignore_index=ignore_index, reduction=reduction)
    return [loss.astype(scores.dtype), logs.astype(scores.dtype)]
