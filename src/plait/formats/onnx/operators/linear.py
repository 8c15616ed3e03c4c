"""Matrix products."""

from plait import ops
from plait.formats.onnx.converters import converts, require_rank
from plait.ops import Tensor


@converts("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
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
) -> Tensor:
    for x in (a, b):
        require_rank("Gemm", x, 2, 2)
    result = _scaled((a.mT if transA else a) @ (b.mT if transB else b), alpha)
    if c is not None and beta != 0:
        if not broadcast:
            complaint = ops.Complaint("Gemm", "C to have the product's shape", (c.type, result.type))
            c = ops.conform(c, result.shape, complaint)
        result = result + ops.broadcast_to(_scaled(c, beta), result.shape)
    return result.astype(a.dtype)


def _scaled(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * (int(factor) if factor.is_integer() and x.dtype.kind == "i" else factor)
