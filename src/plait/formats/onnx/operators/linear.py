"""Matrix products, Einstein summation, and determinants."""

from plait import ops
from plait.formats.source.arguments import from_start, require_one_type, require_rank
from plait.formats.source.converters import converts
from plait.ir import dtypes
from plait.linalg.square import det
from plait.ops import Tensor


@converts("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    require_one_type("MatMul", a, b)
    return a @ b


@converts("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    broadcast: int = 1,
    opset: int,
) -> Tensor:
    require_one_type("Gemm", a, b, c)
    require_rank("Gemm", a, *((1,) if opset >= 29 else (2, 2)))
    require_rank("Gemm", b, 2, 2)
    result = _scaled((a.mT if transA and a.ndim > 1 else a) @ (b.mT if transB else b), alpha)
    if c is not None and beta != 0:
        if not broadcast:
            complaint = ops.Complaint("Gemm", "C to have the product's shape", (c.type, result.type))
            c = ops.conform(c, result.shape, complaint)
        result = result + ops.broadcast_to(_scaled(c, beta), result.shape)
    return result.astype(a.dtype)


def _scaled(x: Tensor, factor: float) -> Tensor:
    if factor == 1:
        return x
    if not dtypes.is_integer(x.dtype):
        return x * factor
    low, high = dtypes.limits(x.dtype)
    return x * int(factor) if factor.is_integer() and low <= factor <= high else x.astype(dtypes.float64) * factor


@converts("GroupedMatMul")
def grouped_matmul(
    x: Tensor, matrices: Tensor, groups: Tensor, bias: Tensor | None = None, *, transB: int = 0
) -> Tensor:
    require_one_type("GroupedMatMul", x, matrices, bias)
    for operand, rank in ((x, 2), (matrices, 3), (groups, 2)):
        require_rank("GroupedMatMul", operand, rank, rank)
    groups = from_start(groups, matrices.shape[0])
    # Multiplying by every matrix and then choosing costs less memory than a matrix for each row.
    products = ops.moveaxis(x @ (matrices.mT if transB else matrices), 0, 1)
    chosen = ops.take_along_axis(products, groups[..., None], 1)
    return chosen if bias is None else chosen + ops.take(bias, groups)


@converts("Einsum")
def einsum(*operands: Tensor, equation: str) -> Tensor:
    require_one_type("Einsum", *operands)
    return ops.einsum(equation, *operands)


@converts("Det")
def determinant(x: Tensor) -> Tensor:
    return det(x)
