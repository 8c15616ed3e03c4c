"""`OrtValue`: an input or an output, in memory that the caller may share."""

import ctypes
import math
from collections.abc import Iterable, Sequence
from numbers import Integral
from types import SimpleNamespace
from typing import Any, NoReturn, Self

import numpy as np

from plait.formats.source.element_types import STRING, bit_width, element_code, element_type
from plait.ir.dtypes import Array, DType
from plait.onnxruntime.descriptions import element_name
from plait.onnxruntime.errors import misuse
from plait.onnxruntime.providers import OrtDevice, OrtMemoryInfo, require_cpu
from plait.onnxruntime.refused import refused_attribute

_DLPACK_CPU = (1, 0)


class OrtValue:
    """A tensor, or a sequence or a map that a run gave. It shares the memory of a contiguous array."""

    def __init__(self, ortvalue: Any) -> None:
        #: As `run` takes and gives it.
        self._value: Any = plain(ortvalue)

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, /, device_type: str | OrtDevice = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> Self:
        require_cpu(device_type)
        if not isinstance(numpy_obj, np.ndarray) or numpy_obj.dtype.kind in "OSTU":
            raise misuse("an OrtValue is made from a NumPy array of numbers.")
        return cls(np.asarray(numpy_obj, order="C"))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, /, onnx_element_type: int) -> Self:
        """The same bytes as another type of that width, such as bfloat16."""
        array, dtype = cls.ortvalue_from_numpy(data).numpy(), _addressable(_dtype(onnx_element_type))
        if array.itemsize != dtype.itemsize:
            raise misuse(f"elements of {array.dtype} cannot be read as {dtype}, which has another width.")
        return cls(array.view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str | OrtDevice = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
        memory_info: OrtMemoryInfo | None = None,
    ) -> Self:
        """Zeros. The type is NumPy's, or ONNX's number."""
        require_cpu(device_type if memory_info is None else memory_info._device)
        return cls(np.zeros(_shape(shape), _dtype(element_type)))

    @classmethod
    def from_dlpack(cls, data: Any, /) -> Self:
        """From an array of another library, or from its capsule."""
        if not hasattr(data, "__dlpack__"):
            capsule = data
            data = SimpleNamespace(__dlpack__=lambda **_: capsule, __dlpack_device__=lambda: _DLPACK_CPU)
        array = np.from_dlpack(data)
        if not array.flags.c_contiguous:
            raise misuse("an OrtValue can share only a contiguous tensor.")
        return cls(array)

    @classmethod
    def ort_value_from_sparse_tensor(cls, sparse_tensor: Any) -> Any:
        """Refused."""
        return refused_attribute("SparseTensor")()

    def as_sparse_tensor(self) -> NoReturn:
        """Refused."""
        raise misuse("the OrtValue is not a sparse tensor.")

    def numpy(self) -> Array:
        """Not a copy."""
        if not isinstance(self._value, np.ndarray):
            raise misuse(f"the OrtValue holds {'no tensor' if self.has_value() else 'nothing'}.")
        return self._value

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CPU

    def to_dlpack(self) -> Any:
        return self.__dlpack__()

    def data_ptr(self) -> int:
        _addressable(self.numpy().dtype)
        return self.numpy().ctypes.data

    def device_name(self) -> str:
        return "cpu"

    def shape(self) -> list[int]:
        return list(self.numpy().shape)

    def data_type(self) -> str:
        """As in "tensor(float)"."""
        return _type_name(self._value)

    def element_type(self) -> int:
        """ONNX's number."""
        return element_code((self._value[0] if self.is_tensor_sequence() and self._value else self.numpy()).dtype)

    def tensor_size_in_bytes(self) -> int:
        return math.ceil(self.numpy().size * bit_width(self.numpy().dtype) / 8)

    def has_value(self) -> bool:
        return self._value is not None

    def is_tensor(self) -> bool:
        return isinstance(self._value, np.ndarray)

    def is_sparse_tensor(self) -> bool:
        return False

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._value, list) and all(isinstance(item, np.ndarray) for item in self._value)

    def update_inplace(self, data: "Array | OrtValue") -> None:
        """Overwrites the elements with as many others of their type."""
        own, new = self.numpy(), np.asarray(data)
        if (new.dtype, new.size) != (own.dtype, own.size):
            raise misuse(f"the OrtValue holds {own.size} of {own.dtype}, but got {new.size} of {new.dtype}.")
        self._write(new.reshape(own.shape))

    def _write(self, array: Array) -> None:
        if not (own := self.numpy()).flags.writeable:
            raise misuse("the OrtValue shares a read-only array, so it cannot be written.")
        own[...] = array


class OrtValueVector(list[OrtValue]):
    def push_back(self, value: Any, is_bool_tensor: bool = False) -> None:
        self.append(value if isinstance(value, OrtValue) else OrtValue.from_dlpack(value))

    def reserve(self, count: int) -> None:
        """A list grows by itself."""

    def shrink_to_fit(self) -> None:
        """And shrinks by itself."""

    def element_type_at(self, index: int) -> int:
        return self[index].element_type()

    def dlpack_at(self, index: int) -> Any:
        return self[index].to_dlpack()

    def to_dlpacks(self, to_tensor: Any = None) -> list[Any]:
        return [value.to_dlpack() if to_tensor is None else to_tensor(value.to_dlpack()) for value in self]


def copy_tensors(src: Sequence[OrtValue], dst: Sequence[OrtValue], stream: None = None) -> None:
    """Each of `src` into the one of `dst` at its place."""
    if len(src) != len(dst):
        raise misuse(f"copy_tensors got {len(src)} sources and {len(dst)} destinations.")
    for source, destination in zip(src, dst, strict=True):
        destination.update_inplace(source)


def plain(value: Any) -> Any:
    return value._value if isinstance(value, OrtValue) else value


def at_address(address: int, element_type: Any, shape: Iterable[int]) -> Array:
    """The caller's own memory, which the caller keeps alive."""
    dtype, shape = _addressable(_dtype(element_type)), _shape(shape)
    if not (nbytes := math.prod(shape) * dtype.itemsize):
        return np.empty(shape, dtype)
    if not isinstance(address, Integral) or address <= 0:
        raise misuse(f"buffer_ptr must be the address of {nbytes} bytes, but got {address!r}.")
    return np.frombuffer((ctypes.c_char * nbytes).from_address(int(address)), dtype).reshape(shape)


def _shape(given: Iterable[int]) -> tuple[int, ...]:
    shape = tuple(given)
    if not all(isinstance(size, Integral) and size >= 0 for size in shape):
        raise misuse(f"a shape is a list of sizes, but got {list(shape)}.")
    return shape


def _dtype(given: Any) -> DType:
    dtype: DType = element_type(given, "the value") if isinstance(given, int) else np.dtype(given)
    if dtype.kind in "OSTU":
        raise misuse("only tensors of numbers can be allocated or bound by address.")
    return dtype


def _addressable(dtype: DType) -> DType:
    if dtype == STRING or bit_width(dtype) < 8:
        raise misuse(f"plait does not lay out {element_name(dtype)} as onnxruntime does, so it shares no memory of it.")
    return dtype


def _type_name(value: Any) -> str:
    """That of an empty sequence or map is not known."""
    match value:
        case np.ndarray():
            return f"tensor({element_name(value.dtype)})"
        case list([first, *_]):
            return f"seq({_type_name(first)})"
        case dict() if value:
            names = {str: "string", int: "int64", float: "float"}
            key, item = next(iter(value.items()))
            return f"map({names[type(key)]},tensor({names[type(item)]}))"
    raise misuse("the OrtValue is empty, so it has no type.")
