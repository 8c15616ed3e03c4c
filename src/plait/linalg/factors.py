"""Triangular factors of stacks of square matrices. Each is a loop that settles one column an iteration.

The derivatives are formulas in the factors themselves, so they hold to any order, and keep no iteration's state.
Linear systems and inverses come from the LU factors. Those of a singular matrix are NaN throughout.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from plait import ops
from plait.ops import Tensor
from plait.ops.axes import replaced
from plait.ops.primitive import Tangents

Tensors: TypeAlias = Sequence[Tensor]


class LU(NamedTuple):
    #: U, and below the diagonal L, whose own diagonal is ones.
    packed: Tensor
    #: The row of the matrix that each row of L @ U is, as a column of indices.
    order: Tensor
    #: The determinant of that permutation.
    sign: Tensor


def _rows(x: Tensor) -> Tensor:
    return ops.positions(x.type.shape, x.ndim - 2)


def _columns(x: Tensor) -> Tensor:
    return ops.positions(x.type.shape, x.ndim - 1)


def _line(x: Tensor, index: Tensor, axis: int) -> Tensor:
    """One row or column of each matrix, with its axis kept."""
    axis += x.ndim
    return ops.gather(x, ops.broadcast_to(index, replaced(x.type.shape, axis, 1)), axis)


def identity_like(x: Tensor) -> Tensor:
    return ops.broadcast_to((_rows(x) == _columns(x)).astype(x.dtype), x.type.shape)


def reordered(x: Tensor, order: Tensor) -> Tensor:
    return ops.gather(x, ops.broadcast_to(order, x.type.shape), x.ndim - 2)


def substitute(triangle: Tensor, b: Tensor, *, lower: bool, unit: bool = False) -> Tensor:
    """Solves `triangle @ x = b`, reading one triangle only, and with `unit` taking the diagonal as ones."""
    if (n := triangle.type.shape[-1]) == 0:
        return b

    def step(carry: Tensors, slices: Tensors) -> tuple[Tensors, Tensors]:
        (x,), (k,) = carry, slices
        column, rows = _line(triangle, k, -1), _rows(x)
        settled = _line(x, k, -2) if unit else _line(x, k, -2) / _line(column, k, -2)
        pending = rows > k if lower else rows < k
        return [ops.where(rows == k, settled, ops.where(pending, x - column * settled, x))], []

    return ops.scan(step, [b], [ops.iota(n)], n, reverse=not lower)[0][0]


def lu(a: Tensor) -> LU:
    """Gaussian elimination with partial pivoting. A singular matrix leaves a zero on the diagonal."""
    return LU(*ops.with_jvp(_eliminate, _lu_jvp, [a]))


def _eliminate(a: Tensor) -> Tensors:
    def step(carry: Tensors, slices: Tensors) -> tuple[Tensors, Tensors]:
        (a, order, sign), (k,) = carry, slices
        rows, columns, column = _rows(a), _columns(a), _line(a, k, -1)
        best = ops.argmax(ops.where(rows >= k, abs(column), -1), -2, keepdims=True)

        def swapped(x: Tensor) -> Tensor:
            return ops.where(rows == k, _line(x, best, -2), ops.where(rows == best, _line(x, k, -2), x))

        pivot = _line(column, best, -2)
        multiples, moved = swapped(column) / ops.where(pivot == 0, 1, pivot), swapped(a)
        reduced = ops.where(columns == k, multiples, moved - multiples * _line(a, best, -2))
        sign = ops.where(best[..., 0, 0] == k, sign, -sign)
        return [ops.where((rows > k) & (columns >= k), reduced, moved), swapped(order), sign], []

    n = a.type.shape[-1]
    start = [a, ops.broadcast_to(_rows(a), (*a.type.shape[:-1], 1)), ops.full(a.type.shape[:-2], 1, a.dtype)]
    return start if n == 0 else ops.scan(step, start, [ops.iota(n)], n)[0]


def has_zero_pivot(packed: Tensor) -> Tensor:
    """Whether each matrix is singular, with its two axes kept."""
    return ops.max((packed == 0) & (_rows(packed) == _columns(packed)), (-2, -1), keepdims=True)


def _lu_jvp(arguments: Tensors, tangents: Tangents) -> tuple[Tensors, Tangents]:
    """inv(L) P dA inv(U) is inv(L) dL below the diagonal, and dU inv(U) elsewhere."""
    (a,), factors = arguments, lu(*arguments)
    packed, below = factors.packed, _rows(a) > _columns(a)
    left = substitute(packed, reordered(ops.dense(tangents[0], a.type), factors.order), lower=True, unit=True)
    both = substitute(packed.mT, left.mT, lower=True).mT
    lower, upper = ops.where(below, packed, identity_like(a)), ops.where(below, 0, packed)
    return factors, [lower @ ops.where(below, both, 0) + ops.where(below, 0, both) @ upper, None, None]


def complete_pivots(a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The orders of rows and of columns that make each pivot the greatest element left, and their joint sign.

    Unlike partial pivoting, this leaves the pivots that vanish to the last. The orders are columns of indices.
    """

    def step(carry: Tensors, slices: Tensors) -> tuple[Tensors, Tensors]:
        rest, free_rows, free_columns, crossings = carry
        magnitudes = ops.where(free_rows & free_columns, abs(rest), -1)
        column = ops.argmax(ops.max(magnitudes, -2, keepdims=True), -1, keepdims=True)
        row = ops.argmax(_line(magnitudes, column, -1), -2, keepdims=True)
        pivot_row = _line(rest, row, -2)
        pivot = _line(pivot_row, column, -1)
        rest = rest - _line(rest, column, -1) / ops.where(pivot == 0, 1, pivot) * pivot_row
        # Bringing the pivot to the front swaps it with each free row above it, and each free column before it.
        crossings = crossings + ops.sum(free_rows & (_rows(rest) < row), (-2, -1))
        crossings = crossings + ops.sum(free_columns & (_columns(rest) < column), (-2, -1))
        carry = [rest, free_rows & (_rows(rest) != row), free_columns & (_columns(rest) != column), crossings]
        return carry, [row[..., 0], column[..., 0]]

    *batch, n, _ = a.type.shape
    if n == 0:
        return ops.full((*batch, 0, 1), 0), ops.full((*batch, 0, 1), 0), ops.full(batch, 1, a.dtype)
    start = [a, ops.full((*batch, n, 1), True), ops.full((*batch, 1, n), True), ops.full(batch, 0)]
    (*_, crossings), (rows, columns) = ops.scan(step, start, [], n)
    return ops.moveaxis(rows, 0, -2), ops.moveaxis(columns, 0, -2), (1 - 2 * (crossings & 1)).astype(a.dtype)


