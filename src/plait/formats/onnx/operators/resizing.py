"""Resize."""

from plait import ops
from plait.errors import UnsupportedError
from plait.formats.onnx.converters import converts, static
from plait.ops import Tensor


@converts("Resize", since=11)
def resize(
    x: Tensor,
    roi: Tensor,
    scales: Tensor,
    *,
    mode: str,
    coordinate_transformation_mode: str,
    nearest_mode: str,
) -> Tensor:
    factors = static(scales, "scales").tolist()
    how = (mode, coordinate_transformation_mode, nearest_mode)
    if how != ("nearest", "asymmetric", "floor") or any(factor % 1 or factor < 1 for factor in factors):
        raise ops.complain("Resize", "nearest by a whole factor", how, kind=UnsupportedError)
    for axis, factor in enumerate(map(int, factors)):
        if factor != 1:
            x = ops.lookup(x, ops.truncate_divide(ops.iota(x.shape[axis] * factor), factor), axis)
    return x
