"""What ONNX has beyond the graph's tensors: strings, narrow types, sequences, maps and optionals.

Each is a small structure of Tensors that exists only while a model is imported, so the graph knows none of them.
An optional is its element, or `Nothing`.

A converter gets such a value only through a parameter whose annotation admits it, and may return any. For strings:

    @converts("Shout")
    def shout(x: Coded) -> Coded:
        louder, = in_python(lambda texts: [texts + "!"], [TensorType(STRING, x.shape)], [x])

- `x.codes` are int64 handles, equal only where the strings are. Comparing and sorting them is native, though their
  order is not the alphabet's.
- `stored(array)` makes a constant of any element type, and `strings(["a", "b"])` one of strings.
- `moved(f, x)` applies to a Tensor or a Coded a function that only moves elements, as in
  `moved(lambda labels: ops.take(labels, best), strings(names))`.
- `in_python` calls Python in each run, with arrays of `str`. For the model to pickle, the function must.
- `Map(keys, values)` leaves the model as a dict, or as a list of them if `values` is a matrix.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields
from functools import cache, partial
from typing import Any, TypeAlias, TypeVar

import numpy as np

from plait import ops
from plait.formats.source.element_types import STRING, Packed, bit_width, carrier, is_coded, spelt
from plait.formats.source.handles import current_table
from plait.ir import dtypes
from plait.ir.dtypes import Array, DType
from plait.ir.graph import TensorType
from plait.ir.sizes import Shape, Size
from plait.ops import Tensor

_TREES = "plait.values"


class _CodedType(TensorType):
    """The type of a tensor of strings or of a narrow type."""

    def __repr__(self) -> str:
        return f"{spelt(self.dtype)}[{', '.join(map(str, self.shape))}]"


def tensor_type(dtype: DType, shape: Shape) -> TensorType:
    return (_CodedType if is_coded(dtype) else TensorType)(dtype, shape)


@dataclass(frozen=True)
class Coded:
    """A tensor of strings, as their handles, or of a narrow type, as its bits in the low end of a byte."""

    codes: Tensor
    dtype: DType

    @property
    def shape(self) -> Shape:
        return self.codes.shape

    @property
    def ndim(self) -> int:
        return self.codes.ndim

    @property
    def type(self) -> TensorType:
        return _CodedType(self.dtype, self.shape)


AnyTensor: TypeAlias = Tensor | Coded
_A = TypeVar("_A", bound=AnyTensor)


@dataclass(frozen=True)
class Listed:
    """A sequence whose length is known."""

    items: tuple[AnyTensor, ...]
    dtype: DType


@dataclass(frozen=True)
class Sliced:
    """A sequence of any length: the slices of a tensor along an axis."""

    whole: AnyTensor
    axis: int = 0
    #: A scalar: how thick each slice is, though the last may be thinner. Without it, they lack the axis.
    step: Tensor | None = None

    @property
    def dtype(self) -> DType:
        return self.whole.dtype

    @property
    def common(self) -> tuple[Size | None, ...]:
        """As that of a `Ragged`."""
        shape = self.whole.shape
        return (*shape[: self.axis], *(() if self.step is None else (None,)), *shape[self.axis + 1 :])

    @property
    def item_shape(self) -> Shape | None:
        """The shape of every item, if they are sure to have one."""
        return None if self.step is not None else self.whole.shape[: self.axis] + self.whole.shape[self.axis + 1 :]


@dataclass(frozen=True)
class Growing:
    """A sequence inside a loop that may only append to it."""

    added: tuple[AnyTensor, ...]
    dtype: DType


@dataclass(frozen=True)
class Ragged:
    """A sequence of any length, whose items have one rank and any shapes. See `ragged`."""

    elements: AnyTensor
    table: Tensor
    #: For each axis, the size that all items have, if that is known.
    common: tuple[Size | None, ...]

    @property
    def dtype(self) -> DType:
        return self.elements.dtype


@dataclass(frozen=True)
class Map:
    """A map from a vector of keys to a vector of values. With a matrix of values, a sequence of maps."""

    keys: AnyTensor
    values: AnyTensor


@dataclass(frozen=True)
class Nothing:
    """An optional without an element."""


@dataclass(frozen=True)
class Either:
    """One of two values that differ in rank or structure. See `branching`."""

    condition: Tensor
    #: Each of their Tensors has one more leading axis, of length 1 in the option that holds, and else of length 0.
    options: tuple[Value, Value]
    #: How many nodes in a row have been built for both.
    duplicated: int = field(default=0, compare=False)


Value: TypeAlias = Tensor | Coded | Listed | Sliced | Ragged | Growing | Map | Nothing | Either
#: A Value with something else, such as a name, a type or an array, in the place of each Tensor.
Form: TypeAlias = Any


# The fields of each that hold Tensors. The others are part of its structure.
_CHILDREN: dict[type[Any], tuple[str, ...]] = {
    Coded: ("codes",),
    Listed: ("items",),
    Sliced: ("whole", "step"),
    Ragged: ("elements", "table"),
    Growing: ("added",),
    Map: ("keys", "values"),
    Nothing: (),
    Either: ("condition", "options"),
}


@cache
def _trees() -> Any:
    """optree, to which these are trees as the arguments of a transform are. It is slow to import."""
    import optree

    for kind, children in _CHILDREN.items():
        static = tuple(each.name for each in fields(kind) if each.name not in children)
        taken_apart, put_together = partial(_parts, children, static), partial(_whole, kind, static + children)
        with suppress(ValueError):  # Another thread has just registered it.
            optree.register_pytree_node(kind, taken_apart, put_together, namespace=_TREES)
    return optree


def _parts(children: Sequence[str], static: Sequence[str], value: Form) -> tuple[list[Form], list[Any]]:
    return [getattr(value, name) for name in children], [getattr(value, name) for name in static]


def _whole(kind: type[Any], names: Sequence[str], static: Any, children: Iterable[Form]) -> Form:
    return kind(**dict(zip(names, [*static, *children], strict=True)))


def with_leaves(function: Callable[[Any], Any], value: Form) -> Form:
    """The same structure, with `function` applied to whatever stands in the place of each Tensor."""
    return _trees().tree_map(function, value, namespace=_TREES)


def flattened(values: Iterable[Form]) -> tuple[list[Any], tuple[Form, ...]]:
    """The leaves of the values, and their structures with `...` for each leaf."""
    leaves, structure = _trees().tree_flatten(tuple(values), namespace=_TREES)
    return leaves, structure.unflatten([...] * len(leaves))


def unflattened(leaves: Iterable[Any], forms: Iterable[Form]) -> list[Form]:
    each = iter(leaves)
    return list(with_leaves(lambda _: next(each), tuple(forms)))


def structure_of(value: Form) -> Hashable:
    """All that a value of Tensors or of types must keep for one graph to serve: everything but its sizes."""
    leaves, forms = flattened([value])
    return forms, *((leaf.dtype, leaf.ndim) for leaf in leaves)


def chosen(value: Form) -> Form:
    """What an `Either` of arrays has turned out to be. Anything else stays as it is."""
    while isinstance(value, Either):
        value = with_leaves(lambda x: x[0, ...], value.options[0 if value.condition else 1])
    return value


def described(value: Value) -> str:
    match value:
        case Tensor() | Coded():
            return str(value.type)
        case Either():
            return "a value whose rank depends on a condition"
        case Map() if value.values.ndim == 1:
            return "a map"
    return "an empty optional" if isinstance(value, Nothing) else "a sequence"


def codes_of(x: AnyTensor) -> Tensor:
    return x.codes if isinstance(x, Coded) else x


def typed(codes: Tensor, dtype: DType) -> AnyTensor:
    """The inverse of `codes_of`."""
    return Coded(codes, dtype) if is_coded(dtype) else codes


def moved(function: Callable[[Tensor], Tensor], x: _A) -> _A:
    result: _A = with_leaves(function, x)
    return result


def encoded(array: Array) -> Array:
    """An array of any of ONNX's element types as the graph holds it."""
    if array.dtype == STRING:
        return current_table().handles(array)
    return array.view(dtypes.uint8) if is_coded(array.dtype) else array


