"""Times the engines by turns on one small model, each in a process of its own. It needs Linux, for peak memory."""

import ctypes
import os
import signal
import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing import get_context
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.engines import ENGINES, Outputs
from benchmarks.inputs import Inputs
from benchmarks.timing import times
from benchmarks.worker import peak_bytes

_WARM_UP_SECONDS, _TIMED_SECONDS = 0.003, 0.01
# Below this, a process grows by whatever its allocator pleases.
_SLACK_BYTES = 4 << 20


class Cost(NamedTuple):
    seconds: float
    #: The inputs, and all that the runs add to the memory of a process that has loaded the model.
    peak_bytes: int
    outputs: Outputs


def measure(model: bytes, inputs: Inputs, threads: int, rounds: int) -> tuple[Cost, Cost]:
    """Plait's best median time, and onnxruntime's. Short turns keep a drift in the machine's speed out of the ratio."""
    with _serving("plait", model, inputs, threads) as ours, _serving("onnxruntime", model, inputs, threads) as theirs:
        turns = [(ours("time"), theirs("time")) for _ in range(rounds)]
        own, peer = map(min, zip(*turns, strict=True))
        return Cost(own, *ours("finish")), Cost(peer, *theirs("finish"))


@contextmanager
def _serving(engine: str, model: bytes, inputs: Inputs, threads: int) -> Iterator[Callable[[str], Any]]:
    context = get_context("fork")
    near, far = context.Pipe()
    child = context.Process(target=_serve, args=(far, engine, model, inputs, threads))
    child.start()
    far.close()

    def ask(request: str) -> Any:
        os.kill(child.pid, signal.SIGCONT)
        near.send(request)
        if isinstance(answer := near.recv(), str):
            raise RuntimeError(f"{engine}: {answer}")
        os.kill(child.pid, signal.SIGSTOP)  # Its spinning threads would slow the other engine.
        return answer

    try:
        ask("time")
        yield ask
    finally:
        child.kill()
        child.join()


def _serve(pipe: Connection, engine: str, model: bytes, inputs: Inputs, threads: int) -> None:
    try:
        run = ENGINES[engine](model, threads)
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        unneeded = peak_bytes() - sum(array.nbytes for array in inputs.values()) - _SLACK_BYTES
        while pipe.recv() == "time":
            times(lambda: run(inputs), _WARM_UP_SECONDS, 0)
            pipe.send(statistics.median(times(lambda: run(inputs), _TIMED_SECONDS, 1)))
        pipe.send((peak_bytes() - unneeded, run(inputs)))
    except Exception as error:
        pipe.send(str(error))
    pipe.recv()
