"""The shapes of inputs that declare none, where their uses leave no choice.

A converter needs its inputs' ranks, so each rank is simply tried. The importer then finds the sizes.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from plait.errors import ArgumentError, Error, OutOfRangeError, ShapeError
from plait.formats.source.cutting import computable
from plait.formats.source.element_types import carrier
from plait.formats.source.graph import Declaration, SourceGraph
from plait.formats.source.importer import import_graph
from plait.formats.source.values import flattened, typed
from plait.ir.graph import TensorType, quoted
from plait.ir.sizes import Shape, Size, Symbol

# If the last one suits an input, higher ones may too.
_RANKS = range(9)


def with_implied_shapes(source: SourceGraph, declared: Mapping[str, Shape]) -> dict[str, Shape]:
    """The `declared` shapes of inputs, and those of any others that follow. One may follow from another."""
    shapes = dict(declared)
    while True:
        before = len(shapes)
        for item in source.inputs:
            if item.name not in shapes and item.dtype is not None and not item.containers:
                shapes |= _implied(computable(source, {*shapes, item.name}), item.name, shapes)
        if len(shapes) == before:
            return shapes


def _implied(part: SourceGraph, name: str, known: Mapping[str, Shape]) -> dict[str, Shape]:
    """The shape of the one input of `part` that is not `known`, if only one rank suits it."""
    inputs: list[Any] = list(part.inputs)
    forms = [typed(item.name, item.dtype) for item in inputs]
    position = [item.name for item in inputs].index(name)
    # What a file says of its outputs is often stale, so it only chooses among the ranks that the nodes allow.
    stated = [item.shape is not None and not item.containers for item in part.outputs]
    allowed: list[Shape] = []
    preferred: list[Shape] = []
    refusals: dict[int, Error] = {}
    for rank in _RANKS:
        shape: Shape = tuple(Symbol(Declaration(name, None, (None,) * rank).label(axis)) for axis in range(rank))
        types = [TensorType(carrier(item.dtype), known.get(item.name, shape)) for item in inputs]
        try:
            imported = import_graph(part, forms, types, {})
        except (ShapeError, ArgumentError, OutOfRangeError) as error:
            refusals[rank] = error
            continue
        except Error:
            return {}  # Only particular inputs can tell.
        allowed.append(shape := imported.graph.input_types[position].shape)
        outputs = zip(part.outputs, imported.decoding.forms, stated, strict=True)
        pairs = [(item, flattened([form])[0][0].shape) for item, form, is_stated in outputs if is_stated]
        if all(len(item.shape or ()) == len(found) for item, found in pairs):
            preferred.append(_as_stated(shape, pairs))
        if len(preferred) > 1:
            return {}
    if not allowed:
        raise _conflict(name, refusals)
    choices = preferred or allowed
    return {name: choices[0]} if len(choices) == 1 and len(choices[0]) < _RANKS[-1] else {}


def _as_stated(shape: Shape, outputs: Sequence[tuple[Declaration, Shape]]) -> Shape:
    """`shape`, with the numbers that the file gives to those of its sizes that reach the outputs."""
    numbers: dict[Size, Size] = {
        found: given
        for item, sizes in outputs
        for given, found in zip(item.shape or (), sizes, strict=True)
        if isinstance(given, int) and isinstance(found, Symbol)
    }
    return tuple(numbers.get(size, size) for size in shape)


def _conflict(name: str, refusals: Mapping[int, Error]) -> Error:
    """Each node that objects, with the least rank that gets that far. A single node has all its objections told."""
    by_node: dict[str, int] = {}
    by_need: dict[str, int] = {}
    for rank, error in refusals.items():
        by_node.setdefault(str(error).partition(" needs ")[0], rank)
        by_need.setdefault(str(error).partition("\n")[0], rank)
    lines = (f"With rank {rank}, {refusals[rank]}" for rank in (by_node if len(by_node) > 1 else by_need).values())
    return ShapeError("\n".join([f"input {quoted(name)} declares no shape, and none suits all its uses.", *lines]))
