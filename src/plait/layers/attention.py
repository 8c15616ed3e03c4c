"""The weights of attention. A query that may see no key gives zeros."""

import math
from collections.abc import Callable

from plait import ops
from plait.ops import Tensor


def biased_softmax(scores: Tensor, bias: Tensor, softmax: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
    """The weights, and which queries see a key. A `bias` of -inf hides one. The caller zeroes the other queries' rows.

    Those are mended in the bias, so that neither the softmax nor its derivative is NaN.
    """
    sees = ops.max(bias if bias.ndim else bias[None], -1, keepdims=True) != -math.inf
    return softmax(scores + ops.where(sees, bias, 0)), sees
