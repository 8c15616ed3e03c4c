"""The NumPy interpreter: slow, simple, and the oracle for all generated code."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from plait.ir import sizes
from plait.ir.dtypes import Array
from plait.ir.graph import Attrs, Graph, Operator, TensorType, Value, bare_symbols, map_attr
from plait.ir.sizes import Size, Symbol
from plait.ops.origins import originating
from plait.ops.primitive import Primitive


def evaluate(op: Operator, operands: Sequence[Array], attrs: Attrs) -> tuple[Array, ...]:
    """Runs one reference. NaN, infinity and overflow are results here, not warnings."""
    assert isinstance(op, Primitive)
    with np.errstate(all="ignore"):
        results = op.reference(*operands, **attrs)
    return tuple(map(np.asarray, results if isinstance(results, tuple) else (results,)))


def interpret(graph: Graph, *inputs: Array, outer: Mapping[Symbol, Size] | None = None) -> tuple[Array, ...]:
    """The outputs of `graph`, which may be views of its inputs and constants."""
    bound = dict(outer or {})
    _bind(bound, graph.input_types, inputs)
    arrays: dict[Value, Array] = dict(zip(graph.inputs, inputs, strict=True))
    last_use = {value: node for node in graph.nodes for value in node.operands}
    kept = set(graph.outputs)
    resolve = partial(
        map_attr,
        on_size=lambda size: sizes.substitute(size, bound),
        on_graph=lambda inner: partial(interpret, inner, outer=bound),
    )
    for node in graph.nodes:
        with originating(node.origin):
            attrs = {name: resolve(attr) for name, attr in node.attrs.items()}
            results = evaluate(node.op, [arrays[value] for value in node.operands], attrs)
        if node.op.binds_sizes:
            _bind(bound, node.types, results)
        arrays.update(zip(node.results, results, strict=True))
        for value in node.operands:
            if last_use[value] is node and value not in kept:
                arrays.pop(value, None)
    return tuple(arrays[value] for value in graph.outputs)


def _bind(bound: dict[Symbol, Size], types: Sequence[TensorType], arrays: Sequence[Array]) -> None:
    for symbol, (position, axis) in bare_symbols(types).items():
        bound.setdefault(symbol, arrays[position].shape[axis])
