"""The lazy tensor: a value of the graph being traced, or work that is done when its result is needed."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

import plait.ops as ops
from plait.errors import ShapeError, TracingError
from plait.ir.dtypes import Array, DType
from plait.ir.graph import Attrs, Operator, Origin, TensorType, Value
from plait.ir.sizes import Shape, Size
from plait.ops.interpreter import evaluate, noting_slowness, resolved
from plait.ops.origins import current_origin, originating

if TYPE_CHECKING:
    from plait.ops.tracing import Trace


class Thunk:
    """An operation that waits to be computed. Once it has results, it lets go of its operands."""

    __slots__ = ("attrs", "op", "operands", "origin", "results")

    def __init__(
        self, op: Operator, operands: tuple[Tensor, ...], attrs: Attrs, origin: Origin | None
    ) -> None:
        self.op, self.operands, self.attrs, self.origin = op, operands, attrs, origin
        self.results: tuple[Array, ...] | None = None

    def force(self) -> tuple[Array, ...]:
        if self.results is None:
            with noting_slowness():
                self._compute()
        assert self.results is not None
        return self.results

    def _compute(self) -> None:
        pending = [self]
        while pending:
            thunk = pending[-1]
            # Read before `results`, which another thread sets before it drops the operands.
            operands = thunk.operands
            if thunk.results is not None:
                pending.pop()
            elif waiting := [made[0] for x in operands if (made := x._thunk) and made[0].results is None]:
                pending.extend(waiting)
            else:
                with originating(thunk.origin):
                    thunk.results = evaluate(
                        thunk.op, [x.compute() for x in operands], resolved(thunk.attrs, {})
                    )
                thunk.operands = ()


def _operator(name: str, *, reflected: bool = False) -> Callable[[Tensor, Any], Tensor]:
    def method(self: Tensor, other: Any) -> Tensor:
        operands = (other, self) if reflected else (self, other)
        function: Callable[..., Tensor] = getattr(ops, name)
        return ops.between_numbers(function, *operands) if self._weak else function(*operands)

    return method


class Tensor:
    """An immutable n-dimensional array. Make one with `plait.asarray`; `numpy.asarray` computes it."""

    # Makes `array + tensor` come to `__radd__`.
    __array_priority__ = 100

    # A tensor is a value of a trace, or has elements (computed, or waiting in a thunk), or both.
    _trace: Trace | None = None
    _value: Value | None = None
    _array: Array | None = None
    _thunk: tuple[Thunk, int] | None = None
    #: Whether it stands for a Python number, and so takes the element type of what it is combined with.
    _weak = False

    def __init__(self, type: TensorType, array: Array | None = None) -> None:
        self.type = type
        self._array = array

    @property
    def _has_elements(self) -> bool:
        return self._thunk is not None or self._array is not None

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def ndim(self) -> int:
        return len(self.type.shape)

    @property
    def size(self) -> Size:
        return self.type.size

    @property
    def mT(self) -> Tensor:
        """The last two axes swapped."""
        return ops.moveaxis(self, -1, -2)

    def astype(self, dtype: Any) -> Tensor:
        return ops.astype(self, dtype)

    def compute(self) -> Array:
        """The elements, as a read-only array."""
        if waiting := self._thunk:
            self._array = waiting[0].force()[waiting[1]]
            self._thunk = None
        if (array := self._array) is None:
            raise TracingError(
                f"the elements of a traced {self.type} are needed {current_origin()}, but exist only when\n"
                "  the graph runs. To branch on them, use plait.cond or plait.where."
            )
        if array.flags.writeable:
            array = array.view()
            array.flags.writeable = False
        return array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.compute(), dtype=dtype, copy=copy)

    def _item(self) -> Any:
        array = self.compute()
        if array.size != 1:
            raise ShapeError(f"only a tensor of one element is a Python number, but this is a {self.type}.")
        return array.item()

    def __bool__(self) -> bool:
        return bool(self._item())

    def __int__(self) -> int:
        return int(self._item())

    def __index__(self) -> int:
        return operator.index(self._item())

    def __float__(self) -> float:
        return float(self._item())

    def __repr__(self) -> str:
        if not self._has_elements:
            return f"Tensor(traced {self.type})"
        return (
            f"Tensor({np.array2string(self.compute(), separator=', ', prefix='Tensor(')}, dtype={self.dtype})"
        )

    def __getitem__(self, index: Any) -> Tensor:
        return ops.getitem(self, index)

    def __len__(self) -> int:
        if not self.shape or not isinstance(self.shape[0], int):
            raise TracingError(f"a {self.type} has no length that Python could count to.")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[position] for position in range(len(self)))

    def __neg__(self) -> Tensor:
        return ops.between_numbers(ops.negative, self)

    def __abs__(self) -> Tensor:
        return ops.between_numbers(ops.abs, self)

    def __invert__(self) -> Tensor:
        return ops.bitwise_invert(self)

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", reflected=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", reflected=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", reflected=True)
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _operator("floor_divide", reflected=True)
    __mod__, __rmod__ = _operator("remainder"), _operator("remainder", reflected=True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", reflected=True)
    __matmul__, __rmatmul__ = _operator("matmul"), _operator("matmul", reflected=True)
    __and__, __rand__ = _operator("bitwise_and"), _operator("bitwise_and", reflected=True)
    __or__, __ror__ = _operator("bitwise_or"), _operator("bitwise_or", reflected=True)
    __xor__, __rxor__ = _operator("bitwise_xor"), _operator("bitwise_xor", reflected=True)
    __lshift__, __rlshift__ = _operator("bitwise_left_shift"), _operator("bitwise_left_shift", reflected=True)
    __rshift__, __rrshift__ = (
        _operator("bitwise_right_shift"),
        _operator("bitwise_right_shift", reflected=True),
    )
    __lt__, __gt__ = _operator("less"), _operator("greater")
    __le__, __ge__ = _operator("less_equal"), _operator("greater_equal")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")  # type: ignore[assignment]
    __hash__ = None  # type: ignore[assignment]
