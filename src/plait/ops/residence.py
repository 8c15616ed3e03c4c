"""Tensors whose elements lie on a device. They come to the host when something there first needs them."""

from collections.abc import Callable

from plait.ir.dtypes import Array
from plait.ir.graph import TensorType
from plait.ops.exchange import Resident
from plait.ops.primitive import Primitive
from plait.ops.tensor import Tensor, Thunk


class Fetch(Primitive):
    def reference(self, *, fetch: Callable[[], Array]) -> Array:
        return fetch()


FETCH = Fetch("fetch", registered=False)


def resident_tensor(type: TensorType, resident: Resident) -> Tensor:
    tensor = Tensor(type)
    tensor._resident, tensor._thunk = resident, (Thunk(FETCH, (), {"fetch": resident.fetch}, None), 0)
    return tensor
