"""Inputs and outputs that are not plain tensors, between Python's objects and the arrays that a graph takes."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from plait.errors import DTypeError
from plait.formats.source.element_types import STRING, is_coded, is_narrow
from plait.formats.source.values import (
    Coded,
    Either,
    Form,
    Listed,
    Map,
    Nothing,
    Ragged,
    Sliced,
    chosen,
    decoded,
    encoded,
    tensor_type,
    typed,
    with_leaves,
)
from plait.ir.dtypes import Array, DType
from plait.ir.graph import TensorType, quoted
from plait.model.inputs import AnyRank, Container, Port, Unranked, as_input, no_array, require_declared_shapes


def from_python(name: str, port: Port, value: Any) -> Form:
    """An input as a structure of arrays."""
    if not isinstance(port, Container):
        return _tensor(name, port, value)
    if port.kind == "optional":
        return Nothing() if value is None else from_python(name, port.element, value)
    if not isinstance(value, Mapping if port.kind == "map" else list | tuple):
        wanted = "a dict" if port.kind == "map" else "a list"
        raise DTypeError(f"input {quoted(name)} needs {wanted}, for {port}, but got a {type(value).__name__}.")
    if isinstance(port.element, Container) or port.dtype is None:
        raise DTypeError(f"input {quoted(name)} is {port}, but plait takes only sequences and maps of known tensors.")
    if isinstance(value, Mapping):
        keys, values = Unranked(port.key), Unranked(port.dtype)
        return Map(_tensor(name, keys, list(value)), _tensor(name, values, list(value.values())))
    # The declared shape of an item is often false, and onnxruntime does not hold anyone to it.
    return Listed(tuple(_tensor(f"{name}[{i}]", Unranked(port.dtype), x) for i, x in enumerate(value)), port.dtype)


def _tensor(name: str, port: Port, value: Any) -> Form:
    dtype = port.dtype or _coded_type_of(value)
    if dtype is None or not is_coded(dtype):
        return as_input(name, port, value)
    array = _as_strings(name, port, value) if dtype == STRING else _as_numbers(name, port, value)
    if array.dtype != dtype:
        raise DTypeError(
            f"input {quoted(name)} needs {port}, but got {tensor_type(array.dtype, array.shape)}.\n"
            f"  If that is meant, convert it with .astype(ml_dtypes.{dtype})."
        )
    require_declared_shapes({name: port}, [tensor_type(dtype, array.shape)])
    codes: Any = encoded(array)
    return typed(codes, dtype)


def _coded_type_of(value: Any) -> DType | None:
    if not isinstance(value, np.ndarray | np.generic):
        return None
    return STRING if value.dtype.kind in "OSTU" else value.dtype if is_narrow(value.dtype) else None


def _as_numbers(name: str, port: Port, value: Any) -> Array:
    try:
        return np.asarray(value, order="C")
    except ValueError as error:
        raise no_array(name, port, error) from None


def _as_strings(name: str, port: Port, value: Any) -> Array:
    array = np.array(value, STRING, order="C")
    elements = array.reshape(-1)
    for i, element in enumerate(elements):
        if type(element) is not str:
            try:
                elements[i] = str(element) if isinstance(element, str) else bytes.decode(element)
            except (TypeError, UnicodeDecodeError):
                got = (
                    "bytes that are not UTF-8"
                    if isinstance(element, bytes)
                    else f"an element of type {type(element).__name__}"
                )
                raise DTypeError(f"input {quoted(name)} needs {port}, but holds {got}.") from None
    return array


def to_python(value: Form) -> Any:
    """An output, from its structure of arrays."""
    match value := chosen(value):
        case Coded():
            codes: Any = value.codes
            return decoded(codes, value.dtype)
        case Listed():
            return list(map(to_python, value.items))
        case Sliced():
            whole, step = to_python(value.whole), 1 if value.step is None else int(value.step)
            starts = range(0, whole.shape[value.axis], step)
            places = starts if value.step is None else (slice(start, start + step) for start in starts)
            return [whole[(*(slice(None),) * value.axis, place, ...)].copy() for place in places]
        case Ragged():
            elements = to_python(value.elements)
            rows: Any = value.table
            return [elements[start : start + math.prod(shape)].reshape(shape) for start, *shape in rows.tolist()]
        case Map():
            keys, values = to_python(value.keys).tolist(), to_python(value.values)
            maps = [dict(zip(keys, row, strict=True)) for row in np.atleast_2d(values).tolist()]
            return maps if values.ndim == 2 else maps[0]
    return None if isinstance(value, Nothing) else value


def port_of(value: Form) -> Port:
    """The type of an output, from its structure of types."""
    match value:
        case Coded():
            return tensor_type(value.dtype, value.codes.shape)
        case Sliced() if value.item_shape is not None:
            return Container("sequence", tensor_type(value.dtype, value.item_shape))
        case Either():
            ports = [port_of(with_leaves(lambda x: TensorType(x.dtype, x.shape[1:]), x)) for x in value.options]
            return next((port for port in ports if isinstance(port, Container)), AnyRank(ports[0].dtype))
        case Listed() | Sliced() | Ragged():
            return Container("sequence", Unranked(value.dtype))
        case Map():
            one = Container("map", tensor_type(value.values.dtype, ()), value.keys.dtype)
            return Container("sequence", one) if value.values.ndim == 2 else one
    return value if isinstance(value, TensorType) else Container("optional", Unranked(None))
