"""The thread pool: one a process, written in the kernel language so that a run never returns to Python.

A launch gives each thread one stretch of the tasks, the same stretch each time, so that a thread tends to
find its rows in its own cache. A thread that runs out takes from the others. The caller works too, and never
waits for a worker that has not begun: it withdraws the offer. While one run holds the pool, any other runs
on its own thread.
"""

import math
import os
import sys
from contextlib import suppress
from pathlib import Path

from plait.kernel import memory
from plait.kernel.function import Function, Module, Variable
from plait.kernel.values import I32, I64, PTR, Value, maximum, minimum

LAUNCH, RESET = "plait_launch", "plait_pool_reset"
MOST_THREADS = 256
# Longer than the gap between two kernels or two calls in a loop; short enough to cost an idle process nothing.
_SPIN_NANOSECONDS = 500_000
_SPINS_PER_LOOK = 64
# A thread claims about this share of its stretch at a time.
_CLAIMS_PER_STRETCH = 16
_CLOCK_MONOTONIC = 6 if sys.platform == "darwin" else 1

# Byte offsets in the pool's state. What different threads write lies 128 bytes apart, for prefetchers pair lines.
_BUSY, _STARTED, _SLEEPERS, _MUTEX, _WAKE, _SEATS = 0, 8, 128, 256, 384, 512
_SEAT_BYTES = 256
# Byte offsets in a thread's seat: the offer made to it, then its stretch of tasks.
_STATE, _KERNEL, _FRAME, _TABLE, _THREADS, _CLAIM, _NEXT, _END = 0, 8, 16, 24, 32, 40, 128, 136
_IDLE, _OFFERED, _WORKING = 0, 1, 2


