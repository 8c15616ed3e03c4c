"""The one form to which matrix products and convolutions are lowered."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from plait import ops
from plait.ir import sizes
from plait.ir.dtypes import Array
from plait.ir.graph import Attrs, Node, TensorType
from plait.ir.sizes import Size
from plait.ops import Tensor
from plait.ops.primitive import NUMBER, Accuracy, Primitive
from plait.ops.tracing import apply


class Contract(Primitive):
    """[*batch, *rows, *depth] by packed [*batch, panel, *depth, lane] gives [*batch, *rows, columns].

    `batch` and `depth` count axes. A batch axis of the packed operand may have length 1, and is then shared.
    """

    kinds = NUMBER
    accuracy = Accuracy.ROUNDING

    def infer(
        self, a: TensorType, packed: TensorType, *, batch: int, depth: int, columns: Size
    ) -> TensorType:
        self.check_kind(a, packed)
        assert a.shape[a.ndim - depth :] == packed.shape[batch + 1 : -1]
        return TensorType(a.dtype, (*a.shape[: a.ndim - depth], columns))

    def reference(self, a: Array, packed: Array, *, batch: int, depth: int, columns: int) -> Array:
        b = np.moveaxis(packed, batch, -2)
        b = b.reshape(*b.shape[:-2], b.shape[-2] * b.shape[-1])[..., :columns]
        free, summed = range(a.ndim - depth), range(a.ndim - depth, a.ndim)
        product = np.einsum(
            a, [*free, *summed], b, [*range(batch), *summed, a.ndim], [*free, a.ndim], optimize=True
        )
        return np.asarray(product, a.dtype)

    def cost(self, operands: Sequence[TensorType], results: Sequence[TensorType], attrs: Attrs) -> Size:
        return 2 * operands[0].size * results[0].shape[-1]


CONTRACT = Contract("contract", registered=False)


class Dimensions(NamedTuple):
    batch: Size
    rows: Size
    depth: Size
    columns: Size


def dimensions(node: Node) -> Dimensions:
    """The sizes of a contraction, as those of a batch of plain matrix products."""
    shape, batch, depth = node.operands[0].type.shape, node.attrs["batch"], -node.attrs["depth"]
    return Dimensions(
        sizes.product(shape[:batch]),
        sizes.product(shape[batch:depth]),
        sizes.product(shape[depth:]),
        node.attrs["columns"],
    )


def contract(a: Tensor, b: Tensor, batch: int, panel_width: int) -> Tensor:
    """[*batch, *rows, *depth] by [*batch, *depth, columns].

    Packing `b` is ordinary graph: it folds away if `b` is constant, and is one kernel otherwise.
    """
    columns = b.shape[-1]
    panels = sizes.ceil_divide(columns, panel_width)
    padded = ops.pad(b, {b.ndim - 1: ops.Padding(0, panels * panel_width - columns)})
    packed = ops.moveaxis(ops.reshape(padded, (*b.shape[:-1], panels, panel_width)), -2, batch)
    return apply(CONTRACT, a, packed, batch=batch, depth=b.ndim - batch - 1, columns=columns)
