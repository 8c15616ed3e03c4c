"""A graph of a whole signal, and the step that is made of it."""

from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from plait.ir import dtypes, sizes
from plait.ir.dtypes import Array
from plait.ir.graph import Graph, Node, TensorType, detached, with_sizes
from plait.ir.sizes import Size, Symbol
from plait.ops.checks import CHECK
from plait.ops.origins import originating
from plait.ops.tracing import Trace
from plait.transforms.streaming.following import Follower
from plait.transforms.streaming.framewise import mentions
from plait.transforms.streaming.lengths import with_one_clock, without_clamps, without_composites
from plait.transforms.streaming.probing import Probe, passes
from plait.transforms.streaming.signals import Time, refusal, streaming
from plait.transforms.streaming.step import FinerRateError, Needs, Step

_LONGEST = 1 << 40


class Streamed(NamedTuple):
    """A step. Its inputs are the model's; the count of its frames that lie past the end of the signal; the state,
    which starts as zeros; and the weights. Its outputs are the model's, and the new state. The first two pieces of
    state count the frames that the steps have taken, and those of them that were within the signal."""

    graph: Graph
    chunk: int
    #: The length of the whole input.
    total: Symbol
    #: The time of each input and output, or None if it has none. Such an output is right only at the end.
    inputs: list[Time | None]
    outputs: list[Time | None]
    #: The signals that must have run to their ends before every output is complete.
    awaited: list[Time]
    #: What the offline graph demands of `total`, and the most that that may be.
    checks: list[Node]
    most: int | None
    #: The most chunks that a growing cache holds, or None if there is no end to it.
    most_kept: int | None
    #: How many of the last pieces of state serve only for checks.
    watched: int


class Offline:
    """A graph whose inputs are `streamed` along some free sizes, and whose last inputs are `weights`."""

    def __init__(self, graph: Graph, streamed: Sequence[Symbol], weights: Sequence[Array], chunk: int) -> None:
        graph, self._total = with_one_clock(graph, streamed)
        self._graph = graph = without_clamps(without_composites(graph, self._total), self._total)
        self._weights = dict(zip(graph.inputs[len(graph.inputs) - len(weights) :], weights, strict=True))
        self._checks = [detached(n) for n in graph.nodes if n.op is CHECK and mentions(n, self._total)]
        self._most = min(filter(None, map(self._longest, self._checks)), default=None)
        self._probe, self._needs = Probe(graph, self._total, self._weights, self._checks, self._most), Needs(chunk)

    @property
    def input_types(self) -> Sequence[TensorType]:
        return self._graph.input_types[: len(self._graph.inputs) - len(self._weights)]

    def _longest(self, check: Node) -> int | None:
        if check.attrs["zero"] or passes(check, self._total, _LONGEST):
            return None
        return bisect_left(range(_LONGEST), True, key=lambda length: not passes(check, self._total, length)) - 1

    def step(self, chunks: Size) -> Streamed:
        """The step that takes so many chunks. If that is a symbol, it is the length of an extra, first input."""
        while True:
            with suppress(FinerRateError), Trace(nested=False) as trace:
                step = Step(trace, self._total, chunks, self._needs)
                streamed = self._trace(trace, step, chunks)
                if step.is_settled:
                    return streamed

    def _trace(self, trace: Trace, step: Step, chunks: Size) -> Streamed:
        graph, follower = self._graph, Follower(step, self._probe)
        ruler = [trace.input(TensorType(dtypes.bool_, (chunks, 0)))] if isinstance(chunks, Symbol) else []
        tensors, times = zip(*map(follower.enter, graph.inputs), strict=True)
        for node in graph.nodes:
            with streaming(node):
                follower.follow(node)
        outputs = [follower.leave(value) for value in graph.outputs]
        if not ruler:
            self._check_length(step)
        step.finish(for_export=not ruler)
        count = len(self.input_types)
        inputs = [*ruler, *tensors[:count], step.padding, *(old for old, _ in step.state), *tensors[count:]]
        traced = trace.finish([*(x for x, _ in outputs), *(new for _, new in step.state)])
        # No rule looks at what its operator does along the other axes, as in `x[:, T % 2]`.
        for node in traced.nodes:
            if mentions(node, self._total):
                with streaming(node):
                    raise refusal("it depends on the length of the whole signal")
        return Streamed(
            Graph(tuple(map(trace.value, inputs)), traced.nodes, traced.outputs), self._needs.chunk,
            self._total, list(times[:count]), [time for _, time in outputs], step.awaited,
            self._checks, self._most, self._needs.most_kept, len(step.watched),
        )  # fmt: skip

    def _check_length(self, step: Step) -> None:
        """A step that stands alone has no caller to do so. Until the end, only a signal that is too long is wrong."""
        has_ended = sizes.minimum(step.now + self._needs.chunk - step.length, 1) * sizes.minimum(step.length, 1)
        for check in self._checks:
            margin, complaint = with_sizes(
                (check.attrs["margin"], check.attrs["complaint"]), {self._total: step.length}
            )
            applies = has_ended if self._longest(check) is None else 1
            with originating(check.origin):
                step.require(margin * applies, complaint)
                if check.attrs["zero"]:
                    step.require(-margin * applies, complaint)
