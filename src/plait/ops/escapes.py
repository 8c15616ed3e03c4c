"""Finds derivatives that are lost by way of Python.

Outside `jit`, a function that is being differentiated may read its tensors: `float(x)`, `x.item()`, `np.asarray(x)`.
That is harmless for a log or a branch, but what Python computes from the number comes back as a constant. Python's
floats cannot be followed, so after such a read, each float or array that is new since then is suspect, and it is an
error for the result to have a slope by one.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType
from typing import TYPE_CHECKING

from plait.errors import TracingError
from plait.ir import dtypes
from plait.ir.graph import Operator, Origin, Value
from plait.ops.origins import current_origin

if TYPE_CHECKING:
    from plait.ops.tensor import Tensor
    from plait.ops.tracing import Trace

_open: ContextVar[tuple[Audit, ...]] = ContextVar("audits", default=())
#: Their results have no slope.
_FLAT = frozenset(["stop_gradient", "floor", "ceil", "round", "trunc"])


class Audit:
    """Of one eager derivative. `survey` lists what the function can reach, as a test of whether an object is there."""

    def __init__(self, trace: Trace, survey: Callable[[], Callable[[object], bool]]) -> None:
        self._trace, self._survey = trace, survey
        self._read: tuple[Origin, Callable[[object], bool]] | None = None
        self._suspects: dict[Value, Origin] = {}

    @contextmanager
    def watching(self, varied: Sequence[Tensor]) -> Iterator[None]:
        for x in varied:
            x._audit = auditor(x) or self
        token = _open.set((*_open.get(), self))
        try:
            yield
        finally:
            _open.reset(token)

    def note_read(self) -> None:
        self._read = self._read or (current_origin(), self._survey())

    def admitted(self, constant: Tensor, source: object) -> Tensor:
        if self._read is None or not _is_new(source, self._read[1]):
            return constant
        suspect = self._trace.tensor(self._trace.value(constant))
        assert suspect._value is not None
        suspect._array, self._suspects[suspect._value] = constant._array, current_origin()
        return suspect

    def require_no_loss(self, results: Sequence[Tensor]) -> None:
        pending = [x._value for x in results if x._value and self._suspects]
        seen = set(pending)
        while pending:
            value = pending.pop()
            if self._read and value in self._suspects:
                raise TracingError(
                    f"a tensor that is being differentiated was read as plain numbers {self._read[0]}, and what came\n"
                    f"  from Python {self._suspects[value]} may be computed from them, without their derivative.\n"
                    "  Compute with plait's functions, or if a constant is meant, read plait.stop_gradient(x)."
                )
            if has_slope(value.node.op, value.type.dtype):
                pending += (fresh := set(value.node.operands) - seen)
                seen |= fresh


def has_slope(op: Operator, dtype: dtypes.DType) -> bool:
    return dtypes.is_float(dtype) and op.name not in _FLAT


def auditor(*tensors: Tensor) -> Audit | None:
    """The outermost derivative now being taken by which any of the tensors varies."""
    return next((audit for audit in _open.get() if any(x._audit is audit for x in tensors)), None)


def note_read(x: Tensor) -> None:
    """Python is about to get the elements of `x` as numbers that it can compute with."""
    if x._audit is not None and (outermost := auditor(x)):
        audits = _open.get()
        for audit in audits[audits.index(outermost) :]:
            audit.note_read()


def admitted(constant: Tensor, source: object, enclosing: Sequence[Trace]) -> Tensor:
    """A constant that has been made of Python's `source`, for use in the innermost of the `enclosing` traces."""
    for audit in _open.get():
        if audit._trace in enclosing:
            constant = audit.admitted(constant, source)
    return constant


def is_auditing() -> bool:
    return bool(_open.get())


def _is_new(source: object, was_there: Callable[[object], bool]) -> bool:
    if isinstance(source, list | tuple):
        return any(_is_new(item, was_there) for item in source)
    is_float = isinstance(source, float) or (hasattr(source, "dtype") and dtypes.kind(source.dtype) not in "biu")
    return is_float and not was_there(source) and not _is_literal(source)


def _is_literal(number: object) -> bool:
    """Whether it is written in the code of a function that is running."""
    frame: FrameType | None = sys._getframe()
    while frame:
        for constant in frame.f_code.co_consts:
            if number is constant or (isinstance(constant, tuple) and any(number is item for item in constant)):
                return True
        frame = frame.f_back
    return False
