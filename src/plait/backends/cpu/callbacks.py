"""The way back into Python from the middle of a run."""

import ctypes
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from plait.backends.cpu.image import PythonStep
from plait.ir import sizes
from plait.ir.dtypes import Array
from plait.ir.graph import TensorType
from plait.ir.sizes import Size, Symbol
from plait.ops.interpreter import evaluate, resolved
from plait.ops.origins import originating

_Entry = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_int64)


def shape_of(type: TensorType, values: Mapping[Symbol, Size]) -> tuple[int, ...]:
    """A negative size is left for the run's own checks to report."""
    return tuple(max(int(sizes.substitute(size, values)), 0) for size in type.shape)


def array_at(address: int, type: TensorType, values: Mapping[Symbol, Size]) -> Array:
    """A view of native memory, which must not outlive the run."""
    shape = shape_of(type, values)
    if 0 in shape:
        return np.empty(shape, type.dtype)
    memory = (ctypes.c_char * (math.prod(shape) * type.dtype.itemsize)).from_address(address)
    return np.frombuffer(memoryview(memory).cast("B"), type.dtype).reshape(shape)


class Callbacks:
    """Does the steps of one plan that run as Python. An exception waits here until native code has returned."""

    def __init__(self, steps: Sequence[PythonStep], symbols: Mapping[Symbol, int]) -> None:
        self._steps, self._symbols = steps, symbols
        #: By the address of the frame in whose run it was raised.
        self.raised: dict[int, BaseException] = {}
        self._entry = _Entry(self._call)
        self.address = int(ctypes.cast(self._entry, ctypes.c_void_p).value or 0)

    def _call(self, frame: int, number: int) -> int:
        try:
            self._step(ctypes.cast(frame, ctypes.POINTER(ctypes.c_int64)), self._steps[number])
        except BaseException as error:
            self.raised[frame] = error
            return 1
        return 0

    def _step(self, words: Any, step: PythonStep) -> None:
        node, values = step.node, {symbol: words[word] for symbol, word in self._symbols.items()}
        with originating(node.origin):
            operands = [array_at(words[word], type, values) for word, type in step.operands]
            results = evaluate(node.op, operands, resolved(node.attrs, values))
        for (word, type), result in zip(step.results, results, strict=True):
            array_at(words[word], type, values)[...] = result
