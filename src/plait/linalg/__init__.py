"""Linear algebra: the Array API's extension, as far as it needs no eigenvalues or singular values.

The last two axes hold the matrices. A bad one raises nothing, and spoils only its own results in a batch. `solve`,
`inv`, `det` and `slogdet` eliminate with partial pivoting. As in LAPACK, only a pivot of exactly 0 is singular, so a
nearly singular matrix may give a huge solution. At a singular one, the derivatives of `slogdet` are NaN, and those of
`det` beyond the second are not finite below rank n - 2.
"""

from plait.array.products import matmul, matrix_transpose, tensordot, vecdot
from plait.linalg.norms import matrix_norm, norm, vector_norm
from plait.linalg.products import cross, diagonal, outer, trace
from plait.linalg.square import cholesky, det, inv, matrix_power, slogdet, solve

__all__ = [
    "cholesky", "cross", "det", "diagonal", "inv", "matmul", "matrix_norm", "matrix_power",
    "matrix_transpose", "norm", "outer", "slogdet", "solve", "tensordot", "trace", "vecdot", "vector_norm",
]  # fmt: skip
