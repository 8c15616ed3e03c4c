"""col2im: the view through which adding up overlapping windows becomes a plain sum, with one writer a result."""

import numpy as np

from plait.ir.dtypes import Array
from plait.ir.graph import TensorType
from plait.ir.sizes import Size, ceil_divide
from plait.ops.primitive import Primitive
from plait.ops.windows import Window


class Col2Im(Primitive):
    """Moves each tap of each window along `axis`, to the place that it belongs to. Other places hold zero.

    The neighbouring taps of one `span` never reach the same place, so they share a position on the axis of taps.
    """

    moves_only = True

    def infer(self, x: TensorType, *, axis: int, window: Window, length: Size) -> TensorType:
        layers = ceil_divide(x.shape[axis + 1], span(window))
        return TensorType(x.dtype, (*x.shape[:axis], length, layers, *x.shape[axis + 2 :]))

    def reference(self, x: Array, *, axis: int, window: Window, length: int) -> Array:
        taps = np.moveaxis(x, (axis + 1, axis), (0, 1))
        result = np.zeros((-(-len(taps) // span(window)), length, *taps.shape[2:]), x.dtype)
        for tap, values in enumerate(taps):
            result[tap // span(window), tap * window.dilation :: window.stride][: len(values)] = values
        return np.moveaxis(result, (0, 1), (axis + 1, axis))


def span(window: Window) -> int:
    return window.stride if window.dilation == 1 else 1


COL2IM = Col2Im("col2im", registered=False)
