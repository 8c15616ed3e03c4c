"""Attention from its scores on. A query that may see no key gives zeros."""

import math
from collections.abc import Callable

from plait import ops
from plait.ops import Tensor


def attend(
    scores: Tensor,
    bias: Tensor | None,
    values: Tensor,
    weigh: Callable[[Tensor], Tensor],
    product: Callable[[Tensor, Tensor], Tensor] = ops.matmul,
) -> tuple[Tensor, Tensor]:
    """The result and the weights. `weigh` is a softmax, with any casts and dropout. A `bias` of -inf hides a key."""
    if bias is None:
        weights = weigh(scores)
        return product(weights, values), weights
    # Blind rows are mended in the bias and in the result, so the softmax between the products stays plain, and fuses.
    sees = ops.max(bias if bias.ndim else bias[None], -1, keepdims=True) != -math.inf
    weights = weigh(scores + ops.where(sees, bias, 0))
    return ops.where(sees, product(weights, values), 0), ops.where(sees, weights, 0)
