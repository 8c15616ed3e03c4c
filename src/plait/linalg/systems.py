"""Linear systems and inverses, from the LU factors. Those of a singular matrix are NaN throughout."""

import math

from plait import ops
from plait.linalg.factors import Tensors, has_zero_pivot, identity_like, lu, reordered, substitute
from plait.ops import Tensor
from plait.ops.primitive import Tangents


def _substituted(packed: Tensor, order: Tensor, b: Tensor) -> Tensor:
    # Else the unknowns below a zero pivot would come out finite, and pass for part of an answer.
    packed = packed * ops.where(has_zero_pivot(packed), math.nan, 1)
    return substitute(packed, substitute(packed, reordered(b, order), lower=True, unit=True), lower=False)


def solved(a: Tensor, packed: Tensor, order: Tensor, b: Tensor) -> Tensor:
    """The derivative is another solution with the same factors, so it costs no second elimination."""

    def rule(arguments: Tensors, tangents: Tangents) -> tuple[Tensors, Tangents]:
        (a, packed, order, _), (da, _, _, db), x = arguments, tangents, solved(*arguments)
        return [x], [solved(a, packed, order, db - ops.matmul(da, x))]

    return ops.with_jvp(lambda _, *rest: [_substituted(*rest)], rule, [a, packed, order, b])[0]


def inverse(a: Tensor) -> Tensor:
    def rule(arguments: Tensors, tangents: Tangents) -> tuple[Tensors, Tangents]:
        result = inverse(*arguments)
        return [result], [-(result @ tangents[0] @ result)]

    return ops.with_jvp(lambda a: [_substituted(*lu(a)[:2], identity_like(a))], rule, [a])[0]
