"""Changes to a parsed model before it is read, which is when onnxruntime's session options make them."""

from collections.abc import Iterator, Mapping
from typing import Any

import onnx

from plait.errors import ArgumentError, FormatError
from plait.formats.source.element_types import element_type
from plait.formats.source.values import tensor_type
from plait.ir.dtypes import Array
from plait.ir.graph import quoted


def replace_initializers(model: onnx.ModelProto, arrays: Mapping[str, Array], *, must_exist: bool) -> None:
    """Each keeps its type and shape."""
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    for name, array in arrays.items():
        if (tensor := stored.get(name)) is None:
            if must_exist:
                raise ArgumentError(f"the model has no initializer {quoted(name)}.")
            continue
        owner = f"the initializer {quoted(name)}"
        declared = tensor_type(element_type(tensor.data_type, owner), tuple(tensor.dims))
        if (given := tensor_type(array.dtype, array.shape)) != declared:
            raise ArgumentError(f"{owner} is {declared}, but got {given} in its place.")
        tensor.CopyFrom(onnx.numpy_helper.from_array(array, name))


def embed_files(model: onnx.ModelProto, files: Mapping[str, memoryview]) -> None:
    """Takes external data from `files`, by location. Any in other files stays where it is."""
    for tensor in _tensors(model):
        entries = {entry.key: entry.value for entry in tensor.external_data}
        if (file := files.get(entries.get("location", "").removeprefix("./"))) is None:
            continue
        offset, length = entries.get("offset") or "0", entries.get("length") or "0"
        if not (offset.isdecimal() and length.isdecimal()):
            raise FormatError(f"the tensor {quoted(tensor.name)} has an offset or a length that is not a number.")
        # The reader objects if these are too few bytes.
        tensor.raw_data = bytes(file[int(offset) :][: int(length) or None])
        tensor.data_location = onnx.TensorProto.DEFAULT


def pin_denoted_sizes(model: onnx.ModelProto, sizes: Mapping[str, int]) -> None:
    """Fixes the inputs' sizes that have a denotation such as "DATA_BATCH", in whichever case."""
    wanted = {denotation.lower(): size for denotation, size in sizes.items()}
    for info in model.graph.input:
        for dim in info.type.tensor_type.shape.dim:
            if (size := wanted.get(dim.denotation.lower())) is None:
                continue
            if dim.dim_value > 0 and dim.dim_value != size:
                where = f"{quoted(dim.denotation)} of input {quoted(info.name)}"
                raise ArgumentError(f"the size {where} is fixed at {dim.dim_value}, so it cannot be {size}.")
            dim.dim_value = size


def _tensors(message: Any) -> Iterator[onnx.TensorProto]:
    for field, value in message.ListFields():
        for item in () if field.message_type is None else [value] if hasattr(value, "ListFields") else value:
            yield from [item] if isinstance(item, onnx.TensorProto) else _tensors(item)
