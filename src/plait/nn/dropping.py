"""Dropout."""

from plait import ops
from plait.nn.arguments import probability, strict
from plait.ops import Tensor
from plait.ops.sources import TensorLike, floating
from plait.random.default import reserve
from plait.random.keys import bits
from plait.state.module import Module


@strict
def dropout(input: TensorLike, p: float = 0.5, training: bool = True) -> Tensor:
    """Zeroes each element with probability `p`, and scales the others to keep the mean. Each call draws afresh."""
    x, p = floating(input), probability("p", p)
    if p == 0 or not training:
        return x
    if p == 1:
        return x * 0
    kept = bits(reserve(x.type.size), x.type.shape) >= ops.asarray(int(p * 2**64), "uint64")
    return x * (kept.astype(x.dtype) * (1 / (1 - p)))


class Dropout(Module):
    """`dropout` while training, and nothing in eval mode."""

    @strict
    def __init__(self, p: float = 0.5) -> None:
        self.p = probability("p", p)

    def forward(self, input: TensorLike) -> Tensor:
        return dropout(input, self.p, self.training)
