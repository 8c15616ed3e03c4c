"""Updates in place: orders a fused graph so that a caller may give an output the memory of an input.

Such an output is written only after the last read of its input, and after everything that can fail, so a run
that fails leaves the input as it was. Where no order allows that, the output is made aside and copied at the end.
"""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from plait.ir.graph import INPUT, Graph, Node, Updates, Value, subgraphs
from plait.lowering.fusion import ALIASES, FUSED, Fused, copied, owner
from plait.lowering.indexing import VIEWS, any_index
from plait.lowering.scalars import Load, Program
from plait.lowering.winograd_transform import MIX
from plait.ops.checks import CHECK
from plait.ops.elementwise import Elementwise
from plait.ops.gathering import CHECK_INDEX
from plait.ops.ordered import SCATTER
from plait.ops.reductions import Reduce
from plait.ops.sources import CONSTANT

_log = logging.getLogger("plait.compile")


def in_place(graph: Graph, updates: Updates) -> Graph:
    replaced = {owner(graph.outputs[output]): graph.inputs[input] for output, input in updates}
    nodes = _failures_first(graph.nodes)
    schedule = _Schedule(nodes, replaced)
    if schedule.aside:
        _log.info("%d of %d updates cannot be made in place, and are copied", len(schedule.aside), len(replaced))
    copies = {value: copied(value) for value in graph.outputs if owner(value) in schedule.aside}
    outputs = tuple(copies[value].result if value in copies else value for value in graph.outputs)
    return Graph(graph.inputs, (*schedule.nodes, *copies.values()), outputs)


def _can_fail(node: Node) -> bool:
    """A check does not count: a plan makes it as soon as its symbols are bound, which does count."""
    if isinstance(node.op, Fused):
        return any(inner.op is CHECK_INDEX for body in subgraphs(node) for inner in body.nodes)
    return node.op not in (CHECK, CONSTANT, *ALIASES)


def _failures_first(nodes: Sequence[Node]) -> list[Node]:
    early: set[Node] = set()
    for node in reversed(nodes):
        if node in early or _can_fail(node):
            early.update((node, *(value.node for value in node.operands)))
    return sorted(nodes, key=lambda node: node not in early)


def _reads(node: Node) -> Iterable[Value]:
    return () if node.op in ALIASES else set(map(owner, node.operands))


class _Schedule:
    """Holds each writer of a replacement back, until its input is free or another node needs its result."""

    def __init__(self, nodes: Sequence[Node], replaced: Mapping[Value, Value]) -> None:
        self._replaced = replaced
        self._readers = Counter(value for node in nodes for value in _reads(node))
        self._failures = sum(map(_can_fail, nodes))
        self._held: dict[Node, None] = {}
        self.nodes: list[Node] = []
        #: The replacements that must not be written over their inputs.
        self.aside: set[Value] = set()
        for node in nodes:
            is_writer = not _can_fail(node) and not replaced.keys().isdisjoint(node.results)
            waits = self._waits(node)
            if (is_writer and (waits or not self._is_free(node))) or (waits and node.op in ALIASES):
                self._held[node] = None
            else:
                self._add(node)
        while self._held:
            free = [node for node in self._held if not self._waits(node) and self._is_free(node)]
            for node in free or [next(iter(self._held))]:
                self._add(node)

    def _waits(self, node: Node) -> bool:
        return any(value.node in self._held for value in node.operands)

    def _is_free(self, node: Node) -> bool:
        return all(self._may_replace(node, value) for value in node.results if value in self._replaced)

    def _may_replace(self, node: Node, result: Value) -> bool:
        old = self._replaced[result]
        if old in _reads(node):
            return not self._failures and self._readers[old] == 1 and old in overwritable(node)
        return not self._failures and not self._readers[old]

    def _add(self, last: Node) -> None:
        """Adds a node, after those held back that it needs."""
        pending = [last]
        while pending:
            if needed := next((value.node for value in pending[-1].operands if value.node in self._held), None):
                pending.append(needed)
                continue
            node = pending.pop()
            self.aside.update(v for v in node.results if v in self._replaced and not self._may_replace(node, v))
            self._held.pop(node, None)
            self._readers.subtract(_reads(node))
            self._failures -= _can_fail(node)
            self.nodes.append(node)


def overwritable(node: Node) -> list[Value]:
    """The operands of which each element is read only by the point that writes to the same place."""
    if isinstance(node.op, Fused) and node.op.prepares_operand:
        (packer, *_, product), body = node.attrs["body"].nodes, node.attrs["body"]
        outer = dict(zip(body.inputs, map(owner, node.operands), strict=True))
        usable = set(overwritable(product)) - set(packer.operands)
        needed = {operand for inner, operand in outer.items() if inner not in usable}
        return [operand for operand in outer.values() if operand not in needed]
    if node.op is not FUSED:
        return []
    body, type = node.attrs["body"], node.result.type
    last = body.outputs[0].node.op
    is_pointwise = isinstance(last, Elementwise) or last in VIEWS or last in (INPUT, SCATTER)
    if not is_pointwise or any(isinstance(inner.op, Reduce) or inner.op is MIX for inner in body.nodes):
        return []
    alike = [owner(v) for v in node.operands if (v.type.nbytes, v.type.size) == (type.nbytes, type.size)]
    if not alike:
        return []
    elsewhere = {owner(node.operands[buffer]) for buffer in _read_elsewhere(Program(body))}
    return [value for value in alike if value not in elsewhere]


def _read_elsewhere(program: Program) -> set[int]:
    """The buffers that a kernel reads at another place than it writes to, or after it has begun to write."""
    body, last = program.body, program.output.node
    if last.op is SCATTER:
        (result, offset), later = program.first_operand(), last.operands[1:]
        scalars = program.walk(program.at(value, any_index(value.type.shape)) for value in later)
        found = {scalar.buffer for scalar in scalars if isinstance(scalar, Load)}
    else:
        (result, offset), found = program.result(), set()
    for value in program.anchor.operands if program.anchor else ():
        while value not in body.inputs:
            (value,) = value.node.operands
        found.add(body.inputs.index(value))
    return found | {s.buffer for s in program.walk([result]) if isinstance(s, Load) and s.offset != offset}
