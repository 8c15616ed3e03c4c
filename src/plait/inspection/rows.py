"""A graph as a list of rows, one for each node, which is what tables and drawings are made from."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

from plait.formats.source.element_types import spelt
from plait.inspection.costs import Cost, operations, tally
from plait.inspection.text import plain
from plait.ir import sizes
from plait.ir.graph import Graph, Node, TensorType, Value, subgraphs, with_sizes
from plait.ir.sizes import Size, Symbol
from plait.lowering.fusion import ALIASES, Fused
from plait.lowering.indexing import VIEWS
from plait.model.inputs import Port
from plait.ops.nesting import HoldsGraphs
from plait.ops.sources import CONSTANT


@dataclass(frozen=True)
class Row:
    name: str
    op: str
    #: The tensors that it reads and makes, by name. A type or a cost that cannot be known is None.
    inputs: tuple[str, ...]
    outputs: Mapping[str, Port | None]
    cost: Cost | None
    #: The nodes of the file, or the lines of Python, whose work it does.
    covers: tuple[str, ...]
    #: The names of the branches and loops around it, outermost first.
    within: tuple[str, ...] = ()
    #: For a branch or a loop, the outputs of the graphs that it holds.
    yields: tuple[str, ...] = ()
    #: Why plait cannot build it.
    problem: str | None = None

    @property
    def result(self) -> str:
        return ", ".join("?" if type is None else str(type) for type in self.outputs.values())

    def at(self, values: Mapping[Symbol, Size]) -> "Row":
        outputs = {name: sized(type, values) for name, type in self.outputs.items()}
        return replace(self, outputs=outputs, cost=self.cost and self.cost.at(values))

    def to_dict(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "op": self.op,
            "inputs": list(self.inputs),
            "outputs": {name: type_to_dict(type) for name, type in self.outputs.items()},
            "cost": self.cost and cost_to_dict(self.cost),
            "covers": list(self.covers),
            "within": list(self.within),
            "problem": self.problem,
        }


def sized(type: Any, values: Mapping[Symbol, Size]) -> Any:
    """A type of any kind with symbols replaced."""
    return replace(type, shape=with_sizes(type.shape, values)) if isinstance(type, TensorType) else type


def type_to_dict(type: Any) -> dict[str, Any]:
    dtype, shape = getattr(type, "dtype", None), getattr(type, "shape", None)
    return {
        "dtype": None if dtype is None else spelt(dtype),
        "shape": None if shape is None else list(map(plain, shape)),
        "type": None if type is None else str(type),
    }


def cost_to_dict(cost: Cost) -> dict[str, int | str]:
    return {name: plain(figure) for name, figure in cost._asdict().items()}


def source_of(node: Node) -> str:
    """The name of the file's node, or the line of Python, from which a node came."""
    name, line = node.origin or ("?", None)
    return name if line is None else f"{name}:{line}"


def primitives_in(node: Node) -> Iterator[Node]:
    """The nodes of a kernel. Any other node stands for itself."""
    if isinstance(node.op, Fused):
        for inner in node.attrs["body"].nodes:
            yield from primitives_in(inner)
    else:
        yield node


class Listing:
    """The rows of a graph of primitives or of kernels. Constants and checks get none, nor do a kernel's reshapes."""

    def __init__(self, graph: Graph, inputs: Sequence[str], outputs: Sequence[str], *, fused: bool = False) -> None:
        self.rows: dict[Node, Row] = {}
        self.cost, self._costs = tally(graph, lambda node: node)
        self.names: dict[Value, str] = dict(zip(graph.inputs, _each(inputs, graph.inputs), strict=True))
        self._wanted = dict(zip(graph.outputs, outputs := _each(outputs, graph.outputs), strict=True))
        self._numbers, self._fused = count(), fused
        self._computing = {
            source_of(inner) for node in self._costs for inner in primitives_in(node) if _computes(inner)
        }
        self._add(graph, ())
        #: The tensor that each output is, and its type.
        self.outputs = {name: (self.names[v], v.type) for name, v in zip(outputs, graph.outputs, strict=True)}

    def _add(self, graph: Graph, within: tuple[str, ...]) -> None:
        for node in graph.nodes:
            if node.op is CONSTANT:
                self.names[node.result] = f"constant {node.result.type}"
            elif self._fused and node.op in ALIASES:
                self.names[node.result] = self.names[node.operands[0]]
            elif node.types:
                self._add_row(node, within)

    def _add_row(self, node: Node, within: tuple[str, ...]) -> None:
        name = f"%{next(self._numbers)}"
        for value in node.results:
            self.names[value] = self._wanted.get(value, f"{name}.{value.position}" if len(node.types) > 1 else name)
        inputs = tuple(self.names[value] for value in node.operands)
        outputs = {self.names[value]: value.type for value in node.results}
        self.rows[node] = Row(
            name, _title(node), inputs, outputs, self._costs.get(node, Cost()), self._covers(node), within
        )
        if isinstance(node.op, HoldsGraphs):
            for body in (bodies := subgraphs(node)):
                # The last operands are the last inputs of each graph.
                self.names |= dict.fromkeys(body.inputs, f"{name}.input")
                self.names |= zip(reversed(body.inputs), reversed(inputs), strict=False)
                self._add(body, (*within, name))
            yields = tuple(self.names[value] for body in bodies for value in body.outputs)
            self.rows[node] = replace(self.rows[node], yields=yields)

    def _covers(self, node: Node) -> tuple[str, ...]:
        """Equal views are shared, so one that came with some node's arithmetic may now serve another's."""
        inner = [part for part in primitives_in(node) if part.operands]
        own = (source_of(part) for part in inner if part.op not in VIEWS or source_of(part) not in self._computing)
        return tuple(dict.fromkeys(own)) or (source_of(node),)


def _each(names: Sequence[str], values: Sequence[Value]) -> Sequence[str]:
    """A sequence or a map is several values of a graph, or none, and then they can only be numbered."""
    return names if len(names) == len(values) else [f"{', '.join(names)} [{i}]" for i in range(len(values))]


def _computes(node: Node) -> bool:
    return operations(node) != 0


def _title(node: Node) -> str:
    if not isinstance(node.op, Fused):
        return node.op.name
    inner = [part for part in primitives_in(node) if part.operands and part.op not in ALIASES]
    return " ".join(dict.fromkeys(part.op.name for part in [*filter(_computes, inner)] or inner)) or "copy"


def peak_bytes(rows: Sequence[Row], kept: Collection[str]) -> Size:
    """The most bytes that the results of the outermost rows take at once. As a formula, it is an upper bound."""
    outermost = [i for i, row in enumerate(rows) if not row.within]
    last_read: dict[str, int] = {}
    for start, end in zip(outermost, [*outermost[1:], len(rows)], strict=False):
        last_read |= {name: start for row in rows[start:end] for name in row.inputs}
    freed: defaultdict[int, list[Size]] = defaultdict(list)
    alive: Size = 0
    most: dict[Any, int] = {}
    for i in outermost:
        for name, type in rows[i].outputs.items():
            if isinstance(type, TensorType):
                alive += type.nbytes
                freed[len(rows) if name in kept else last_read.get(name, i)].append(type.nbytes)
        for monomial, coefficient in sizes.terms_of(alive).items():
            most[monomial] = max(most.get(monomial, 0), coefficient)
        alive -= sizes.total(freed.pop(i, ()))
    return sizes.from_terms(most)
