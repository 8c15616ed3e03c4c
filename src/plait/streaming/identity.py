"""Which model a stream's state belongs to.

The digests are of what the user gave, before any pass has seen it. So they are the same in every process and on
every machine, and they leave out the names of nodes, the lines of source, and the order of independent operators.
"""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from importlib.metadata import PackageNotFoundError, version
from typing import Any, NamedTuple

import numpy as np

from plait.formats.source.graph import Initializer, SourceGraph
from plait.ir import dtypes, sizes
from plait.ir.dtypes import Array
from plait.ir.graph import Graph, Payload, TensorType, bare_symbols
from plait.ir.sizes import Expr, Symbol
from plait.model.model import Model, definition_of
from plait.model.variants import Variant
from plait.ops import Tensor
from plait.ops.checks import RETYPE


class Digests(NamedTuple):
    weights: str
    #: Of the operators, with each weight in its place.
    graph: str
    #: For a traced model, the release of plait that recorded the operators. Empty for a file.
    traced_by: str

    def difference(self, other: "Digests") -> str | None:
        if self.weights != other.weights:
            return "other weights"
        # Another release may record a function as other operators.
        is_comparable = self.traced_by == other.traced_by
        return "another graph" if is_comparable and self.graph != other.graph else None


class Identity:
    """The model as it is now. Nothing is hashed until `digests` is asked for."""

    def __init__(self, model: Model, variant: Variant, streamed: Sequence[Symbol]) -> None:
        self._graph = variant.graph
        self._inputs = [weight.value for weight in variant.weights]
        self._variables = [weight.value for _, weight in sorted(model.variables().items())]
        ports = variant.graph.input_types[: len(model.inputs)]
        self._axes = [[not sizes.symbols_in([size]).isdisjoint(streamed) for size in port.shape] for port in ports]
        file = definition_of(model).file
        self._source = file.graph if file and not file.adapters else None
        self._stored = {item: weight.value for item, weight in file.weights.items()} if file else {}

    @cached_property
    def digests(self) -> Digests:
        if self._source:
            of_file = _FileHasher(self._stored)
            graph = of_file.graph(self._source, {})
            return Digests(_digest(sorted(of_file.weights)), _digest(graph, self._axes), "")
        of_trace = _TraceHasher(self._graph)
        weights = [of_trace.array(weight.compute()) for weight in self._inputs]
        graph = of_trace.graph(self._graph, weights)
        variables = [of_trace.array(weight.compute()) for weight in self._variables]
        constants = sorted(of_trace.weights.difference(variables))
        return Digests(_digest(variables, constants), _digest(graph, self._axes), _release())


def _release() -> str:
    try:
        return version("plait")
    except PackageNotFoundError:
        return "not installed"


def _digest(*parts: object) -> str:
    """Of strings, numbers, and lists of them."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


class _Hasher:
    def __init__(self) -> None:
        #: The digests of the arrays that look like weights, rather than like shapes or the constants of a formula.
        self.weights: set[str] = set()
        self._arrays: dict[int, tuple[Array, str]] = {}

    def array(self, array: Array) -> str:
        if id(array) not in self._arrays:
            if array.dtype == object:
                content = _digest(array.tolist())
            else:
                content = hashlib.sha256(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data).hexdigest()
            self._arrays[id(array)] = array, (digest := _digest(array.dtype.name, list(array.shape), content))
            is_quantised = array.dtype.itemsize == 1 and array.dtype != dtypes.bool_
            if array.size > 1 and (array.dtype.kind in "fV" or is_quantised):
                self.weights.add(digest)
        return self._arrays[id(array)][1]


class _FileHasher(_Hasher):
    """Each tensor's digest is made of its node's, and so of all that leads to it."""

    def __init__(self, weights: Mapping[Initializer, Tensor]) -> None:
        super().__init__()
        self._current = weights

    def graph(self, graph: SourceGraph, outer: Mapping[str, str]) -> str:
        depth = _digest(outer.get("", ""))
        # An input that is left out has the empty name, whose digest also tells a body's inputs from those around it.
        known = {**outer, "": depth}
        known |= {item.name: _digest(depth, position) for position, item in enumerate(graph.inputs)}
        for name, item in graph.initializers.items():
            known[name] = self.array(self._current[item].compute() if item in self._current else item.array)
        for node in graph.nodes:
            attrs = [(name, self._attribute(attr, known)) for name, attr in sorted(node.attrs.items())]
            digest = _digest(node.domain, node.op_type, node.opset, attrs, [known[name] for name in node.inputs])
            known |= {name: _digest(digest, position) for position, name in enumerate(node.outputs) if name}
        return _digest([known[item.name] for item in graph.outputs])

    def _attribute(self, attr: Any, known: Mapping[str, str]) -> object:
        if isinstance(attr, SourceGraph):
            return self.graph(attr, known)
        if isinstance(attr, tuple):
            return [self._attribute(item, known) for item in attr]
        return self.array(np.asarray(attr)) if hasattr(attr, "__array__") else _plain(attr)


class _TraceHasher(_Hasher):
    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self._ranks = {symbol: rank for rank, symbol in enumerate(bare_symbols(graph.input_types))}

    def graph(self, graph: Graph, weights: Sequence[str] = ()) -> str:
        """`weights` has the digests of its last inputs."""
        places = [_digest(position) for position in range(len(graph.inputs) - len(weights))]
        known = dict(zip(graph.inputs, [*places, *weights], strict=True))
        for node in graph.nodes:
            operands = [known[value] for value in node.operands]
            if node.op is RETYPE:
                known[node.result] = operands[0]
            elif node.types:
                attrs = [(name, self._attribute(attr)) for name, attr in sorted(node.attrs.items())]
                digest = _digest(node.op.name, attrs, operands)
                known |= {value: _digest(digest, value.position) for value in node.results}
        return _digest([known[value] for value in graph.outputs])

    def _attribute(self, attr: Any) -> object:
        match attr:
            case Graph():
                return self.graph(attr)
            case Payload():
                return self.array(attr.array)
            case TensorType():
                return [attr.dtype.name, self._attribute(attr.shape)]
            case tuple():
                return [self._attribute(item) for item in attr]
            case Expr():
                # Its values, and not its spelling.
                return [sizes.substitute(attr, self._sample(attr.symbols, base)) for base in (3, 1_000_003)]
        return _plain(attr)

    def _sample(self, symbols: Iterable[Symbol], base: int) -> dict[Symbol, int]:
        return {symbol: base * (2 + self._ranks.get(symbol, -1)) for symbol in symbols}


def _plain(attr: object) -> object:
    """The spelling of anything else, such as a Python function, may hold an address."""
    if isinstance(attr, np.dtype):
        return attr.name
    value = attr.item() if isinstance(attr, np.generic) else attr
    return value if isinstance(value, str | bytes | int | float) else None
