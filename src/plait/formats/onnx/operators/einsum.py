"""Einstein summation."""

from plait import ops
from plait.formats.onnx.converters import converts
from plait.ops import Tensor


@converts("Einsum")
def einsum(*operands: Tensor, equation: str) -> Tensor:
    return ops.einsum(equation, *operands)
