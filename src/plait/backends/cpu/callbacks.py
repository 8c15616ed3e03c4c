"""What Python does in the middle of a run."""

import ctypes
import math
import sys
import threading
from collections.abc import Mapping, Sequence

import numpy as np

from plait.backends.cpu import frame
from plait.backends.cpu.image import PythonStep
from plait.ir import sizes
from plait.ir.dtypes import Array
from plait.ir.graph import TensorType
from plait.ir.sizes import Size, Symbol
from plait.ops.interpreter import evaluate, resolved
from plait.ops.origins import originating

_Words = ctypes.POINTER(ctypes.c_int64)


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


def do_step(steps: Sequence[PythonStep], symbols: Mapping[Symbol, int], address: int) -> None:
    """Does one of the steps of a plan that run as Python, for the frame at `address`."""
    words = ctypes.cast(address, _Words)
    step, values = steps[words[frame.CULPRIT]], {symbol: words[word] for symbol, word in symbols.items()}
    with originating(step.node.origin):
        operands = [array_at(words[word], type, values) for word, type in step.operands]
        results = evaluate(step.node.op, operands, resolved(step.node.attrs, values))
    for (word, type), result in zip(step.results, results, strict=True):
        array_at(words[word], type, values)[...] = result


def run_handlers(address: int) -> None:
    """Runs the handlers of pending signals. Only the main thread can, so a run on any other does not ask again."""
    if threading.current_thread() is threading.main_thread():
        ctypes.pythonapi.PyErr_CheckSignals()
    else:
        ctypes.cast(address, _Words)[frame.DUE] = sys.maxsize
