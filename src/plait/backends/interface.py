"""What the runtime asks of a back end: code for a graph, and a way for tensors to reach that code and come back."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np

from plait.ir import dtypes
from plait.ir.dtypes import Array
from plait.ir.graph import Graph, TensorType, Updates
from plait.ops import Tensor
from plait.ops.residence import on_host
from plait.options import CompileOptions

#: What a back end's code reads and writes: an ndarray, or an array on a device.
Buffer: TypeAlias = Any
#: `Executable.run` for inputs of certain shapes. It takes `inputs`, and optionally `into` or `offered`.
Entry: TypeAlias = Callable[..., list[Buffer]]


class Executable(Protocol):
    """Native code for one graph. It may be run from several threads at once."""

    def prepare(self, shapes: Sequence[Sequence[int]]) -> Any:
        """All that a run needs to know about inputs of these shapes, which must fit the graph's types."""

    def run(
        self,
        prepared: Any,
        inputs: Sequence[Buffer],
        into: Mapping[int, Buffer] | None = None,
        offered: Mapping[int, Array] | None = None,
    ) -> list[Buffer]:
        """`into` gives the memory for some outputs. It may be an input's only as the `Updates` allow.

        What is `offered` is used only where it turns out to suit.
        """


class Backend(Protocol):
    def compile(
        self, graph: Graph, weights: Mapping[int, Array], updates: Updates, options: CompileOptions
    ) -> Executable:
        """Code in which the inputs at the positions in `weights` are frozen."""

    def ready(self, value: Any) -> Buffer:
        """An argument as something that code can read: `value` itself, if it is one."""

    def kept(self, tensor: Tensor) -> Buffer:
        """Like `ready`, for a tensor that many calls will read."""

    def copy(self, tensor: Tensor) -> Buffer:
        """A buffer that nothing else holds."""

    def holds(self, buffer: object) -> bool:
        """Whether it is one of this back end's."""

    def tensor(self, type: TensorType, buffer: Buffer) -> Tensor:
        """A Tensor whose elements stay where they are."""

    def to_host(self, entry: Entry) -> Entry:
        """The same entry, but it returns ndarrays."""


def host_array(value: Any, reader: str) -> Array:
    """An argument as a dense, aligned ndarray. `reader` names what needs it, if it lies on a device."""
    array = value.compute() if isinstance(value, Tensor) else on_host(value, reader)
    if array.dtype not in dtypes.NATIVE or not (flags := array.flags).c_contiguous or not flags.aligned:
        return np.require(array, dtypes.as_dtype(array.dtype), ["C_CONTIGUOUS", "ALIGNED"])
    return array
