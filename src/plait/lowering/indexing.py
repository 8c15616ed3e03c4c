"""Index maps in the size algebra: where an operator that only moves elements finds each one."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from plait.ir import sizes
from plait.ir.dtypes import Array
from plait.ir.graph import Node, Operator
from plait.ir.sizes import Shape, Size, Symbol
from plait.lowering.col2im import COL2IM, span
from plait.ops.axes import replaced, touched
from plait.ops.calls import BARRIER
from plait.ops.checks import RETYPE
from plait.ops.shapes import BROADCAST, RESHAPE, TRANSPOSE, inverse, reshape_groups
from plait.ops.slicing import PAD, SLICE
from plait.ops.windows import UNFOLD

Index: TypeAlias = tuple[Size, ...]
#: An element exists only where all of these are at least zero.
Guards: TypeAlias = tuple[Size, ...]


@dataclass(frozen=True)
class Source:
    index: Index
    guards: Guards = ()


def any_index(shape: Shape) -> Index:
    """A new loop variable for each axis that is longer than one. Its limit is the length."""
    return tuple(0 if size == 1 else Symbol(f"i{axis}", size) for axis, size in enumerate(shape))


def loops_of(index: Iterable[Size]) -> list[Symbol]:
    return [position for position in index if isinstance(position, Symbol)]


def extent(loop: Symbol) -> Size:
    assert loop.limit is not None
    return loop.limit


def flatten(index: Sequence[Size], shape: Sequence[Size]) -> Size:
    """The row-major position of `index`."""
    flat: Size = 0
    for position, size in zip(index, shape, strict=True):
        flat = flat * size + position
    return flat


def unflatten(flat: Size, shape: Sequence[Size]) -> Index:
    index: list[Size] = []
    for size in reversed(shape[1:]):
        index.append(flat % size)
        flat //= size
    return (flat, *reversed(index)) if shape else ()


def regrouped(index: Index, old: Shape, new: Shape) -> Index:
    """The same element's index after a reshape."""
    result: list[Size] = [0] * len(new)
    for before, after in reshape_groups(old, new):
        flat = flatten([index[axis] for axis in before], [old[axis] for axis in before])
        for axis, position in zip(after, unflatten(flat, [new[axis] for axis in after]), strict=True):
            result[axis] = position
    return tuple(result)


def _along_axes(node: Node, index: Index, move: Callable[..., Size]) -> Source:
    pairs = zip(index, node.attrs["axes"], strict=True)
    return Source(tuple(position if entry is None else move(position, entry) for position, entry in pairs))


def _unfold(node: Node, index: Index) -> Source:
    (axis,) = touched(node.attrs["axes"])
    window = node.attrs["axes"][axis]
    return Source((*index[:axis], index[axis] * window.stride + index[axis + 1] * window.dilation, *index[axis + 2 :]))


def _spread(node: Node, index: Index) -> Source:
    axis, window = node.attrs["axis"], node.attrs["window"]
    (count, taps), each = node.operands[0].type.shape[axis : axis + 2], span(window)
    start = index[axis] - index[axis + 1] * each * window.dilation
    number, beyond = start // window.stride, start % window.stride
    tap = index[axis + 1] * each + (beyond if each > 1 else 0)
    guards = (start, count - 1 - number, taps - 1 - tap if each > 1 else -beyond)
    source = (*index[:axis], number, tap, *index[axis + 2 :])
    return Source(source, tuple(guard for guard in guards if not sizes.never_negative(guard)))


def _pad(node: Node, index: Index) -> Source:
    guards: list[Size] = []
    for axis in touched(node.attrs["axes"]):
        low, _, gap = node.attrs["axes"][axis]
        length, shifted = node.operands[0].type.shape[axis], index[axis] - low
        position = shifted // (gap + 1)
        guards += [shifted, length - 1 - position, -(shifted % (gap + 1))]
        index = replaced(index, axis, 0 if length == 1 else position)
    return Source(index, tuple(guard for guard in guards if not sizes.never_negative(guard)))


#: For each operator that is only a view of its operand: from a node and an index of its result to the source.
VIEWS: dict[Operator, Callable[[Node, Index], Source]] = {
    BARRIER: lambda node, index: Source(index),
    RETYPE: lambda node, index: Source(index),
    RESHAPE: lambda node, index: Source(regrouped(index, node.result.type.shape, node.operands[0].type.shape)),
    TRANSPOSE: lambda node, index: Source(tuple(index[axis] for axis in inverse(node.attrs["order"]))),
    BROADCAST: lambda node, index: _along_axes(node, index, lambda position, repeated: 0),
    SLICE: lambda node, index: _along_axes(node, index, lambda position, span: span.start + position * span.step),
    UNFOLD: _unfold,
    PAD: _pad,
    COL2IM: _spread,
}

#: For each view that keeps every element exactly once: from an index of its operand to that of its result.
ONE_TO_ONE: dict[Operator, Callable[[Node, Index], Index]] = {
    BARRIER: lambda node, index: index,
    RETYPE: lambda node, index: index,
    RESHAPE: lambda node, index: regrouped(index, node.operands[0].type.shape, node.result.type.shape),
    TRANSPOSE: lambda node, index: tuple(index[axis] for axis in node.attrs["order"]),
}


def place_in(concat: Node, piece: int, index: Index) -> Size:
    """The offset in a concatenation of an element of one of its operands."""
    (axis,) = touched(concat.attrs["axes"])
    start = sizes.total(earlier.type.shape[axis] for earlier in concat.operands[:piece])
    return flatten(replaced(index, axis, start + index[axis]), concat.result.type.shape)


def keeps_order(node: Node) -> bool:
    """Whether a node's result is its operand's bytes as they lie."""
    if node.op is TRANSPOSE:
        moved = [axis for axis in node.attrs["order"] if node.operands[0].type.shape[axis] != 1]
        return moved == sorted(moved)
    return node.op in ONE_TO_ONE


def stride(offset: Size, loop: Symbol) -> Size | None:
    """How far `offset` moves with each step of `loop`, or None if that varies along it."""
    parts = sizes.linear_in(offset, loop)
    return None if parts is None else parts[0]


def fills_with_zeros(node: Node) -> bool:
    return not any(fill_of(node).tobytes())


def fill_of(node: Node) -> Array:
    """What a view holds where it has no source."""
    return np.asarray(node.attrs["fill"].array if node.op is PAD else 0)
