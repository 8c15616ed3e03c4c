"""Determinants, with derivatives that hold at singular matrices too.

The gradient is the matrix of cofactors. The textbook's `det(A) * inv(A).T` is 0 times infinity at a singular
matrix, and its own derivative cancels badly near one. So complete pivoting moves what is singular into a last
2 x 2 block, whose cofactors are written out, and only the rest is inverted.
"""

import math
from typing import NamedTuple

from plait import ops
from plait.ir import dtypes
from plait.linalg.factors import (
    LU,
    Tensors,
    complete_pivots,
    has_zero_pivot,
    identity_like,
    inverse,
    lu,
    reordered,
    solved,
)
from plait.linalg.products import diagonal
from plait.ops import Padding, Tensor
from plait.ops.primitive import Tangents

_MATRIX = (-2, -1)


class SlogdetResult(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


def determinant(a: Tensor) -> Tensor:
    return ops.with_jvp(lambda a: [_product_of_pivots(lu(a))], _determinant_jvp, [a])[0]


def _determinant_jvp(arguments: Tensors, tangents: Tangents) -> tuple[Tensors, Tangents]:
    return [determinant(*arguments)], [ops.sum(_cofactors(*arguments) * tangents[0], _MATRIX)]


def log_determinant(a: Tensor) -> SlogdetResult:
    return SlogdetResult(*ops.with_jvp(lambda a: _logarithm_of_pivots(lu(a), a.dtype), _log_determinant_jvp, [a]))


def _log_determinant_jvp(arguments: Tensors, tangents: Tangents) -> tuple[Tensors, Tangents]:
    return log_determinant(*arguments), [None, ops.sum(inverse(*arguments).mT * tangents[0], _MATRIX)]


def _logarithm_of_pivots(factors: LU, dtype: dtypes.DType) -> SlogdetResult:
    pivots = diagonal(factors.packed).astype(dtype)
    # Adding 0 turns -0 into 0.
    return SlogdetResult(factors.sign * ops.prod(ops.sign(pivots), -1) + 0, ops.sum(ops.log(abs(pivots)), -1))


def _product_of_pivots(factors: LU) -> Tensor:
    """A partial product may overflow or underflow though the whole does not. Logarithms are less exact, but cannot."""
    product = factors.sign * ops.prod(diagonal(factors.packed).astype(dtypes.float64), -1)
    sign, logarithm = _logarithm_of_pivots(factors, dtypes.float64)
    in_range = (abs(product) > 0) & (abs(product) < math.inf)
    return ops.where(in_range, product, sign * ops.exp(logarithm)).astype(factors.packed.dtype)


def _cofactors(a: Tensor) -> Tensor:
    rows, columns, sign = complete_pivots(ops.stop_gradient(a))
    pivoted = _permuted(a, rows, columns)
    # Two more pivots of 1 in front change nothing, and give even the smallest matrix its last block.
    padded = ops.pad(pivoted, {a.ndim - 2: Padding(low=2), a.ndim - 1: Padding(low=2)})
    padded = ops.where(ops.iota(padded.type.shape[-1]) < 2, identity_like(padded), padded)
    cofactors = sign[..., None, None] * _adjugate(padded)[..., 2:, 2:].mT
    return _permuted(cofactors, ops.argsort(rows, -2), ops.argsort(columns, -2))


def _permuted(a: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    return reordered(reordered(a, rows).mT, columns).mT


def _adjugate(m: Tensor) -> Tensor:
    """Of a completely pivoted [[A, B], [C, D]], where D is 2 x 2 and S is the Schur complement D - C inv(A) B:

    det(A) * (det(S) * [[inv(A), 0], [0, 0]] + [[-inv(A) B], [I]] @ adj(S) @ [[-C inv(A), I]])
    """
    n = m.type.shape[-1] - 2
    a, b, c, d = m[..., :n, :n], m[..., :n, n:], m[..., n:, :n], m[..., n:, n:]
    is_singular = has_zero_pivot(lu(ops.stop_gradient(a)).packed)
    a = ops.where(is_singular, identity_like(a), a)
    factors = lu(a)
    a_inverse, a_inverse_b = (solved(a, factors.packed, factors.order, x) for x in (identity_like(a), b))

    schur = d - c @ a_inverse_b
    schur_adjugate = ops.where(identity_like(d) == 1, schur[..., ::-1, ::-1], -schur)
    schur_determinant = schur[..., :1, :1] * schur[..., 1:, 1:] - schur[..., :1, 1:] * schur[..., 1:, :1]
    left = ops.concat([-a_inverse_b, identity_like(d)], -2)
    right = ops.concat([-(c @ a_inverse), identity_like(d)], -1)
    corner = ops.pad(a_inverse, {m.ndim - 2: Padding(high=2), m.ndim - 1: Padding(high=2)})
    adjugate = determinant(a)[..., None, None] * (schur_determinant * corner + left @ schur_adjugate @ right)

    # If even A is singular, the adjugate and its derivative are 0. Its second derivative need not be, so this
    # zero is one whose second derivative is not finite.
    zero = ops.where(is_singular, m - ops.stop_gradient(m), 1) ** 1.5
    return ops.where(is_singular, zero, adjugate)
