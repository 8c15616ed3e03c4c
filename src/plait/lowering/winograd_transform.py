"""A Winograd transform: a small constant matrix along one axis, unrolled so that its zeros cost nothing."""

from typing import TypeAlias

import numpy as np

from plait.ir.dtypes import Array
from plait.ir.graph import TensorType
from plait.ops.axes import replaced
from plait.ops.primitive import FLOAT, Accuracy, Primitive

Matrix: TypeAlias = tuple[tuple[float, ...], ...]


class Mix(Primitive):
    kinds = FLOAT
    accuracy = Accuracy.ROUNDING

    def infer(self, x: TensorType, *, axis: int, matrix: Matrix) -> TensorType:
        assert x.shape[axis] == len(matrix[0])
        return TensorType(x.dtype, replaced(x.shape, axis, len(matrix)))

    def reference(self, x: Array, *, axis: int, matrix: Matrix) -> Array:
        return np.moveaxis(np.tensordot(np.array(matrix, x.dtype), x, (1, axis)), 0, axis)


MIX = Mix("mix", registered=False)
