"""What a server needs of native code: results in its own arrays, a time limit, and a call that it can await."""

import contextvars
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cache
from itertools import combinations
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from plait.backends import limits
from plait.backends.cpu.cores import available_threads
from plait.errors import ArgumentError, CancelledError, DeadlineError, DTypeError, ShapeError, UnsupportedError
from plait.ir.dtypes import Array
from plait.ir.graph import quoted, type_of
from plait.model.inputs import Port, describe
from plait.runtime.cancellation import Cancellation, deadline_after, until

if TYPE_CHECKING:
    from concurrent.futures import Executor


class Served(ABC):
    """Native code with named inputs and outputs. It may be run from several threads at once."""

    inputs: dict[str, Port]
    outputs: dict[str, Port]

    def run(
        self, inputs: Mapping[str, Any], *, out: Mapping[str, Array] | None = None, timeout: float | None = None
    ) -> dict[str, Array]:
        """From a dict of arrays by input name to one by output name, in the model's order.

        The outputs named in `out` are written into its arrays. After `timeout` seconds it raises `DeadlineError`.
        """
        if timeout is not None:
            with until(deadline_after(timeout)):
                return self.run(inputs, out=out)
        if limits.current.get().flag[0]:  # Code for a small model never looks.
            raise CancelledError
        if out is None:
            return self._serve(inputs, None)
        results = self._serve(inputs, self._offered(out))
        for name, array in out.items():
            _require_room(name, array, results[name])
        for name, array in out.items():
            if results[name] is not array:
                array[...], results[name] = results[name], array
        return results

    async def run_async(
        self, inputs: Mapping[str, Any], *, out: Mapping[str, Array] | None = None, timeout: float | None = None
    ) -> dict[str, Array]:
        """`run` on another thread. Cancelling the task stops it, and `timeout` includes the wait for its turn."""
        import asyncio  # Slow to import, and whoever awaits this has done so.

        deadline, cancellation = deadline_after(timeout), Cancellation()

        def work() -> dict[str, Array]:
            with cancellation, until(deadline):
                return self.run(inputs, out=out)

        job = _callers(os.getpid()).submit(contextvars.copy_context().run, work)
        result = asyncio.wrap_future(job)
        try:
            await asyncio.wait([result], timeout=timeout)
            if job.cancel():
                raise DeadlineError
            await asyncio.wait([result])
        except asyncio.CancelledError:
            cancellation.cancel()
            job.cancel()
            # The caller's arrays are its own again only when the run has ended.
            await asyncio.gather(result, return_exceptions=True)
            raise
        return result.result()

    @abstractmethod
    def _serve(self, inputs: Mapping[str, Any], offered: Mapping[int, Array] | None) -> dict[str, Array]:
        """`offered` has memory that the outputs at some positions may use."""

    def _offered(self, out: Mapping[str, Array]) -> dict[int, Array]:
        if not isinstance(out, Mapping):
            raise DTypeError(f"out must be a dict from an output's name to an array, but got a {type(out).__name__}.")
        for name, array in out.items():
            if name not in self.outputs:
                raise ArgumentError(f"out names {quoted(name)}, but the outputs are {describe(self.outputs)}.")
            if not isinstance(array, np.ndarray):
                raise DTypeError(f"out[{quoted(name)}] must be a NumPy array, but is a {type(array).__name__}.")
            if not array.flags.writeable:
                raise ArgumentError(f"out[{quoted(name)}] is read-only.")
        for first, second in combinations(out, 2):
            if np.shares_memory(out[first], out[second]):
                raise ArgumentError(f"out[{quoted(first)}] and out[{quoted(second)}] share memory.")
        return {i: out[name] for i, name in enumerate(self.outputs) if name in out and out[name].flags.carray}

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError("native code does not pickle. Pickle the Model, or save the code to a file.")


def _require_room(name: str, array: Array, result: object) -> None:
    if not isinstance(result, np.ndarray):
        raise DTypeError(f"out names {quoted(name)}, but that output is a {type(result).__name__}, not an array.")
    if type_of(array) != type_of(result):
        kind = ShapeError if array.dtype == result.dtype else DTypeError
        raise kind(f"out[{quoted(name)}] is {type_of(array)}, but that output is {type_of(result)}.")


@cache
def _callers(process: int) -> "Executor":
    """More runs at once than there are cores would only take more memory. A forked child needs threads of its own."""
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(max(available_threads(), 2), "plait-run")
