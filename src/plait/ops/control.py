"""Control flow: nodes that hold graphs."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from plait.errors import DTypeError
from plait.ir import dtypes, sizes
from plait.ir.dtypes import Array
from plait.ir.graph import Attrs, Graph, TensorType, input_value
from plait.ir.sizes import Size, Symbol
from plait.ops.composite import cost_of
from plait.ops.origins import complain
from plait.ops.primitive import Example, Primitive, Sample, example
from plait.ops.shapes import reshape
from plait.ops.slicing import concat
from plait.ops.tensor import Tensor
from plait.ops.tracing import Trace, apply_all, current_trace, known


class Cond(Primitive):
    """Runs the first graph if a boolean scalar is true, else the second, on the other operands.

    Where the branches' results differ in size, `types` holds a new symbol.
    """

    binds_sizes = True

    def infer(
        self,
        predicate: TensorType,
        *operands: TensorType,
        branches: tuple[Graph, Graph],
        types: tuple[TensorType, ...],
    ) -> tuple[TensorType, ...]:
        assert predicate == TensorType(dtypes.bool_, ())
        assert all(
            branch.input_types == operands and len(branch.outputs) == len(types) for branch in branches
        )
        return types

    def reference(
        self, predicate: Array, *operands: Array, branches: Sequence[Callable[..., Any]], types: Any
    ) -> Any:
        return branches[0 if predicate else 1](*operands)

    def cost(self, operands: Sequence[TensorType], results: Sequence[TensorType], attrs: Attrs) -> Size:
        return reduce(sizes.maximum, map(cost_of, attrs["branches"]))

    def examples(self) -> Sequence[Example]:
        def choose(flag: Tensor, x: Tensor, y: Tensor) -> list[Tensor]:
            return [
                *cond(flag, lambda: [x, concat([x, y])], lambda: [x[::-1], y]),
                *cond(~flag, lambda: [x, concat([x, y])], lambda: [x[::-1], y]),
            ]

        return [example(choose, Sample((), dtype="bool"), (5,), (3,))]


COND = Cond("cond")


def cond(
    predicate: Tensor, if_true: Callable[[], Sequence[Tensor]], if_false: Callable[[], Sequence[Tensor]]
) -> list[Tensor]:
    """The results of one of two functions. If the predicate is known already, only that one is traced."""
    if predicate.dtype != dtypes.bool_:
        raise complain("cond", "a boolean condition", predicate.type, kind=DTypeError)
    predicate = reshape(predicate, ())
    if (answer := known(predicate)) is not None:
        return list(if_true() if answer else if_false())
    outer = current_trace()
    assert outer is not None
    traced = []
    for function in (if_true, if_false):
        with Trace() as trace:
            traced.append((trace.finish(function()), trace.captured))

    # Both branches take everything that either one uses.
    used = [
        _used_inputs(graph, {outer.value(x): inner for inner, x in captured.items()})
        for graph, captured in traced
    ]
    operands = list(used[0] | used[1])
    branches = tuple(
        Graph(
            tuple(own.get(value) or input_value(value.type) for value in operands), graph.nodes, graph.outputs
        )
        for (graph, _), own in zip(traced, used, strict=True)
    )
    attrs = {"branches": branches, "types": _joined_types(*branches)}
    return list(apply_all(COND, [predicate, *map(outer.tensor, operands)], attrs))


def _used_inputs(graph: Graph, inputs: dict[Any, Any]) -> dict[Any, Any]:
    used = {*graph.outputs, *(value for node in graph.nodes for value in node.operands)}
    return {outer: inner for outer, inner in inputs.items() if inner in used}


def _joined_types(first: Graph, second: Graph) -> tuple[TensorType, ...]:
    given = (f"({', '.join(map(str, graph.output_types))})" for graph in (first, second))
    if [type.dtype for type in first.output_types] != [type.dtype for type in second.output_types]:
        raise complain("cond", "branches whose results have the same element types", *given, kind=DTypeError)
    if [type.ndim for type in first.output_types] != [type.ndim for type in second.output_types]:
        raise complain("cond", "branches whose results have the same ranks", *given)
    # Two branches never share a symbol of their own, so equal sizes are made of outer symbols.
    joined: dict[tuple[Size, Size], Size] = {}
    return tuple(
        TensorType(
            a.dtype,
            tuple(
                m if m == n else joined.setdefault((m, n), Symbol("n"))
                for m, n in zip(a.shape, b.shape, strict=True)
            ),
        )
        for a, b in zip(first.output_types, second.output_types, strict=True)
    )
