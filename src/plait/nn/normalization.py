"""Normalisations that keep no statistics. Half floats are normalised in float32."""

from collections.abc import Sequence
from typing import Any

from plait import ops
from plait.array import finfo
from plait.layers.normalization import inverse_rms, standardize_groups
from plait.nn import init
from plait.nn.arguments import divisor, per_channel, require_channels, strict
from plait.ops import Tensor
from plait.ops.shapes import as_shape
from plait.ops.sources import TensorLike, floating
from plait.settings import count
from plait.state.module import Module
from plait.state.variable import Parameter


@strict
def layer_norm(
    input: TensorLike,
    normalized_shape: int | Sequence[int],
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Gives the last axes, which must have `normalized_shape`, mean 0 and variance 1; then scales and shifts."""
    x, axes = _ending_in("layer_norm", input, normalized_shape)
    return _affine(ops.standardize(x, axes, eps), weight, bias)


@strict
def rms_norm(
    input: TensorLike, normalized_shape: int | Sequence[int], weight: TensorLike | None = None, eps: float | None = None
) -> Tensor:
    """Divides the last axes by their root mean square, and scales. `eps` defaults to the arithmetic's epsilon."""
    x, axes = _ending_in("rms_norm", input, normalized_shape)
    wide = ops.widened(x)
    inverse = inverse_rms(wide, axes, float(finfo(wide.dtype).eps) if eps is None else eps)
    return _affine((wide * inverse).astype(x.dtype), weight, None)


@strict
def group_norm(
    input: TensorLike,
    num_groups: int,
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Gives each group of each sample's channels mean 0 and variance 1; then scales and shifts each channel."""
    x, num_groups = floating(input), count("num_groups", num_groups)
    require_channels("group_norm", x)
    y = standardize_groups("group_norm", x, num_groups, eps)
    return by_channel("group_norm", ops.reshape(y, x.type.shape), weight, bias)


def by_channel(operation: str, x: Tensor, weight: TensorLike | None, bias: TensorLike | None) -> Tensor:
    """`x`, with each channel scaled and shifted."""
    return _affine(x, *(None if values is None else per_channel(operation, values, x) for values in (weight, bias)))


def _affine(x: Tensor, weight: TensorLike | None, bias: TensorLike | None) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _ending_in(operation: str, input: TensorLike, shape: int | Sequence[int]) -> tuple[Tensor, range]:
    x, last = floating(input), as_shape(shape)
    complaint = ops.Complaint(operation, "an input that ends in normalized_shape", (x.type, last))
    return ops.conform(x, (*x.type.shape[: x.ndim - len(last)], *last), complaint), range(-len(last), 0)


class Normalization(Module):
    """A layer with an optional `weight` that starts as ones, and `bias` that starts as zeros."""

    def __init__(self, shape: int | Sequence[int], scales: bool, shifts: bool, dtype: Any) -> None:
        self.weight = Parameter(init.ones(shape, dtype=dtype)) if scales else None
        self.bias = Parameter(init.zeros(shape, dtype=dtype)) if scales and shifts else None


class LayerNorm(Normalization):
    """`layer_norm` as a layer."""

    @strict
    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        *,
        dtype: Any = None,
    ) -> None:
        self.normalized_shape, self.eps = normalized_shape, eps
        super().__init__(normalized_shape, elementwise_affine, bias, dtype)

    def forward(self, input: TensorLike) -> Tensor:
        return layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(Normalization):
    """`rms_norm` as a layer."""

    @strict
    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        *,
        dtype: Any = None,
    ) -> None:
        self.normalized_shape, self.eps = normalized_shape, eps
        super().__init__(normalized_shape, elementwise_affine, False, dtype)

    def forward(self, input: TensorLike) -> Tensor:
        return rms_norm(input, self.normalized_shape, self.weight, self.eps)


class GroupNorm(Normalization):
    """`group_norm` as a layer."""

    @strict
    def __init__(
        self, num_groups: int, num_channels: int, eps: float = 1e-5, affine: bool = True, *, dtype: Any = None
    ) -> None:
        self.num_groups = divisor("GroupNorm", "num_groups", num_groups, num_channels=num_channels)
        self.num_channels, self.eps = num_channels, eps
        super().__init__(num_channels, affine, True, dtype)

    def forward(self, input: TensorLike) -> Tensor:
        return group_norm(input, self.num_groups, self.weight, self.bias, self.eps)
