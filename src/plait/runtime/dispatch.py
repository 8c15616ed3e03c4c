"""What `jit`, models and streams share on the way from a call to its code.

Every memo of calls is a `BoundedCache`, so that none grows with the life of a process. A repeated call takes the
`FastPath`, and code with free sizes has one fallback, `run_or_specialize`.
"""

from collections.abc import Callable, Hashable, Iterable
from typing import Any, Generic, TypeVar

import numpy as np

from plait.errors import ShapeError
from plait.ir import dtypes
from plait.ir.dtypes import Array
from plait.ops import Tensor
from plait.runtime.bounded import BoundedCache

_Code = TypeVar("_Code")
_Result = TypeVar("_Result")
# NumPy's flags for "contiguous" and "aligned".
_READY = 0x101


class FastPath(Generic[_Code]):
    """Remembers what has served arrays of certain shapes and types, so that a repeated call is checked only once."""

    def __init__(self) -> None:
        self._known: BoundedCache[Hashable, _Code] = BoundedCache()
        self._last: tuple[object, _Code | None] = (None, None)

    def find(self, arguments: Iterable[Any], context: Hashable = None) -> tuple[_Code | None, list[Array] | None]:
        """What served such arguments, and their arrays. Those are None unless code can read them all as they are."""
        key: list[Any] = [context]
        arrays = []
        for x in arguments:
            array = x._array if type(x) is Tensor else x
            if type(array) is not np.ndarray or array.flags.num & _READY != _READY:
                return None, None
            key += array.shape, array.dtype
            arrays.append(array)
        # Comparing with the last call is quicker still than hashing.
        last_key, code = self._last
        if last_key != key:
            self._last = _, code = key, self._known.get(tuple(key))
        return code, arrays

    def remember(self, arrays: list[Array], code: _Code, context: Hashable = None) -> None:
        if all(array.dtype in dtypes.NATIVE for array in arrays):
            self._known[(context, *(part for array in arrays for part in (array.shape, array.dtype)))] = code
            self._last = (None, None)

    def clear(self) -> None:
        self._known.clear()
        self._last = (None, None)


def run_or_specialize(run: Callable[[_Code], _Result], code: _Code, exact: Callable[[], _Code | None]) -> _Result:
    """Runs code with free sizes. If a check fails in a branch or a loop, where no signature could foresee that, it runs
    the `exact` code instead, if there is other. With every size a number, a 1 can broadcast, and Python's rules decide.
    """
    try:
        return run(code)
    except ShapeError:
        if (fallback := exact()) is None:
            raise
    return run(fallback)
