"""The one mechanism for state: a box that holds a Tensor."""

import itertools
from typing import Any, ClassVar

import numpy as np

from plait import ops
from plait.errors import DTypeError
from plait.ir.dtypes import Array, DType
from plait.ir.sizes import Shape
from plait.ops import Tensor
from plait.ops.sources import TensorLike


class Variable:
    """Holds a Tensor that can be replaced by another of the same type."""

    #: Changes whenever any variable does, so that compiled code can tell at a glance that none has.
    _epoch: ClassVar[list[int]] = [0]
    _epochs = itertools.count(1)

    def __init__(self, value: TensorLike) -> None:
        self._tensor = ops.asarray(value)

    @property
    def value(self) -> Tensor:
        return self._tensor

    @value.setter
    def value(self, value: TensorLike) -> None:
        tensor = ops.asarray(value, None if hasattr(value, "dtype") else self.dtype)
        old = self._tensor.type
        if tensor.dtype != old.dtype:
            raise ops.complain(
                "assignment", f"a {old}, like the value it replaces", tensor.type, kind=DTypeError
            )
        complaint = ops.Complaint("assignment", f"a {old}, like the value it replaces", (tensor.type,))
        self._tensor = ops.conform(tensor, old.shape, complaint)
        Variable._epoch[0] = next(Variable._epochs)

    @property
    def dtype(self) -> DType:
        return self._tensor.dtype

    @property
    def shape(self) -> Shape:
        return self._tensor.shape

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.value, dtype=dtype, copy=copy)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._tensor.type})"


class Parameter(Variable):
    """A variable that training may change."""


def epoch() -> int:
    """A number that is the same as at an earlier call only if no variable has changed since."""
    return Variable._epoch[0]
