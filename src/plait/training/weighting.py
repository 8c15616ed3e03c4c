"""How many terms a loss or a metric is the mean of, as its traced graph shows.

The means of several batches join into the mean of all their terms only if each is weighted by its own divisor. That
is often not the length of the batch's first array: labels may be ignored, tokens masked, or time may come first.
"""

from collections.abc import Sequence

import plait
from plait import Tensor
from plait.ir.graph import Value
from plait.ops.tracing import ancestors, current_trace

#: Operators that are affine in one operand while the others are the same for every batch.
_AFFINE = ("add", "subtract", "multiply", "negative", "cast", "reshape", "broadcast")


def divisor(mean: Tensor, batch: Sequence[Tensor]) -> Tensor | None:
    """None unless `mean` is one mean over the batch, which may be scaled, or have a regulariser added."""
    trace = current_trace()
    assert trace is not None
    inputs = {x._value for x in batch}

    def varies(value: Value) -> bool:
        return not inputs.isdisjoint(ancestors(trace.tensor(value)))

    node = trace.value(mean).node
    while node.op.name != "mean":
        varying = [operand for operand in node.operands if varies(operand)]
        if node.op.name == "divide" and (terms := _summed(node.operands[0])):
            count = node.operands[1]
            return trace.tensor(count) if count in varying or _spans(terms, batch) else None
        is_affine = node.op.name in _AFFINE or (node.op.name == "divide" and varying == [node.operands[0]])
        if not is_affine or len(varying) != 1 or varying[0].type.size != 1:
            return None
        node = varying[0].node
    (terms,) = node.operands
    return plait.asarray(terms.type.size) if _spans(terms, batch) else None


def _summed(value: Value) -> Value | None:
    """The terms, if `value` is their sum."""
    while value.node.op.name in ("cast", "reshape", "negative"):
        (value,) = value.node.operands
    return value.node.operands[0] if value.node.op.name == "sum" else None


def _spans(terms: Value, batch: Sequence[Tensor]) -> bool:
    """Whether the terms still have an axis of the batch. They may be means over it already, one for each class."""
    return any(x.ndim and x.type.shape[0] in terms.type.shape for x in batch)
