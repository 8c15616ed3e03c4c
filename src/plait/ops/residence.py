"""Tensors whose elements lie on a device. They come to the host when something there first needs them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from plait.ir.dtypes import Array
from plait.ir.graph import TensorType
from plait.ops.exchange import ExchangeError, Resident, gpu_of, name_of
from plait.ops.operand import Operand
from plait.ops.primitive import Primitive
from plait.ops.tensor import Tensor, Thunk


class Fetch(Primitive):
    def reference(self, *, fetch: Callable[[], Array]) -> Array:
        return fetch()


FETCH = Fetch("fetch", registered=False)


def on_host(value: Any, reader: str) -> Array:
    """`value` as an ndarray. Only plait's own tensors leave a GPU unasked."""
    if not isinstance(value, Operand) and (gpu := gpu_of(value)):
        raise ExchangeError(
            f"{reader} cannot take another library's array on {name_of(gpu)}.\n"
            f'  Pass it to plait.jit(..., device="{name_of(gpu)}"), or through plait.from_dlpack.'
        )
    is_dlpack_only = hasattr(value, "__dlpack__") and not hasattr(value, "__array__")
    return np.from_dlpack(value) if is_dlpack_only else np.asarray(value)


def resident_tensor(type: TensorType, resident: Resident) -> Tensor:
    tensor = Tensor(type)
    tensor._resident, tensor._thunk = resident, (Thunk(FETCH, (), {"fetch": resident.fetch}, None), 0)
    return tensor
