"""Prepares an offline graph: one symbol for time, and no composite that goes along it."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from plait.ir import sizes
from plait.ir.graph import Attrs, Graph, Node, map_attr, rebuilt, with_sizes
from plait.ir.sizes import Atom, Maximum, Quotient, Size, Symbol
from plait.ops import Complaint, Tensor
from plait.ops.axes import touched
from plait.ops.checks import CHECK
from plait.ops.composite import Composite
from plait.ops.slicing import SLICE
from plait.ops.tracing import apply_all, record
from plait.ops.walking import walk
from plait.transforms.streaming.attention import SOFTMAX
from plait.transforms.streaming.framewise import is_framewise, mentions, timed_axes
from plait.transforms.streaming.step import FAR, far_in


def with_one_clock(graph: Graph, streamed: Sequence[Symbol]) -> tuple[Graph, Symbol]:
    """Each streamed length as the graph's checks tie it to the others. Lengths that nothing ties are equal."""
    free = list(streamed)
    while len(free) > 1:
        margins = [node.attrs["margin"] for node in graph.nodes if node.op is CHECK and node.attrs["zero"]]
        symbol, size = next(_ties(margins, free), (free[-1], free[0]))
        graph = with_sizes(graph, {symbol: size})
        free.remove(symbol)
    return graph, free[0]


def _ties(zeros: Sequence[Size], free: Sequence[Symbol]) -> Iterator[tuple[Symbol, Size]]:
    for zero, symbol in itertools.product(zeros, reversed(free)):
        slope, rest = sizes.linear_in(zero, symbol) or (0, 0)
        if slope in (1, -1) and (others := sizes.symbols_in([rest])) and others <= set(free):
            yield symbol, -slope * rest


def without_composites(graph: Graph, total: Symbol) -> Graph:
    def step(node: Node, attrs: Attrs, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        if isinstance(node.op, Composite) and mentions(node, total) and not is_framewise(node, total):
            timed = timed_axes(operands[0].type, total)
            if node.op is not SOFTMAX or len(timed) < 2 or attrs["axes"] != (timed[-1],):
                inner = node.op.expansion([x.type for x in operands], attrs)
                return walk(inner, operands, step, lambda x: x)
        return apply_all(node.op, operands, attrs)

    return record(lambda *inputs: walk(graph, inputs, step, lambda x: x), graph.input_types)


def without_clamps(graph: Graph, total: Symbol) -> Graph:
    """`table[:T]` and `x[-3:]` have the lesser of two lengths. A stream takes them as written, and checks that."""
    chosen: dict[Atom, Size] = {}
    checks = []
    for node, atom, is_table in _clamps(graph, total):
        lesser, greater = sorted(atom.choices, key=lambda choice: sizes.substitute(choice, {total: FAR}))
        is_most = is_table and isinstance(lesser, int) and lesser > 0
        chosen[atom], other = (lesser, greater) if is_most else (greater, lesser)
        need = f"a length of at most {lesser}, like its table" if is_most else "a signal that it fits in"
        attrs = {"margin": chosen[atom] - other, "zero": False, "complaint": Complaint("a slice", need, (greater,))}
        checks.append(Node(CHECK, (), attrs, (), node.origin))

    def decided(atom: Atom) -> Size | None:
        return sizes.with_atoms(chosen[atom], decided) if atom in chosen else None

    def changed(attr: Any) -> Any:
        return map_attr(attr, lambda size: sizes.with_atoms(size, decided), lambda inner: rebuilt(inner, changed))

    graph = rebuilt(graph, changed) if chosen else graph
    return Graph(graph.inputs, (*checks, *graph.nodes), graph.outputs)


def _clamps(graph: Graph, total: Symbol) -> Iterator[tuple[Node, Maximum, bool]]:
    """The maxima that slices bring in, where they cut a fixed table or cut a signal to a fixed length."""
    for node in graph.nodes:
        for axis in touched(node.attrs["axes"]) if node.op is SLICE else ():
            (start, size, _), length = node.attrs["axes"][axis], node.operands[0].type.shape[axis]
            is_table = total not in sizes.symbols_in([length])
            if is_table or total not in sizes.symbols_in([far_in(size, total)]):
                for atom in _maxima(start, size):
                    if atom.symbols == {total} and atom not in _maxima(length):
                        yield node, atom, is_table


def _maxima(*given: Size) -> list[Maximum]:
    atoms = [atom for size in given for term in sizes.terms_of(size) for atom in term]
    inner = [atom.numerator for atom in atoms if isinstance(atom, Quotient)]
    inner += [choice for atom in atoms if isinstance(atom, Maximum) for choice in atom.choices]
    return [*(atom for atom in atoms if isinstance(atom, Maximum)), *(_maxima(*inner) if inner else ())]
