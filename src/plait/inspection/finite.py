"""`plait.debug.check_finite`: stops at the first node that gives a NaN or an infinity."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from plait import ops
from plait.api.staging import stage
from plait.api.trees import Tree, with_tensors
from plait.errors import NotFiniteError
from plait.inspection.subjects import operators_of
from plait.ir import dtypes
from plait.ir.dtypes import Array
from plait.ir.graph import Graph, Node, Value, map_attr, quoted
from plait.model.model import Model, definition_of, with_graphs
from plait.model.variants import Variant
from plait.ops import Tensor
from plait.ops.callbacks import REPORT_COTANGENT
from plait.ops.origins import originating
from plait.ops.primitive import Primitive
from plait.ops.tracing import apply_all, record
from plait.ops.walking import inline
from plait.settings import require_functions


def check_finite(function: Callable[..., Any], *, allow_inf: bool = False) -> Any:
    """The function or Model, but raising `NotFiniteError` at the first NaN or infinity, with the node that gave it.

    Derivatives are checked too, whether they are taken inside it or around it. An infinity that comes from a
    constant, as in a mask, may be passed on. With `allow_inf`, any may.
    """
    require_functions("check_finite", function)
    if isinstance(function, Model):
        return _checked_model(function, allow_inf)
    guard = _Guard(allow_inf, {})

    @functools.wraps(function, updated=())
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = with_tensors((args, kwargs))
        given = Tree((args, kwargs))
        for x, is_number in zip(given.tensors, given.numbers, strict=True):
            if not is_number:
                guard.watch("an argument holds", x)
        staged = stage(lambda inputs, scope: function(*args, **kwargs), [])
        return staged.finish(inline(guard.checked(staged.graph), staged.captured))

    return wrapper


def _checked_model(model: Model, allow_inf: bool) -> Model:
    guard = _Guard(allow_inf, operators_of(model))

    def convert(variant: Variant) -> Variant:
        return replace(variant, graph=guard.checked(variant.graph, list(model.inputs)))

    own = definition_of(model)
    return with_graphs(model, convert, own, own.variants.declared, {})


@dataclass(frozen=True)
class _Guard:
    allow_inf: bool
    #: The operator of each node of a file.
    operators: dict[str, str]

    def checked(self, graph: Graph, inputs: Sequence[str] = ()) -> Graph:
        """The graph with a look at the result of each step, and at the gradient that flows out of it."""

        def again(*given: Tensor) -> list[Tensor]:
            tensors = dict(zip(graph.inputs, given, strict=True))
            for name, x in zip(inputs, given, strict=False):
                self.watch(f"input {quoted(name)} holds", x)
            ends = _ends_of_steps(graph)
            # For each value inside a step, the values outside from which it is made.
            sources: dict[Value, list[Value]] = {}
            for node in graph.nodes:
                what = f"{self.operators.get(node.origin.name if node.origin else '', node.op)} {node.origin}"
                attrs = {name: map_attr(attr, lambda size: size, self.checked) for name, attr in node.attrs.items()}
                with originating(node.origin):
                    operands = [
                        self._watch_gradient(what, tensors[v]) if _enters(node, v) else tensors[v]
                        for v in node.operands
                    ]
                    tensors.update(zip(node.results, apply_all(node.op, operands, attrs), strict=True))
                    outside = list(dict.fromkeys(source for v in node.operands for source in sources.get(v, [v])))
                    for value in node.results if node.operands else ():
                        if value in ends:
                            self.watch(f"{what} gave", tensors[value], [tensors[source] for source in outside])
                        else:
                            sources[value] = outside
            return [tensors[value] for value in graph.outputs]

        return record(again, graph.input_types)

    def watch(self, words: str, x: Tensor, operands: Iterable[Tensor] = ()) -> None:
        if dtypes.is_float(x.dtype):
            floats = [operand for operand in operands if dtypes.is_float(operand.dtype)]
            ops.report(functools.partial(self._require_finite, words), [x, *floats])

    def _watch_gradient(self, what: str, x: Tensor) -> Tensor:
        look = functools.partial(self._require_finite, f"the gradient of {what} gave")
        return ops.apply(REPORT_COTANGENT, x, function=look) if dtypes.is_float(x.dtype) else x

    def _require_finite(self, words: str, array: Array, *operands: Array) -> None:
        if np.isfinite(array).all():
            return
        had_nan, had_infinity = (any(test(x).any() for x in operands) for test in (np.isnan, np.isinf))
        if (bad := np.isnan(array)).any():
            found = "NaN"
        elif self.allow_inf or had_infinity:
            return
        else:
            found, bad = "an infinity", np.isinf(array)
        place = f" at {np.argwhere(bad)[0].tolist()} ({bad.sum():,} of {bad.size:,} elements)" if array.ndim else ""
        cause = "NaN" if had_nan else "an infinity" if had_infinity else None
        raise NotFiniteError(f"{words} {found}{place}." + (f"\n  It was given {cause}." if cause else ""))


def _is_from_file(node: Node) -> bool:
    return node.origin is not None and node.origin.line is None


def _enters(node: Node, operand: Value) -> bool:
    """Whether the operand comes from another step."""
    return not _is_from_file(node) or operand.node.origin != node.origin


def _ends_of_steps(graph: Graph) -> set[Value]:
    """A step is a node of a file, inside which a NaN may be made and masked, or else a primitive that computes."""
    passed_on = {value for node in graph.nodes for value in node.operands if _enters(node, value)}
    return {
        value
        for value in passed_on
        if _is_from_file(value.node) or (isinstance(value.node.op, Primitive) and not value.node.op.moves_only)
    }.union(graph.outputs)
