"""Functions of square matrices. Leading axes are a batch, and 16-bit floats are computed in float32."""

from plait import ops
from plait.array.floats import as_floats
from plait.linalg.determinants import SlogdetResult, determinant, log_determinant
from plait.linalg.factors import cholesky_factor, identity_like, inverse, lu, solved
from plait.ops import Tensor
from plait.ops.axes import as_integer
from plait.ops.sources import TensorLike, floating


def _square(operation: str, x: Tensor) -> Tensor:
    complaint = ops.Complaint(operation, "a square matrix in the last two axes", (x.type,))
    if x.ndim < 2:
        raise complaint.error()
    n = ops.common_size(x.type.shape[-2:], complaint)
    return ops.conform(x, (*x.type.shape[:-2], n, n), complaint)


def solve(a: TensorLike, b: TensorLike, /) -> Tensor:
    """The `x` for which `a @ x` is `b`, which is one vector, or else a stack of matrices.

    If `a` is singular the result is all NaN.
    """
    a, b = as_floats(a, b)
    given, dtype, is_vector = (a.type, b.type), a.dtype, b.ndim == 1
    a, b = ops.widened(_square("solve", a)), ops.widened(b[:, None] if is_vector else b)
    complaint = ops.Complaint("solve", "a right-hand side with as many rows as the matrix", given)
    if b.ndim == 0:
        raise complaint.error()
    b = ops.conform(b, (*b.type.shape[:-2], a.type.shape[-1], b.type.shape[-1]), complaint)
    complaint = ops.Complaint("solve", "leading sizes that are equal or 1", given)
    batch = ops.broadcast_shapes([a.type.shape[:-2], b.type.shape[:-2]], complaint)
    x = solved(*(ops.broadcast_to(m, (*batch, *m.type.shape[-2:])) for m in (a, *lu(a)[:2], b)))
    return (x[..., 0] if is_vector else x).astype(dtype)


def inv(x: TensorLike, /) -> Tensor:
    """The inverse. If there is none, the result is all NaN."""
    x = _square("inv", floating(x))
    return inverse(ops.widened(x)).astype(x.dtype)


def det(x: TensorLike, /) -> Tensor:
    """The determinant. Its first and second derivatives hold at any rank."""
    x = _square("det", floating(x))
    return determinant(ops.widened(x)).astype(x.dtype)


def slogdet(x: TensorLike, /) -> SlogdetResult:
    """The sign of the determinant and the logarithm of its size, which are 0 and -inf if it is 0."""
    x = _square("slogdet", floating(x))
    return SlogdetResult(*(result.astype(x.dtype) for result in log_determinant(ops.widened(x))))


def cholesky(x: TensorLike, /, *, upper: bool = False) -> Tensor:
    """The lower triangular `L` for which `L @ L.mT` is `x`, or with `upper` its transpose.

    `x` is averaged with its transpose first. If that is not positive definite, the result is all NaN.
    """
    x = _square("cholesky", floating(x))
    half = ops.widened(x) / 2
    factor = cholesky_factor(half + half.mT).astype(x.dtype)
    return factor.mT if upper else factor


def matrix_power(x: TensorLike, n: int, /) -> Tensor:
    """`x` multiplied by itself `n` times, by repeated squaring. A negative `n` is a power of the inverse."""
    x = _square("matrix_power", ops.asarray(x))
    if (n := as_integer("matrix_power", n)) == 0:
        return identity_like(x)
    result = base = inv(x) if n < 0 else x
    for digit in f"{abs(n):b}"[1:]:
        result = result @ result @ base if digit == "1" else result @ result
    return result
