"""The one mechanism for state: a box that holds a Tensor."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Self

import numpy as np

from plait import ops
from plait.errors import DTypeError
from plait.ir.dtypes import Array, DType
from plait.ir.sizes import Shape
from plait.ops import Tensor
from plait.ops.sources import Holder, TensorLike

_scope: ContextVar[Scope | None] = ContextVar("scope", default=None)
_epochs = itertools.count(1)
#: Holds a number that changes whenever any variable does, so that compiled code can tell that none has.
epoch = [0]


class Scope:
    """What variables hold while a function is traced. The boxes themselves do not change meanwhile.

    With `admit`, a variable that is read for the first time holds what that makes of it: a hidden input.
    """

    def __init__(self, admit: Callable[[Variable], Tensor] | None = None) -> None:
        self._admit = admit
        self.values: dict[Variable, Tensor] = {}
        #: The last value given to each variable that was assigned to, or made, in this scope.
        self.written: dict[Variable, Tensor] = {}
        self.made: set[Variable] = set()

    def __enter__(self) -> Self:
        self._parent, self._token = _scope.get(), _scope.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _scope.reset(self._token)

    def read(self, variable: Variable) -> Tensor:
        if variable not in self.values and self._admit is not None:
            self.values[variable] = self._admit(variable)
        if variable in self.values:
            return self.values[variable]
        return self._parent.read(variable) if self._parent else variable._tensor


class Variable(Holder):
    """Holds a Tensor, `value`, which can be replaced by another of the same type, in compiled functions too."""

    def __init__(self, value: TensorLike) -> None:
        self._tensor = ops.asarray(value)
        if scope := _scope.get():
            scope.values[self] = scope.written[self] = self._tensor
            while scope:
                scope.made.add(self)
                scope = scope._parent

    @property
    def value(self) -> Tensor:
        scope = _scope.get()
        return scope.read(self) if scope else self._tensor

    @value.setter
    def value(self, value: TensorLike) -> None:
        old = self.value.type
        tensor = ops.asarray(
            value, None if hasattr(value, "dtype") and not getattr(value, "_weak", False) else old.dtype
        )
        need = f"a {old}, like the value it replaces"
        if tensor.dtype != old.dtype:
            raise ops.complain("assignment", need, tensor.type, kind=DTypeError)
        self._store(ops.conform(tensor, old.shape, ops.Complaint("assignment", need, (tensor.type,))))

    def _store(self, tensor: Tensor) -> None:
        """Assigns without a check."""
        if scope := _scope.get():
            scope.values[self] = scope.written[self] = tensor
        else:
            self._tensor, epoch[0] = tensor, next(_epochs)

    @property
    def dtype(self) -> DType:
        return self._tensor.dtype

    @property
    def shape(self) -> Shape:
        return self.value.shape

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.value, dtype=dtype, copy=copy)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._tensor.type})"


class Parameter(Variable):
    """A variable with respect to which a module is differentiated."""
