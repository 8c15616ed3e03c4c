"""Normalisations."""

from plait import ops
from plait.formats.onnx.converters import converts
from plait.formats.onnx.element_types import element_type
from plait.ir import dtypes
from plait.ir.dtypes import DType
from plait.ops import Tensor
from plait.ops.origins import current_origin


def _stash(code: int) -> DType:
    return element_type(code, f"the stash_type {current_origin()}")


def _at_least(x: Tensor, stash_type: int) -> Tensor:
    """`x` in the type for statistics, unless it has more digits than that already."""
    return x.astype(dtypes.promote(x.dtype, _stash(stash_type)))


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
    wide = _at_least(x, stash_type)
    y = ops.standardize(wide, axes, epsilon).astype(x.dtype) * ops.broadcast_to(scale, x.shape)
    y = y if bias is None else y + ops.broadcast_to(bias, x.shape)
    if outputs == 1:
        return [y]
    mean = ops.mean(wide, axes, keepdims=True)
    variance = ops.mean((wide - mean) * (wide - mean), axes, keepdims=True)
    return [
        y,
        *(statistic.astype(_stash(stash_type)) for statistic in (mean, 1 / ops.sqrt(variance + epsilon))),
    ]
