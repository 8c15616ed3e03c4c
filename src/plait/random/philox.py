"""Philox2x32-10, of Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as 1, 2, 3" (2011).

Its two words are the halves of one uint64 here. A round then has one operand and one result, so fusion can
cut the chain anywhere; a cipher with its state in two tensors falls apart into two kernels a round.
"""

from plait import ops
from plait.ir import dtypes
from plait.ops import Tensor

_ROUNDS = 10
_MULTIPLIER = 0xD256D193
_KEY_STEP = 0x9E3779B9


def philox(counter: Tensor, secret: Tensor) -> Tensor:
    """For each 32-bit `secret`, a permutation of the 64-bit numbers. Both are uint64, and broadcast."""
    round_keys = (secret[..., None] + ops.iota(_ROUNDS).astype(dtypes.uint64) * _KEY_STEP) << 32
    for turn in range(_ROUNDS):
        counter = ((counter >> 32) * _MULTIPLIER) ^ (counter << 32) ^ round_keys[..., turn]
    return counter
