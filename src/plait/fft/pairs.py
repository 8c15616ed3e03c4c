"""Complex tensors, as pairs of real ones."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from plait import ops
from plait.array.elementary import hypot
from plait.array.floats import as_floats
from plait.ir.dtypes import Array
from plait.ops import Tensor
from plait.ops.fourier import complex_product
from plait.ops.shapes import broadcast_together
from plait.ops.sources import TensorLike


class Complex(NamedTuple):
    """A complex tensor. Transforms see a pair of real ones, and `numpy.asarray` gives a complex array."""

    real: Tensor
    imag: Tensor

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        real, imag = (np.asarray(ops.widened(part)) for part in parts(self))
        result = real.astype(np.result_type(real, np.complex64))
        result.imag = imag
        return np.asarray(result, dtype)

    def __abs__(self) -> Tensor:
        """The magnitude, without overflow in the squares. Its derivative at 0 is 0."""
        return hypot(self.real, self.imag)

    def __neg__(self) -> Complex:
        return Complex(-self.real, -self.imag)

    # Without these, a tuple would join and repeat itself.
    def __add__(self, other: TensorLike) -> Complex:
        real, imag = _operand(other)
        return parts(Complex(ops.add(self.real, real), self.imag if imag is None else ops.add(self.imag, imag)))

    def __mul__(self, other: TensorLike) -> Complex:
        real, imag = _operand(other)
        if imag is None:
            return Complex(ops.multiply(self.real, real), ops.multiply(self.imag, real))
        return Complex(*complex_product(parts(self), (real, imag)))

    def __sub__(self, other: TensorLike) -> Complex:
        return -(-self).__add__(other)

    def __radd__(self, other: TensorLike) -> Complex:
        return self.__add__(other)

    def __rsub__(self, other: TensorLike) -> Complex:
        return (-self).__add__(other)

    def __rmul__(self, other: TensorLike) -> Complex:
        return self.__mul__(other)


def _operand(x: TensorLike) -> tuple[TensorLike, TensorLike | None]:
    """The two parts as they are, so that Python numbers stay such. A real `x` has no second."""
    if isinstance(x, Complex | complex):
        return x.real, x.imag
    if isinstance(x, np.ndarray | np.generic) and x.dtype.kind == "c":
        return np.real(x), np.imag(x)
    if isinstance(x, list | tuple) and _holds_complex(x):
        return _operand(np.array(x, np.complex64))
    return x, None


def _holds_complex(x: Any) -> bool:
    if isinstance(x, list | tuple):
        return any(map(_holds_complex, x))
    return isinstance(x, complex) or (isinstance(x, np.ndarray | np.generic) and x.dtype.kind == "c")


def is_complex(x: TensorLike) -> bool:
    return isinstance(x, Complex) or _holds_complex(x)


def parts(x: TensorLike) -> Complex:
    """A complex value of any kind, as two tensors of one float type and one shape."""
    return Complex(*broadcast_together("Complex", *as_floats(*_operand(x))))
