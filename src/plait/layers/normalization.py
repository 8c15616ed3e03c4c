"""The statistics of normalisations. Layer and instance normalisation are `ops.standardize`."""

from collections.abc import Sequence

from plait import ops
from plait.ir import sizes
from plait.ops import Tensor


def moments(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The mean and the biased variance, with the rank of `x`."""
    mean = ops.mean(x, axes, keepdims=True)
    centred = x - mean
    return mean, ops.mean(centred * centred, axes, keepdims=True)


def inverse_rms(x: Tensor, axes: Sequence[int], epsilon: float) -> Tensor:
    return 1 / ops.sqrt(ops.mean(x * x, axes, keepdims=True) + epsilon)


def standardize_groups(operation: str, x: Tensor, groups: int, epsilon: float) -> Tensor:
    """From [batch, channel, ...] to [batch, group, the rest], each row with mean 0 and variance 1."""
    batch, channels, *space = x.type.shape
    complaint = ops.Complaint(operation, f"channels that divide into {groups} groups", (x.type,))
    ops.require_equal(channels % groups, 0, complaint)
    return ops.standardize(ops.reshape(x, (batch, groups, channels // groups * sizes.product(space))), 2, epsilon)
