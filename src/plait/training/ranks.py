"""The processes that train together: an mpi4py communicator's, or this one alone."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

import plait

_T = TypeVar("_T")


class Ranks:
    """Every rank calls the same methods in the same order. An error in one is raised in all, so that none waits."""

    def __init__(self, comm: Any) -> None:
        if not (comm is None or hasattr(comm, "Allreduce")):
            raise plait.DTypeError(f"comm must be a communicator such as mpi4py's MPI.COMM_WORLD, but got {comm!r}.")
        self._comm = comm
        self.rank, self.count = (0, 1) if comm is None else (int(comm.rank), int(comm.size))

    def each(self, action: Callable[[], _T]) -> list[_T]:
        """What `action` returns in every rank."""
        if self.count == 1:
            return [action()]
        try:
            result = action()
        except Exception as error:
            kind = type(error) if isinstance(error, plait.Error) else plait.Error
            self._comm.allgather((None, kind(f"rank {self.rank} has failed with {type(error).__name__}: {error}")))
            raise
        results, failures = zip(*self._comm.allgather((result, None)), strict=True)
        for failure in filter(None, failures):
            raise failure
        return list(results)

    def first(self, action: Callable[[], _T]) -> _T:
        """What `action` returns in rank 0, which alone runs it."""
        return cast(_T, self.each(lambda: None if self.rank else action())[0])

    def total(self, array: NDArray[Any]) -> NDArray[Any]:
        total = np.empty_like(array)
        self._comm.Allreduce(array, total)
        return total
