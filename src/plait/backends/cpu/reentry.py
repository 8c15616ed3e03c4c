"""The way back into Python from the middle of a run: for a step that is Python, or to let signal handlers run.

A ctypes callback will not do. A pending signal raises before its first line, and ctypes drops that exception.
"""

import ctypes
import math
import sys
import threading
from collections.abc import Mapping, Sequence

import numpy as np

from plait.backends.cpu import frame, pool
from plait.backends.cpu.image import PythonStep
from plait.ir import sizes
from plait.ir.dtypes import Array
from plait.ir.graph import TensorType
from plait.ir.sizes import Size, Symbol
from plait.kernel.function import Function, Module
from plait.kernel.values import I32, I64, PTR
from plait.ops.interpreter import evaluate, resolved
from plait.ops.origins import originating

#: `call_python(callable, frame)` calls it with the frame's address, and returns whether it raised.
#: `heed_signals` does the same, but only now and then.
CALL_PYTHON, HEED_SIGNALS = "plait_call_python", "plait_heed_signals"
#: Loops call `heed_signals` after about so many cycles. It mostly just reads the clock.
CYCLES_BETWEEN_LOOKS = 1 << 20
# Too short for a person to notice, and long beside the wait for the GIL.
_NANOSECONDS_BETWEEN_CALLS = 50_000_000

_restore = ctypes.PYFUNCTYPE(None, *[ctypes.c_void_p] * 3)(("PyErr_Restore", ctypes.pythonapi))
_Words = ctypes.POINTER(ctypes.c_int64)


def write(module: Module) -> None:
    for name, write_body in ((CALL_PYTHON, _call_python), (HEED_SIGNALS, _heed_signals)):
        with module.function(name, [PTR, PTR], I32, export=True) as function:
            write_body(function)


def _call_python(function: Function) -> None:
    callee, words = function.parameters
    gil = function.call_external("PyGILState_Ensure", I32)
    address = function.call_external("PyLong_FromVoidPtr", PTR, words)
    result = function.call_external("PyObject_CallOneArg", PTR, callee, address)
    with function.when(result.eq(0)):
        function.run_external("PyErr_Fetch", *(frame.word(words, word) for word in frame.RAISED))
    for reference in (address, result):
        function.run_external("Py_DecRef", reference)
    function.run_external("PyGILState_Release", gil)
    function.return_(result.eq(0).to(I32))


def _heed_signals(function: Function) -> None:
    callee, words = function.parameters
    now, due = pool.now(function), frame.read(I64, words, frame.DUE)
    frame.write(function.index(0), words, frame.CYCLES)
    with function.when(now >= due):
        frame.write(now + _NANOSECONDS_BETWEEN_CALLS, words, frame.DUE)
        # The first look only starts the clock. A daemon thread may outlive the interpreter.
        with function.when(due.ne(0) & function.call_external("Py_IsInitialized", I32).ne(0)):
            function.return_(function.call(f"@{CALL_PYTHON}", I32, callee, words))
    function.return_(function.constant(I32, 0))


def raise_again(words: Array) -> None:
    """Raises the exception that waits in a frame."""
    _restore(*(int(words[word]) for word in frame.RAISED))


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
