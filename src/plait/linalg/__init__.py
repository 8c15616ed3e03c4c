"""Linear algebra: the Array API's extension, as far as it needs no eigenvalues or singular values."""

from plait.array.products import matmul, matrix_transpose, tensordot, vecdot
from plait.linalg.norms import matrix_norm, norm, vector_norm
from plait.linalg.products import cross, diagonal, outer, trace
from plait.linalg.square import cholesky, det, inv, matrix_power, slogdet, solve

__all__ = [
    "cholesky", "cross", "det", "diagonal", "inv", "matmul", "matrix_norm", "matrix_power",
    "matrix_transpose", "norm", "outer", "slogdet", "solve", "tensordot", "trace", "vecdot", "vector_norm",
]  # fmt: skip