def available_threads() -> int:
    """The cores that this process may use, within its affinity mask and its cgroup's quota."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    root = Path("/sys/fs/cgroup")
    sources = [[root / "cpu.max"], [root / "cpu/cpu.cfs_quota_us", root / "cpu/cpu.cfs_period_us"]]
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            own = Path(line.removeprefix("0::/"))
            sources += [[root / group / "cpu.max"] for group in (own, *own.parents) if line.startswith("0::/")]
    for files in sources:
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join(file.read_text() for file in files).split())
            count = min(count, math.ceil(quota / period)) if quota > 0 else count
    return min(count, MOST_THREADS)


def write(module: Module) -> None:
    _Pool(module).write()


class _Pool:
    def __init__(self, module: Module) -> None:
        self._module = module
        self._size = _SEATS + MOST_THREADS * _SEAT_BYTES
        self._state = module.storage(self._size)

    def write(self) -> None:
        with self._module.function("work", [I64]) as work:
            self._work(work)
        with self._module.function("worker", [PTR], PTR) as worker:
            self._worker(worker, work.name)
        with self._module.function(LAUNCH, [PTR, PTR, PTR, I64, I64], export=True) as launch:
            self._launch(launch, work.name, worker.name)
        with self._module.function(RESET, [], export=True) as reset:
            self._reset(reset)

    def _field(self, function: Function, offset: int) -> Value:
        return function.address_of(self._state).offset(offset)

    def _seat(self, thread: Value) -> Value:
        return self._field(thread.function, _SEATS).offset(thread, _SEAT_BYTES)

    def _reset(self, function: Function) -> None:
        """Forgets all workers. A forked child has none."""
        zero, null = function.constant(I32, 0), function.constant(PTR, 0)
        function.call_external("memset", PTR, self._field(function, 0), zero, function.index(self._size))
        function.call_external("pthread_mutex_init", I32, self._field(function, _MUTEX), null)
        function.call_external("pthread_cond_init", I32, self._field(function, _WAKE), null)

    def _work(self, function: Function) -> None:
        """Does the tasks of one thread's stretch, then what is left of the others'."""
        (thread,) = function.parameters
        seat = self._seat(thread)
        kernel, frame, table = (memory.load(PTR, seat.offset(field)) for field in (_KERNEL, _FRAME, _TABLE))
        threads, claim = (memory.load(I64, seat.offset(field)) for field in (_THREADS, _CLAIM))
        with function.loop(0, threads) as turn:
            other = self._seat((thread + turn).rest(threads))
            end = memory.load(I64, other.offset(_END))
            with function.forever() as leave_if:
                leave_if(memory.atomic_load(I64, other.offset(_NEXT)) >= end)
                first = memory.atomic_add(other.offset(_NEXT), claim)
                leave_if(first >= end)
                function.run(kernel.name, frame, table, first, minimum(first + claim, end), thread)

    def _worker(self, function: Function, work: str) -> None:
        thread = function.effect(I64, f"ptrtoint {function.parameters[0]} to i64")
        state = self._seat(thread).offset(_STATE)
        with function.forever():
            since = now(function)
            with function.forever() as leave_if:
                leave_if(_spin_until(state, _OFFERED))
                with function.when(now(function) - since > _SPIN_NANOSECONDS):
                    self._sleep(function, state)
                    # The caller may have withdrawn its offer by now, but more are likely to follow.
                    leave_if(function.index(0).eq(0))
            with function.when(memory.atomic_replace(state, function.index(_OFFERED), function.index(_WORKING))):
                function.run(work, thread)
                memory.atomic_store(function.index(_IDLE), state, "release")

    def _sleep(self, function: Function, state: Value) -> None:
        mutex, sleepers = self._field(function, _MUTEX), self._field(function, _SLEEPERS)
        function.call_external("pthread_mutex_lock", I32, mutex)
        # Counting itself first means that either it sees the offer, or the caller sees a sleeper.
        memory.atomic_add(sleepers, function.index(1))
        with function.when(memory.atomic_load(I64, state).ne(_OFFERED)):
            function.call_external("pthread_cond_wait", I32, self._field(function, _WAKE), mutex)
        memory.atomic_add(sleepers, function.index(-1))
        function.call_external("pthread_mutex_unlock", I32, mutex)

    def _launch(self, function: Function, work: str, worker: str) -> None:
        """`launch(kernel, frame, table, tasks, threads)` returns when all tasks are done."""
        kernel, frame, table, tasks, wanted = function.parameters
        zero, busy = function.index(0), self._field(function, _BUSY)
        with (
            function.when((wanted > 1) & (tasks > 1)),
            function.when(memory.atomic_replace(busy, zero, function.index(1))),
        ):
            threads = self._start_workers(function, worker, minimum(wanted, tasks))
            claim = maximum(tasks.quotient(threads * _CLAIMS_PER_STRETCH), 1)
            with function.loop(0, threads) as thread:
                first, end = (((thread + side) * tasks).quotient(threads) for side in (0, 1))
                fields = {
                    _KERNEL: kernel,
                    _FRAME: frame,
                    _TABLE: table,
                    _THREADS: threads,
                    _CLAIM: claim,
                    _NEXT: first,
                    _END: end,
                }
                for field, value in fields.items():
                    memory.store(value, self._seat(thread).offset(field))
            with function.loop(1, threads) as thread:
                memory.atomic_store(function.index(_OFFERED), self._seat(thread).offset(_STATE))
            with function.when(memory.atomic_load(I64, self._field(function, _SLEEPERS)) > 0):
                function.call_external("pthread_mutex_lock", I32, self._field(function, _MUTEX))
                function.call_external("pthread_mutex_unlock", I32, self._field(function, _MUTEX))
                function.call_external("pthread_cond_broadcast", I32, self._field(function, _WAKE))
            function.run(work, zero)
            with function.loop(1, threads) as thread:
                state = self._seat(thread).offset(_STATE)
                memory.atomic_replace(state, function.index(_OFFERED), function.index(_IDLE))
                with function.forever() as leave_if:
                    leave_if(_spin_until(state, _IDLE))
                    # With more threads than cores, the worker may be waiting for this very core.
                    function.call_external("sched_yield", I32)
            memory.atomic_store(zero, busy, "release")
            function.return_()
        function.run(kernel.name, frame, table, zero, tasks, zero)

    def _start_workers(self, function: Function, worker: str, wanted: Value) -> Value:
        """Returns how many threads there are to use, the caller included."""
        started, handle = self._field(function, _STARTED), function.stack(64)
        with function.forever() as leave_if:
            number = memory.load(I64, started) + 1
            leave_if(number >= wanted)
            argument = function.effect(PTR, f"inttoptr {number} to ptr")
            start = (handle, function.constant(PTR, 0), function.address_of(worker), argument)
            leave_if(function.call_external("pthread_create", I32, *start).ne(0))
            memory.store(number, started)
        return minimum(wanted, memory.load(I64, started) + 1)


def now(function: Function) -> Value:
    """The monotonic clock, in nanoseconds."""
    time = function.stack(16)
    function.call_external("clock_gettime", I32, function.constant(I32, _CLOCK_MONOTONIC), time)
    return memory.load(I64, time) * 1_000_000_000 + memory.load(I64, time.offset(8))


def _spin_until(state: Value, wanted: int) -> Value:
    """Waits a microsecond or two for `state` to be `wanted`, and returns whether it was."""
    function = state.function
    spins = Variable(function.index(0))
    with function.forever() as leave_if:
        leave_if(memory.atomic_load(I64, state).eq(wanted) | (spins.get() >= _SPINS_PER_LOOK))
        spins.set(spins.get() + 1)
        if function.target.is_x86:
            function.run_external("llvm.x86.sse2.pause")
        else:
            function.run_external("llvm.aarch64.hint", function.constant(I32, 1))
    return spins.get() < _SPINS_PER_LOOK
