"""The view through which adding up overlapping windows becomes a plain sum, with one writer for each result."""

import numpy as np

from plait.ir.dtypes import Array
from plait.ir.graph import TensorType
from plait.ir.sizes import Size
from plait.ops.axes import replaced
from plait.ops.primitive import Primitive
from plait.ops.windows import Window


class Spread(Primitive):
    """Moves each tap of each window along `axis`, to the place that it belongs to. Other places hold zero."""

    moves_only = True

    def infer(self, x: TensorType, *, axis: int, window: Window, length: Size) -> TensorType:
        return TensorType(x.dtype, replaced(x.shape, axis, length))

    def reference(self, x: Array, *, axis: int, window: Window, length: int) -> Array:
        taps = np.moveaxis(x, (axis + 1, axis), (0, 1))
        result = np.zeros(replaced(taps.shape, 1, length), x.dtype)
        for tap, values in enumerate(taps):
            result[tap, tap * window.dilation :: window.stride][: len(values)] = values
        return np.moveaxis(result, (0, 1), (axis + 1, axis))


SPREAD = Spread("spread", registered=False)
