"""Causal and windowed attention. The scores are computed only for new queries, against a cache of keys."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from plait import ops
from plait.ir.graph import Node, Value
from plait.ops import Tensor
from plait.ops.axes import touched
from plait.ops.checks import RETYPE
from plait.ops.elementwise import CAST, WHERE
from plait.ops.primitive import REGISTRY
from plait.ops.shapes import BROADCAST, RESHAPE
from plait.ops.sources import CONSTANT
from plait.ops.tracing import apply
from plait.transforms.streaming.leaks import Leaks, may_leak
from plait.transforms.streaming.masks import FULL, band_of, mask_of, split_scores
from plait.transforms.streaming.probing import Probe
from plait.transforms.streaming.signals import Frames, Signal, derived, refusal
from plait.transforms.streaming.step import Step

SOFTMAX = REGISTRY["softmax"]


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
    scores = softmax.operands[0]
    rows, columns = signals[scores].times
    if (rows.outer, rows.inner) != (1, 1):
        raise refusal(FULL)
    parts = split_scores(probe, signals, scores)
    maxima = _maximised(node.operands[0], signals)
    mask = mask_of(parts.bias, maxima, scores.type.shape, rows.axis, columns.axis)
    band = probe.once(band_of, mask, probe.long_enough([rows, columns], step.needs.chunk))
    step.limit(band.horizon, "its mask is known to hide the keys that the stream leaves out")

    def peaks(frames: Frames, seen: Frames) -> Tensor:
        in_view = step.masked(ops.widened(signals[scores].read(frames, seen)), columns, seen, -math.inf)
        return step.masked(ops.max(in_view, columns.axis, keepdims=True), rows, frames, 0)

    def read(frames: Frames) -> Tensor:
        first = frames.first - (step.kept_before(keys.rate, band.back) if band.grows else band.back or 0)
        step.keys = seen = Frames(first, frames.first + frames.count + band.ahead - first)
        weights = a.read(frames, seen)
        if may_leak(band):
            Leaks(step, probe, signals).forbid(band, parts.rivals, peaks(frames, seen))
        step.keys = None
        return apply(node.op, weights, step.masked(b.read(seen), b.time, seen, 0))

    delay = max(queries.delay, keys.delay + band.ahead, b.time.delay + band.ahead)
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


def _maximised(weights: Value, signals: Mapping[Value, Signal]) -> list[Value]:
    """The values whose maximum along the keys goes into the weights. A stream sees only some of those keys."""
    found, pending, visited = [], [weights], {weights}
    while pending:
        node = (value := pending.pop()).node
        if node.op is ops.max and len(signals[value].times) < len(signals[node.operands[0]].times):
            found.append(node.operands[0])
        sources = [operand for operand in node.operands if signals[operand].uses_keys and operand not in visited]
        visited.update(sources)
        pending += sources
    return found
