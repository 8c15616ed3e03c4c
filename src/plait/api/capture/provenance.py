"""Whether a float may have been computed from a tensor that Python has read under a derivative.

Python's floats cannot be followed, so one is cleared only where it is known not to have been.
"""

import math
import os
import sys
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

import numpy as np

import plait.errors
from plait.api.capture.bytecode import Use, is_only_reported
from plait.api.capture.snapshots import Snapshot
from plait.ir import dtypes
from plait.ir.sizes import Expr
from plait.ops import Tensor
from plait.state.variable import Variable

_PACKAGE = os.path.dirname(plait.errors.__file__) + os.sep
_WELL_KNOWN = (math.pi, math.e, math.tau, math.inf, math.nan, np.pi, np.e, np.inf, np.nan)


class Provenance:
    """For one call of a function that reaches `roots`."""

    def __init__(self, roots: Sequence[Any]) -> None:
        self._roots, self._is_kept = roots, False
        #: Where the function's result comes back to.
        self._transform = _entry()
        self._at_first_read: Snapshot | None = None

    def note_read(self) -> None:
        if self._at_first_read is None:
            self._at_first_read = Snapshot(self._roots, least=Use.MEASURED)
            self._was_there = self._at_first_read.membership()
        caller = _entry().f_back
        self._is_kept |= caller is None or not is_only_reported(caller)

    def may_follow(self, source: object) -> bool:
        if self._at_first_read is None or (not self._is_kept and self._at_first_read.is_current()):
            return False
        # What plait computes for itself follows only from what it was called with.
        arguments = _entry().f_locals.values()
        return self._is_new(source) and (_entry() is self._transform or any(map(self._is_new, arguments)))

    def _is_new(self, item: Any) -> bool:
        if isinstance(item, Tensor | Variable | Expr | int | str | np.dtype | None) or self._was_there(item):
            return False
        if isinstance(item, list | tuple | dict):
            return any(map(self._is_new, item.values() if isinstance(item, dict) else item))
        if isinstance(item, np.ndarray | np.generic):
            return dtypes.kind(item.dtype) not in "biu" and (item.base is None or self._is_new(item.base))
        if isinstance(item, float):
            return not any(item is number for number in (*_WELL_KNOWN, *_literals()))
        return not (
            callable(item) and str(getattr(item, "__module__", "")).startswith("plait.") and hasattr(item, "__name__")
        )


def _entry() -> FrameType:
    """The frame of plait's that the program has called."""
    frame = sys._getframe()
    while frame.f_back and frame.f_back.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    return frame


def _literals() -> Iterator[object]:
    """Those in the code of every function that is running."""
    frame: FrameType | None = sys._getframe()
    while frame:
        for constant in frame.f_code.co_consts:
            yield from constant if isinstance(constant, tuple) else [constant]
        frame = frame.f_back
