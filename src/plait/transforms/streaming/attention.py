"""Causal and windowed attention. The scores are computed only for new queries, against a cache of keys."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from plait import ops
from plait.ir.dtypes import Array
from plait.ir.graph import Node, Value
from plait.ops import Tensor
from plait.ops.axes import touched
from plait.ops.checks import RETYPE
from plait.ops.elementwise import CAST, WHERE
from plait.ops.primitive import REGISTRY
from plait.ops.shapes import BROADCAST, RESHAPE
from plait.ops.sources import CONSTANT
from plait.ops.tracing import apply
from plait.transforms.streaming.probing import Probe
from plait.transforms.streaming.signals import Frames, Signal, derived, refusal
from plait.transforms.streaming.step import Step

SOFTMAX = REGISTRY["softmax"]
# A bias this low hides a key. It is the mildest in use: BERT's.
_HIDDEN = -1e4
_FULL = "each frame attends to all later ones; only a mask that hides them lets attention stream"


def over_keys(step: Step, node: Node, x: Signal) -> Signal:
    """The softmax of the scores, or the greatest value of a mask, along the keys that are in view."""
    axes = node.attrs["axes"] if node.op is SOFTMAX else touched(node.attrs["axes"])
    if len(x.times) != 2 or axes != (x.times[1].axis,) or (x.has_data and (node.op is not SOFTMAX or x.uses_weights)):
        raise refusal("it reduces over all of time")
    queries, keys = x.times

    def read(frames: Frames, *_: Frames) -> Tensor:
        if step.keys is None:
            raise refusal("it reduces over all of time")
        seen = x.read(frames, step.keys)
        return apply(node.op, step.masked(seen, keys, step.keys, ops.max.identity(seen.dtype)), **node.attrs)

    return replace(
        derived([x], x.times if node.op is SOFTMAX else [queries], read),
        uses_keys=True,
        uses_weights=node.op is SOFTMAX,
    )


def attend(step: Step, probe: Probe, signals: Mapping[Value, Signal], node: Node, a: Signal, b: Signal) -> Signal:
    """The product of attention weights and values."""
    softmax = _softmax_before(node.operands[0], signals) if len(a.times) == 2 and len(b.times) == 1 else None
    if softmax is None:
        raise refusal("it sums over all of time")
    queries, keys = a.times
    if queries.rate != keys.rate or (keys.outer, keys.inner) != (1, 1):
        raise refusal("its queries and keys come at different rates")
    back, ahead = _band(step, probe, signals, softmax.operands[0])

    def read(frames: Frames) -> Tensor:
        first = frames.first - (step.all_before(keys.rate) if back is None else back)
        step.keys = seen = Frames(first, frames.first + frames.count + ahead - first)
        weights, step.keys = a.read(frames, seen), None
        return apply(node.op, weights, step.masked(b.read(seen), b.time, seen, 0))

    delay = max(queries.delay, keys.delay + ahead, b.time.delay + ahead)
    return replace(derived([a, b], [queries._replace(delay=delay)], read), uses_keys=False, uses_weights=False)


def _softmax_before(value: Value, signals: Mapping[Value, Signal]) -> Node | None:
    """The softmax from which the weights come, by steps that leave its zeros as they are."""
    while (node := value.node).op is not SOFTMAX:
        if node.op in (RESHAPE, CAST, RETYPE):
            sources: Sequence[Value] = node.operands
        elif node.op is ops.multiply:
            sources = [operand for operand in node.operands if signals[operand].has_data]
        elif node.op is WHERE:
            sources = [operand for operand in node.operands[1:] if _number(operand) != 0]
        else:
            return None
        if len(sources) != 1:
            return None
        (value,) = sources
    return node


def _number(value: Value) -> float | None:
    while value.node.op in (BROADCAST, RESHAPE, CAST):
        (value,) = value.node.operands
    return (
        float(value.node.attrs["payload"].array.item()) if value.node.op is CONSTANT and value.type.size == 1 else None
    )


def _hidden(probe: Probe, signals: Mapping[Value, Signal], scores: Value, length: int) -> Iterator[Array]:
    """Each mask that has been applied to the scores, as true where it hides a key."""
    pending = [scores]
    while pending:
        node = (value := pending.pop()).node
        if not signals[value].has_data:
            if not any(time.uniform for time in signals[value].times):
                yield probe(value, length) <= _HIDDEN
        elif node.op in (ops.add, CAST, RETYPE, BROADCAST):
            pending += [operand for operand in node.operands if len(signals[operand].times) == 2]
        elif node.op is WHERE:
            condition, *branches = node.operands
            # A guard for queries that see no key at all, when there are none.
            if signals[condition].uses_keys and not signals[condition].has_data and not probe(condition, length).any():
                pending.append(branches[1])
                continue
            for hides, branch, other in zip((True, False), branches, reversed(branches), strict=True):
                if (_number(branch) or 0) <= _HIDDEN:
                    pending.append(other)
                    if not signals[condition].has_data:
                        yield probe(condition, length) == hides


def _band(step: Step, probe: Probe, signals: Mapping[Value, Signal], scores: Value) -> tuple[int | None, int]:
    """How far back a query sees, or None for all the way, and how far ahead."""
    queries, keys = signals[scores].times
    masks = list(_hidden(probe, signals, scores, probe.long_enough([queries, keys], step.needs.chunk)))
    if not masks or (queries.outer, queries.inner) != (1, 1):
        raise refusal(_FULL)
    others = tuple(axis for axis in range(scores.type.ndim) if axis not in (queries.axis, keys.axis))
    visible = ~np.logical_or.reduce([mask.all(others) for mask in masks])
    count, rows = visible.shape[1], np.flatnonzero(visible.any(1))
    back = int((rows - visible.argmax(1)[rows]).max(initial=0))
    ahead = int((count - 1 - visible[:, ::-1].argmax(1)[rows] - rows).max(initial=0))
    if ahead >= count // 2:
        raise refusal(_FULL)
    return None if back >= count // 2 else back, ahead
