"""Branches whose results need not have one rank or structure, and of which one may make no sense.

A graph has one rank for each value. So where two branches differ, their result is an `Either`, and each node that takes
it is built twice, under the same condition, until the two sides agree again. That is tail duplication.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from plait import ops
from plait.errors import Error, TracingError
from plait.formats.source.arguments import NotYetKnownError
from plait.formats.source.values import (
    AnyTensor,
    Either,
    Form,
    Value,
    flattened,
    structure_of,
    unflattened,
    with_leaves,
)
from plait.ir import dtypes, sizes
from plait.ir.graph import INPUT, TensorType
from plait.ir.sizes import Symbol
from plait.ops import Tensor
from plait.ops.checks import CHECK
from plait.ops.origins import Failure
from plait.ops.tracing import Closure, ancestors, close_over, identity, replay

Branch: TypeAlias = Callable[[], Sequence[Value]]
# Nodes that are built twice cannot fuse. Past so many, a graph for each case is better, if the cases can be told apart.
_MOST_DUPLICATED = 16


class _Side(NamedTuple):
    closure: Closure
    #: The structure of each result, with a type for each Tensor.
    types: list[Form]


def branch(condition: Tensor, if_true: Branch, if_false: Branch) -> list[Value]:
    """The results of one of two functions. One that cannot be built raises its error in a run that takes it."""
    condition, mark = ops.as_predicate(condition), Symbol("mark")
    if (answer := ops.known(condition)) is not None:
        return list(if_true() if answer else if_false())
    sides = [_traced(function) for function in (if_true, if_false)]
    built = [side for side in sides if isinstance(side, _Side)]
    errors = [side for side in sides if isinstance(side, Error)]
    if not built:
        raise errors[0]
    if errors and not _inputs_behind(condition):
        # Sizes alone decide it, and the branch may make sense for those of the calls that take it.
        undecided = NotYetKnownError(condition, "a condition")
        undecided.args = (f"{undecided}\n  One graph cannot hold both branches: {errors[0]}",)
        raise undecided
    if len({len(side.types) for side in built}) > 1:
        raise ops.complain("a branch", "as many results as the other", *(len(side.types) for side in built))
    differ = [len({structure_of(type) for type in types}) > 1 for types in zip(*(x.types for x in built), strict=True)]

    def stand_in(type: TensorType, *leading: int) -> Tensor:
        # A size that only the other branch checks may be negative here.
        shape = (sizes.maximum(n, 0) if sizes.is_older(n, mark) else 0 for n in type.shape)
        return ops.full((*leading, *shape), 0, type.dtype)

    def results(own: _Side | Error) -> list[Tensor]:
        if isinstance(own, Error):
            ops.apply_all(CHECK, (), {"margin": -1, "zero": False, "complaint": Failure(str(own), _public(own))})
            return [stand_in(x) for x in flattened(built[0].types)[0]]
        values = unflattened(replay(*own.closure), own.types)
        for i in (i for i, is_either in enumerate(differ) if is_either):
            taken = with_leaves(lambda x: x[None], values[i])
            values[i] = tuple(taken if x is own else with_leaves(lambda t: stand_in(t, 0), x.types[i]) for x in built)
        tensors: list[Tensor] = flattened(values)[0]
        return tensors

    forms = [tuple(x.types[i] for x in built) if is_either else built[0].types[i] for i, is_either in enumerate(differ)]
    joined = unflattened(ops.cond(condition, *(partial(results, side) for side in sides)), forms)
    return [Either(condition, x) if is_either else x for x, is_either in zip(joined, differ, strict=True)]


def _public(error: Error) -> type[Error]:
    """The nearest class of plait.errors, which a message alone makes."""
    return next(kind for kind in type(error).__mro__ if kind.__module__ == Error.__module__)


def _traced(function: Branch) -> _Side | Error:
    forms: list[Form] = []

    def flat() -> list[Tensor]:
        tensors, forms[:] = flattened(function())
        return tensors

    try:
        closure = close_over(flat, ())
    except (NotYetKnownError, TracingError):
        raise
    except Error as error:
        return error
    return _Side(closure, unflattened(closure.graph.output_types, forms))


def on_each_side(function: Callable[..., Sequence[Value]], values: Sequence[Any]) -> list[Value]:
    """`function(*values)`, for a function that takes no `Either`."""
    first = next((x for x in values if isinstance(x, Either)), None)
    if first is None:
        return list(function(*values))

    def side(which: int) -> list[Value]:
        def opened(x: Any) -> Any:
            is_decided = isinstance(x, Either) and identity(x.condition) == identity(first.condition)
            return with_leaves(partial(ops.squeeze, axis=0), x.options[which]) if is_decided else x

        return on_each_side(function, list(map(opened, values)))

    results = branch(first.condition, partial(side, 0), partial(side, 1))
    results = [replace(x, duplicated=first.duplicated + 1) if isinstance(x, Either) else x for x in results]
    if first.duplicated >= _MOST_DUPLICATED:
        prefer_separate_graphs(results)
    return results


def prefer_separate_graphs(values: Sequence[Value]) -> None:
    """Asks for a graph for each rank of a tensor among the values, if only sizes and flags decide between them."""
    for x in values:
        is_tensor = isinstance(x, Either) and any(isinstance(option, AnyTensor) for option in x.options)
        if isinstance(x, Either) and is_tensor and all(map(_is_flag, _inputs_behind(x.condition))):
            raise NotYetKnownError(x.condition, "a condition between results of different ranks")


def _is_flag(type: TensorType) -> bool:
    return type.dtype == dtypes.bool_ and type.size == 1


def _inputs_behind(condition: Tensor) -> list[TensorType]:
    return [value.type for value in ancestors(condition) if value.node.op is INPUT]