def cholesky_factor(a: Tensor) -> Tensor:
    """The lower factor of a symmetric matrix, or all NaN if that is not positive definite."""
    return ops.with_jvp(_cholesky, _cholesky_jvp, [a])[0]


def _cholesky(a: Tensor) -> Tensors:
    def step(carry: Tensors, slices: Tensors) -> tuple[Tensors, Tensors]:
        (rest,), (k,) = carry, slices
        row = _line(rest, k, -2)
        pivot = _line(row, k, -1)
        row = ops.where(_columns(row) >= k, row / ops.sqrt(ops.where(pivot > 0, pivot, math.nan)), 0)
        return [rest - row.mT * row], [row[..., 0, :]]

    if (n := a.type.shape[-1]) == 0:
        return [a]
    factor = ops.moveaxis(ops.scan(step, [a], [ops.iota(n)], n)[1][0], 0, -1)
    return [ops.where(ops.max(ops.isnan(factor), (-2, -1), keepdims=True), math.nan, factor)]


def _cholesky_jvp(arguments: Tensors, tangents: Tangents) -> tuple[Tensors, Tangents]:
    """inv(L) dA inv(L).T is the triangle inv(L) dL plus its transpose."""
    (a,), factor = arguments, cholesky_factor(*arguments)
    left = substitute(factor, ops.dense(tangents[0], a.type), lower=True)
    both = substitute(factor, left.mT, lower=True)
    triangle = ops.where(_rows(a) > _columns(a), both, ops.where(_rows(a) == _columns(a), both / 2, 0))
    return [factor], [factor @ triangle]


def _substituted(packed: Tensor, order: Tensor, b: Tensor) -> Tensor:
    # Else the unknowns below a zero pivot would come out finite, and pass for part of an answer.
    packed = packed * ops.where(has_zero_pivot(packed), math.nan, 1)
    return substitute(packed, substitute(packed, reordered(b, order), lower=True, unit=True), lower=False)


def solved(a: Tensor, packed: Tensor, order: Tensor, b: Tensor) -> Tensor:
    """The derivative is another solution with the same factors, so it costs no second elimination."""
    return ops.with_jvp(lambda _, *rest: [_substituted(*rest)], _solved_jvp, [a, packed, order, b])[0]


def _solved_jvp(arguments: Tensors, tangents: Tangents) -> tuple[Tensors, Tangents]:
    (a, packed, order, _), (da, _, _, db), x = arguments, tangents, solved(*arguments)
    return [x], [solved(a, packed, order, db - ops.matmul(da, x))]


def inverse(a: Tensor) -> Tensor:
    return ops.with_jvp(lambda a: [_substituted(*lu(a)[:2], identity_like(a))], _inverse_jvp, [a])[0]


def _inverse_jvp(arguments: Tensors, tangents: Tangents) -> tuple[Tensors, Tangents]:
    result = inverse(*arguments)
    return [result], [-(result @ tangents[0] @ result)]
