"""Complex tensors, as pairs of real ones."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import optree

from plait import ops
from plait.array.elementary import hypot
from plait.array.floats import as_floats
from plait.ir.dtypes import Array
from plait.ir.sizes import Shape
from plait.ops import Tensor
from plait.ops.fourier import complex_product
from plait.ops.shapes import broadcast_together
from plait.ops.sources import TensorLike


@dataclass(frozen=True, eq=False)
class Complex:
    """A complex tensor. Transforms see its two real parts, and `numpy.asarray` gives a complex array.

    It is indexed and iterated as an array is, and has `len`, `abs`, `+`, `-`, `*`, `==` and `!=`. This module takes
    NumPy's complex arrays too, but `jit` and `grad` do not: pass them `Complex(z.real, z.imag)`.
    """

    real: Tensor
    imag: Tensor

    # These make `array * z` and `tensor * z` come to `__rmul__`.
    __array_priority__ = 200
    _is_complex = True

    @property
    def shape(self) -> Shape:
        """That of its parts, broadcast together."""
        return parts(self).real.shape

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    def __len__(self) -> int:
        return len(parts(self).real)

    def __getitem__(self, index: Any) -> Complex:
        z = parts(self)
        return Complex(z.real[index], z.imag[index])

    def __iter__(self) -> Iterator[Complex]:
        z = parts(self)
        return map(Complex, z.real, z.imag)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __eq__(self, other: TensorLike) -> Tensor:  # type: ignore[override]
        real, imag = _operand(other)
        return ops.equal(self.real, real) & ops.equal(self.imag, 0 if imag is None else imag)

    def __ne__(self, other: TensorLike) -> Tensor:  # type: ignore[override]
        return ~self.__eq__(other)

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

    def __add__(self, other: TensorLike) -> Complex:
        real, imag = _operand(other)
        total = Complex(ops.add(self.real, real), self.imag if imag is None else ops.add(self.imag, imag))
        return Complex(*parts(total))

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


# optree's global namespace is the one that every flattening sees, a user's too. It has no public name.
optree.register_pytree_node(
    Complex,
    lambda z: ((z.real, z.imag), None, ("real", "imag")),
    lambda _, children: Complex(*children),
    path_entry_type=optree.GetAttrEntry,
    namespace=optree.registry.__GLOBAL_NAMESPACE,
)


class Parts(NamedTuple):
    real: Tensor
    imag: Tensor


def _operand(x: TensorLike) -> tuple[TensorLike, TensorLike | None]:
    """The two parts as they are, so that Python numbers stay such. A real `x` has no second."""
    if isinstance(x, Complex | complex):
        return x.real, x.imag
    if isinstance(x, np.ndarray | np.generic) and x.dtype.kind == "c":
        return np.real(x), np.imag(x)
    if isinstance(x, list | tuple) and is_complex(x):
        if not any(isinstance(item, Complex) for item in x):
            return _operand(np.array(x, np.complex64))
        reals, imags = zip(*map(parts, x), strict=True)
        return ops.stack(reals), ops.stack(imags)
    return x, None


def is_complex(x: Any) -> bool:
    if isinstance(x, list | tuple):
        return any(map(is_complex, x))
    return isinstance(x, Complex | complex) or (isinstance(x, np.ndarray | np.generic) and x.dtype.kind == "c")


def parts(x: TensorLike) -> Parts:
    """A complex value of any kind, as two tensors of one float type and one shape."""
    return Parts(*broadcast_together("Complex", *as_floats(*_operand(x))))
