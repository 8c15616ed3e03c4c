"""Going through a graph node by node, to build it again: as it is, or transformed."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from plait.ir.graph import Attrs, Graph, Node, bare_symbols, with_sizes
from plait.ir.sizes import Size, Symbol
from plait.ops.checks import BIND_SIZE, as_size
from plait.ops.control import COND
from plait.ops.dynamic_loops import DYNAMIC_WHILE, static_form
from plait.ops.origins import originating
from plait.ops.tensor import Tensor
from plait.ops.tracing import apply_all

_T = TypeVar("_T")


def walk(
    graph: Graph,
    inputs: Sequence[_T],
    step: Callable[[Node, Attrs, Sequence[_T]], Sequence[_T]],
    tensor_of: Callable[[_T], Tensor],
) -> list[_T]:
    """What `step` makes of the outputs, when it is given each node, its attributes and its operands in turn.

    A branch, a loop or a size that is decided by elements already at hand is settled on the spot. The symbols that
    the graph binds may so become numbers, or other symbols, and are replaced from there on.
    """
    items = dict(zip(graph.inputs, inputs, strict=True))
    settled: dict[Symbol, Size] = {}
    for node in graph.nodes:
        operands = [items[value] for value in node.operands]
        attrs = {name: with_sizes(attr, settled) for name, attr in node.attrs.items()} if settled else node.attrs
        decider = tensor_of(operands[0]) if node.op.binds_sizes else None
        results: Sequence[_T]
        with originating(node.origin):
            if node.op is DYNAMIC_WHILE:
                tensors = list(map(tensor_of, operands))
                if all(
                    x._has_elements and x.ndim == value.type.ndim
                    for x, value in zip(tensors, node.operands, strict=True)
                ):
                    results = walk(static_form(tensors, attrs), operands, step, tensor_of)
                else:
                    results = step(node, attrs, operands)
            elif decider is None or decider.ndim or not decider._has_elements:
                results = step(node, attrs, operands)
            elif node.op is BIND_SIZE:
                settled[attrs["symbol"]] = as_size(decider)
                continue
            else:
                assert node.op is COND
                results = walk(attrs["branches"][0 if decider else 1], operands[1:], step, tensor_of)
        for symbol, (position, axis) in bare_symbols(node.types if node.op in (COND, DYNAMIC_WHILE) else ()).items():
            # Counted from the end, because a transform may have added leading axes.
            if (size := tensor_of(results[position]).type.shape[axis - node.types[position].ndim]) != symbol:
                settled.setdefault(symbol, size)
        items.update(zip(node.results, results, strict=True))
    return [items[value] for value in graph.outputs]


def inline(graph: Graph, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Like `replay`, for a graph that may bind sizes and inputs that may have elements."""
    return walk(graph, inputs, lambda node, attrs, operands: apply_all(node.op, operands, attrs), lambda x: x)