def decoded(codes: Array, dtype: DType) -> Array:
    return current_table().texts(codes) if dtype == STRING else codes.view(dtype)


def stored(array: Array | Packed) -> AnyTensor:
    """A constant. The array must never change."""
    if isinstance(array, Packed):
        width = bit_width(array.dtype)
        codes = ops.constant(array.payload)[:, None] >> ops.asarray(list(range(0, 8, width)), dtypes.uint8)
        codes = ops.reshape(codes & ((1 << width) - 1), (codes.size,))
        return Coded(ops.reshape(codes[: array.size], array.shape), array.dtype)
    return typed(ops.constant(encoded(array)), array.dtype)


def strings(texts: Any) -> Coded:
    return Coded(ops.constant(encoded(np.array(texts, STRING))), STRING)


def in_python(
    function: Callable[..., Sequence[Any]], types: Sequence[TensorType], operands: Sequence[AnyTensor]
) -> list[Any]:
    """`ops.callback`, for a function that takes and returns arrays of any of ONNX's element types."""
    given, wanted = [x.dtype for x in operands], [type.dtype for type in types]
    on_codes = partial(_on_codes, function, given, wanted)
    carriers = [TensorType(carrier(type.dtype), type.shape) for type in types]
    return list(map(typed, ops.callback(on_codes, carriers, [codes_of(x) for x in operands]), wanted))


def _on_codes(
    function: Callable[..., Sequence[Any]], given: Sequence[DType], wanted: Sequence[DType], *arrays: Array
) -> list[Array]:
    results = function(*map(decoded, arrays, given))
    return [encoded(np.asarray(result, dtype)) for result, dtype in zip(results, wanted, strict=True)]
