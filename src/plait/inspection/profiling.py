"""`plait.debug.profile`: where the time of a run goes."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from plait import settings
from plait.backends.cpu.backend import resolved
from plait.inspection.costs import operations, tally
from plait.inspection.rows import Listing, Row, primitives_in, source_of
from plait.inspection.subjects import as_model, operators_of
from plait.inspection.text import counted, duration, first_of, quantity, shortened
from plait.ir import sizes
from plait.ir.dtypes import Array
from plait.ir.graph import Graph, Node
from plait.ir.sizes import Size, Symbol
from plait.model.boundary import enter
from plait.model.model import Model, definition_of
from plait.model.variants import Variant, Variants
from plait.options import CompileOptions
from plait.text import printable, table

if TYPE_CHECKING:
    from plait.backends.cpu.image import Options
    from plait.backends.cpu.profile import Timings

_ROWS_SHOWN, _LONGEST_CELL = 15, 48


class KernelTime(NamedTuple):
    name: str
    op: str
    result: str
    covers: tuple[str, ...]
    #: These are for a whole run, in which a kernel inside a loop is launched several times.
    seconds: float
    launches: int
    operations: int
    traffic: int
    #: Its speed as a share of the nearer limit, and which that is: "arithmetic" or "memory".
    of_limit: float
    limit: str


class NodeTime(NamedTuple):
    name: str
    op: str
    #: A kernel's time is split among the nodes that it covers, in proportion to their arithmetic.
    seconds: float
    kernels: tuple[str, ...]


@dataclass(frozen=True, repr=False)
class Profile:
    """What `profile` returns. It prints as tables of the slowest kernels and nodes."""

    #: The time of a whole run.
    seconds: float
    threads: int
    #: The most that these threads can do in a second, in float32 operations on registers.
    peak_operations: float
    #: The same in bytes from memory.
    peak_bytes: float
    #: In the order in which they run.
    kernels: list[KernelTime]
    #: From the slowest down.
    nodes: list[NodeTime]

    @property
    def kernel_seconds(self) -> float:
        return sum(kernel.seconds for kernel in self.kernels)

    def to_dict(self) -> dict[str, Any]:
        lists = {"kernels": [item._asdict() for item in self.kernels], "nodes": [item._asdict() for item in self.nodes]}
        return {"kernel_seconds": self.kernel_seconds, **vars(self), **lists}

    def to_trace(self) -> dict[str, Any]:
        """The kernels end to end, in the JSON of trace events that Perfetto opens."""

        def event(name: str, start: int, length: int, details: dict[str, Any]) -> dict[str, Any]:
            return {
                "name": name,
                "ph": "X",
                "pid": 1,
                "tid": 1,
                "ts": start / 1e3,
                "dur": length / 1e3,
                "args": details,
            }

        events, clock = [], 0
        for kernel in self.kernels:
            details, nanoseconds = kernel._asdict() | {"covers": ", ".join(kernel.covers)}, round(kernel.seconds * 1e9)
            events.append(event(f"{kernel.op}: {first_of(kernel.covers)}", clock, nanoseconds, details))
            # A small gap, so that rounding cannot make neighbours overlap.
            clock += nanoseconds + 2
        events.insert(0, event("run", 0, max(round(self.seconds * 1e9), clock), {"threads": self.threads}))
        return {"traceEvents": events, "displayTimeUnit": "ns"}

    def __repr__(self) -> str:
        return f"Profile({duration(self.seconds)}, {counted(len(self.kernels), 'kernel')})"

    def __str__(self) -> str:
        by_operator: defaultdict[str, list[float]] = defaultdict(list)
        for node in self.nodes:
            by_operator[node.op].append(node.seconds)
        kernels = (
            (k.seconds, f"{k.operations / k.seconds / 1e9:.0f}", f"{k.traffic / k.seconds / 1e9:.0f}",
             f"{k.of_limit:.0%}", k.limit, k.name, k.op, k.result, first_of(k.covers))
            for k in self.kernels
        )  # fmt: skip
        nodes = ((node.seconds, node.op, node.name, first_of(node.kernels)) for node in self.nodes)
        operators = ((sum(times), str(len(times)), op) for op, times in by_operator.items())
        return "\n".join(
            [
                *self._table(["GFLOP/s", "GB/s", "of", "limit", "kernel", "work", "result", "covers"], kernels, 3),
                *self._table(["operator", "node", "kernels"], nodes, 0),
                *self._table(["nodes", "operator"], operators, 1),
                *table(self._facts()),
            ]
        )

    def _table(self, header: list[str], rows: Iterable[tuple[Any, ...]], figures: int) -> list[str]:
        """The slowest rows, each of which starts with its seconds. `figures` more columns hold numbers."""
        ordered = sorted(rows, key=lambda row: -row[0])
        shown = [
            (seconds, [shortened(printable(cell), _LONGEST_CELL) for cell in cells])
            for seconds, *cells in ordered[:_ROWS_SHOWN]
        ]
        if rest := ordered[_ROWS_SHOWN:]:
            cells = [f"{len(rest)} more" if i == figures else "" for i in range(len(header))]
            shown.append((sum(row[0] for row in rest), cells))
        lines = [[f"{s * 1e3:.3f}", f"{s / self.kernel_seconds:.1%}", *cells] for s, cells in shown]
        return [*table([["ms", "share", *header], *lines], right=range(figures + 2)), ""]

    def _headline(self) -> list[tuple[str, str]]:
        speed = sum(kernel.operations for kernel in self.kernels) / self.seconds
        return [
            ("kernels", f"{len(self.kernels):,}"),
            (f"run on {counted(self.threads, 'thread')}", duration(self.seconds)),
            (f"of {quantity(self.peak_operations, 'FLOP/s')}", f"{speed / self.peak_operations:.0%}"),
        ]

    def _facts(self) -> list[tuple[str, str]]:
        inside = f"{self.kernel_seconds / self.seconds:.0%} of it in {counted(len(self.kernels), 'kernel')}"
        limits = (
            f"{quantity(self.peak_operations, 'FLOP/s')} in float32, {quantity(self.peak_bytes, 'B/s')} from memory"
        )
        return [
            ("timed run", f"{duration(self.seconds)} on {counted(self.threads, 'thread')}, {inside}"),
            ("limits", limits),
        ]


def profile(
    model: Any, inputs: Mapping[str, Any], *, threads: int | None = None, runs: int = 20, precision: str = "float32"
) -> Profile:
    """Compiles a Model, or anything that `plait.load` takes, with a clock around each kernel, and times `runs` runs.

    Times are means over the middle half of the runs, so they add up; the rest of a run is the call from Python and any
    callbacks. A node's time is an estimate: its share of its kernel's arithmetic. A kernel's speed is a share of the
    nearer of two limits, measured on the spot: float32 multiply-adds on registers, and reading 256 MiB from memory.
    int8 products and cached data can exceed 100%. In a trace, a kernel inside a loop is one slice.
    """
    from plait.backends.cpu.profile import measured  # Importing LLVM is slow, so only this pays for it.

    model, options, runs = (as_model(model), resolved(CompileOptions(threads, precision)), settings.count("runs", runs))
    timings, peaks = _timings(model, inputs, options, runs), measured(options.threads)
    rows = Listing(timings.graph, list(model.inputs), list(model.outputs), fused=True).rows
    operators = operators_of(model)
    kernels, parts = [], defaultdict(list)
    for node, (seconds, launches) in timings.kernels.items():
        kernels.append(_kernel_time(node, rows[node].at(timings.sizes), seconds, launches, timings.sizes, peaks))
        for source, (op, share) in _shares(node, rows[node].covers, timings.sizes).items():
            parts[source].append((operators.get(source, op), share * seconds, rows[node].name))
    nodes = [NodeTime(name, own[0][0], sum(p[1] for p in own), tuple(p[2] for p in own)) for name, own in parts.items()]
    return Profile(timings.seconds, options.threads, *peaks, kernels, sorted(nodes, key=lambda node: -node.seconds))


def _timings(model: Model, inputs: Mapping[str, Any], options: Options, runs: int) -> Timings:
    from plait.backends.cpu.profile import TimedExecutable

    found = []

    def execute(variants: Variants, arrays: Sequence[Array]) -> tuple[Variant, Sequence[Array]]:
        def attempt(variant: Variant) -> tuple[Variant, Sequence[Array]]:
            enter(variant)
            program = variant.program().suited_to([array.shape for array in arrays])
            found.append(TimedExecutable(program.graph, program.weights, options).profile(arrays, runs))
            return variant, found[-1].outputs

        return variants.run(arrays, attempt)

    definition_of(model).variants.serve(inputs, execute)
    return found[-1]


def _kernel_time(
    node: Node, row: Row, seconds: float, launches: int, values: Mapping[Symbol, Size], peaks: tuple[float, float]
) -> KernelTime:
    once, _ = tally(Graph((), (node,), node.results), id)
    work, traffic = (launches * int(sizes.substitute(figure, values)) for figure in (once.operations, once.traffic))
    nearer = max((work / seconds / peaks[0], "arithmetic"), (traffic / seconds / peaks[1], "memory"))
    return KernelTime(row.name, row.op, row.result, row.covers, seconds, launches, work, traffic, *nearer)


def _shares(kernel: Node, covers: Sequence[str], values: Mapping[Symbol, Size]) -> dict[str, tuple[str, float]]:
    """For each source, its dearest primitive and its share of the kernel's arithmetic."""
    work = Counter(dict.fromkeys(covers, 0))
    dearest = dict.fromkeys(covers, (-1, "copy"))
    for node in primitives_in(kernel):
        if (source := source_of(node)) in work:
            work[source] += (count := int(sizes.substitute(operations(node), values)))
            dearest[source] = max(dearest[source], (count, node.op.name))
    total = work.total()
    return {source: (dearest[source][1], work[source] / total if total else 1 / len(covers)) for source in covers}
