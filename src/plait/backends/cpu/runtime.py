"""The native support of all plans in a process: one thread pool, the growth of arenas, and calls of Python."""

import ctypes
import os
from functools import cache

from plait.backends.cpu import pool, reentry
from plait.cache import store
from plait.cache.keys import key_of
from plait.ir.locks import llvm_lock
from plait.kernel import jit, linking, memory
from plait.kernel.function import Module
from plait.kernel.target import host
from plait.kernel.values import I32, I64, PTR, Value, minimum, select
from plait.options import MOST_THREADS

RESERVE, _RESET = "plait_reserve", "plait_pool_reset"
#: A block of the arena is described by two words of the frame: its address and its size.
BLOCK_WORDS = 2
_HUGE_PAGE, _GENEROUS_MARGIN = 2 << 20, 16 << 20

libc = ctypes.CDLL(None, use_errno=True)
libc.free.argtypes, libc.free.restype = [ctypes.c_void_p], None


def _write_reserve(module: Module) -> None:
    """`reserve(frame, block, size)` makes a block at least that large and returns its address, or null.

    It is called on entering a stage, when nothing in the block is alive, so no value ever moves.
    """
    with module.function(RESERVE, [PTR, PTR, I64], PTR, export=True) as function:
        function.return_(from_heap(*function.parameters[1:]))


def from_heap(block: Value, size: Value) -> Value:
    function = block.function
    null = function.constant(PTR, 0)
    with function.when(size >= memory.load(I64, block.offset(8))):
        function.run_external("free", memory.load(PTR, block))
        memory.store(null, block)
        memory.store(function.index(0), block.offset(8))
        # The margin saves a sequence that grows a little at a time from allocating in every run.
        # Pages that are never touched cost nothing, so a small block gets room to double.
        capacity, huge = size + (size >> 3) + minimum(size, _GENEROUS_MARGIN) + 64, size >= _HUGE_PAGE
        alignment = select(huge, function.index(_HUGE_PAGE), 64)
        with function.when(function.call_external("posix_memalign", I32, block, alignment, capacity).ne(0)):
            memory.store(null, block)
            function.return_(null)
        memory.store(capacity, block.offset(8))
        if (number := function.target.platform.huge_page_advice) is not None:
            with function.when(huge):
                advice = function.constant(I32, number)
                function.call_external("madvise", I32, memory.load(PTR, block), capacity, advice)
    return memory.load(PTR, block)


def _code() -> bytes:
    key = key_of("runtime", host().description)
    code: bytes | None = store.get(key)
    if code is None:
        module = Module(host())
        state = module.storage(pool.state_bytes(MOST_THREADS))
        pool.Pool(module, lambda frame: frame.function.address_of(state), grows=True)
        with module.function(_RESET, [], export=True) as function:
            pool.reset(function.address_of(state), MOST_THREADS)
        _write_reserve(module)
        reentry.write(module)
        store.put(key, code := jit.machine_code(module))
    return code


@cache
def _library() -> linking.Library:
    library = linking.Library(_code(), [pool.LAUNCH, _RESET, RESERVE, reentry.CALL_PYTHON, reentry.HEED_SIGNALS], {})
    # Workers run this code until the process ends, so not even the interpreter's shutdown may free it.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))
    reset = ctypes.CFUNCTYPE(None)(library.addresses[_RESET])
    reset()
    os.register_at_fork(after_in_child=reset)
    return library


def symbols() -> dict[str, int]:
    """The addresses to link a plan against."""
    with llvm_lock:
        return dict(_library().addresses)
