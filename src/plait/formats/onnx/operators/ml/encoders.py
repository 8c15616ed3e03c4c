"""Operators that look categories up."""

import numpy as np

from plait import ops
from plait.errors import DTypeError
from plait.formats.onnx.operators.ml.domain import (
    Floats,
    Ints,
    Strings,
    as_array,
    converts,
    looked_up,
    malformed,
    one_of,
    require_equal_lengths,
)
from plait.formats.source.element_types import STRING, spelt
from plait.formats.source.values import AnyTensor, codes_of, encoded
from plait.ir import dtypes
from plait.ir.dtypes import Array
from plait.ops import Tensor


def places_in(operation: str, keys: Array, sought: AnyTensor) -> Tensor:
    """Where each element stands in `keys`, or their number if nowhere. Of equal keys, the last counts."""
    if len({dtype.kind.replace("u", "i") for dtype in (sought.dtype, keys.dtype)}) > 1:
        raise ops.complain(operation, f"an input like its keys, {spelt(keys.dtype)}", sought.type, kind=DTypeError)
    x, keys = codes_of(sought), encoded(keys)
    # NaN sorts last, and never compares as at most `x`.
    order = np.argsort(keys, kind="stable")
    ordered, last = ops.constant(keys[order]), len(keys) - 1
    found = ops.full(x.shape, 0, dtypes.int64)
    for bit in reversed(range(last.bit_length())):
        further = ops.minimum(found + (1 << bit), last)
        found = ops.where(ops.lookup(ordered, further, 0) <= x, further, found)
    places = ops.where(ops.lookup(ordered, found, 0) == x, ops.lookup(ops.constant(order), found, 0), len(keys))
    return ops.where(ops.isnan(x), int(order[-1]), places) if np.isnan(keys[order[-1]]) else places


def _translated(operation: str, x: AnyTensor, keys: Array, values: Array, default: Array) -> AnyTensor:
    require_equal_lengths(operation, keys=keys, values=values)
    if default.shape != (1,) or default.dtype != values.dtype:
        need = f"one default of its values' type, {spelt(values.dtype)}"
        raise malformed(operation, need, f"{default.size} of {spelt(default.dtype)}")
    return looked_up(np.concatenate([values, default]), places_in(operation, keys, x))


@converts("CategoryMapper")
def category_mapper(
    x: AnyTensor,
    *,
    cats_int64s: Ints = (),
    cats_strings: Strings = (),
    default_int64: int = -1,
    default_string: str = "_Unused",
) -> AnyTensor:
    """From strings to numbers or back, by the type of `x`."""
    name = "CategoryMapper"
    numbers, names = one_of(name, cats_int64s=cats_int64s), one_of(name, cats_strings=cats_strings)
    if x.dtype == STRING:
        return _translated(name, x, names, numbers, as_array([default_int64]))
    return _translated(name, x, numbers, names, as_array([default_string]))


@converts("LabelEncoder")
def label_encoder_by_position(
    x: AnyTensor, *, classes_strings: Strings = (), default_int64: int = -1, default_string: str = "_Unused"
) -> AnyTensor:
    return category_mapper(
        x,
        cats_int64s=range(len(classes_strings)),
        cats_strings=classes_strings,
        default_int64=default_int64,
        default_string=default_string,
    )


@converts("LabelEncoder", since=2)
def label_encoder(
    x: AnyTensor,
    *,
    default_float: float = -0.0,
    default_int64: int = -1,
    default_string: str = "_Unused",
    default_tensor: Array | None = None,
    keys_floats: Floats = (),
    keys_int64s: Ints = (),
    keys_strings: Strings = (),
    keys_tensor: Array | None = None,
    values_floats: Floats = (),
    values_int64s: Ints = (),
    values_strings: Strings = (),
    values_tensor: Array | None = None,
) -> AnyTensor:
    name = "LabelEncoder"
    keys = one_of(
        name, keys_floats=keys_floats, keys_int64s=keys_int64s, keys_strings=keys_strings, keys_tensor=keys_tensor
    )
    values = one_of(
        name,
        values_floats=values_floats,
        values_int64s=values_int64s,
        values_strings=values_strings,
        values_tensor=values_tensor,
    )
    default = {"f": default_float, "i": default_int64, "u": default_int64}.get(values.dtype.kind, default_string)
    if default_tensor is None:
        default_tensor = as_array([default]).astype(values.dtype)
    return _translated(name, x, keys, values, default_tensor.reshape(-1))


@converts("OneHotEncoder")
def one_hot_encoder(x: AnyTensor, *, cats_int64s: Ints = (), cats_strings: Strings = (), zeros: int = 1) -> Tensor:
    categories = one_of("OneHotEncoder", cats_int64s=cats_int64s, cats_strings=cats_strings)
    places = places_in("OneHotEncoder", categories, x.astype(dtypes.int64) if isinstance(x, Tensor) else x)
    places = places if zeros else ops.checked(places, len(categories))
    return (places[..., None] == ops.iota(len(categories))).astype(dtypes.float32)
