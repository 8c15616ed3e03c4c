"""The one form to which matrix products and convolutions are lowered."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from plait import ops
from plait.ir import dtypes, sizes
from plait.ir.dtypes import Array
from plait.ir.graph import Attrs, Node, TensorType
from plait.ir.sizes import Size
from plait.ops import Tensor
from plait.ops.primitive import NUMBER, Accuracy, Primitive
from plait.ops.tracing import apply


class Contract(Primitive):
    """[*batch, *rows, *depth] by packed [*batch, panel, *depth, lane] gives [*batch, *rows, columns].

    `batch` and `depth` count axes. A batch axis of the packed operand may have length 1, and is then shared.
    With `of_bytes`, each int32 holds four bytes along the depth: unsigned in `a`, and signed in `packed`.
    Those of `a` may have been widened to 16 bits each, in an int64.
    """

    kinds = NUMBER
    accuracy = Accuracy.ROUNDING

    def infer(
        self, a: TensorType, packed: TensorType, *, batch: int, depth: int, columns: Size, of_bytes: bool
    ) -> TensorType:
        self.check_kind(*([packed] if of_bytes else [a, packed]))
        assert a.shape[a.ndim - depth :] == packed.shape[batch + 1 : -1]
        return TensorType(packed.dtype, (*a.shape[: a.ndim - depth], columns))

    def reference(self, a: Array, packed: Array, *, batch: int, depth: int, columns: int, of_bytes: bool) -> Array:
        b = np.moveaxis(packed, batch, -2)
        b = b.reshape(*b.shape[:-2], b.shape[-2] * b.shape[-1])[..., :columns]
        if of_bytes:
            a, b = _quarters(a, "u"), np.moveaxis(_quarters(b, "i"), -1, -2)
            depth += 1
        free, summed = range(a.ndim - depth), range(a.ndim - depth, a.ndim)
        product = np.einsum(a, [*free, *summed], b, [*range(batch), *summed, a.ndim], [*free, a.ndim], optimize=True)
        return np.asarray(product, a.dtype)

    def cost(self, operands: Sequence[TensorType], results: Sequence[TensorType], attrs: Attrs) -> Size:
        return (8 if attrs["of_bytes"] else 2) * operands[0].size * results[0].shape[-1]


class Words(Primitive):
    """The same memory, with the four integers along the last axis read as one."""

    def infer(self, x: TensorType) -> TensorType:
        assert x.dtype.itemsize <= 2 and x.shape[-1] == 4
        return TensorType(dtypes.int32 if x.dtype.itemsize == 1 else dtypes.int64, x.shape[:-1])

    def reference(self, x: Array) -> Array:
        return np.ascontiguousarray(x).view(f"i{4 * x.itemsize}")[..., 0]


CONTRACT, WORDS = Contract("contract", registered=False), Words("words", registered=False)


def _quarters(words: Array, kind: str) -> Array:
    return np.ascontiguousarray(words[..., None]).view(f"{kind}{words.itemsize // 4}").astype(np.int32)


def words(x: Tensor, axis: int) -> Tensor:
    """Small integers in fours along an axis, counted from the end, which is padded with zeros."""
    axis, count = x.ndim + axis, sizes.ceil_divide(x.shape[axis], 4)
    padded = ops.pad(x, {axis: ops.Padding(0, 4 * count - x.shape[axis])})
    return apply(
        WORDS, ops.moveaxis(ops.reshape(padded, (*x.shape[:axis], count, 4, *x.shape[axis + 1 :])), axis + 1, -1)
    )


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


def contract(a: Tensor, b: Tensor, batch: int, panel_width: Size, *, of_bytes: bool = False) -> Tensor:
    """[*batch, *rows, *depth] by [*batch, *depth, columns].

    Packing `b` is ordinary graph: it folds away if `b` is constant, and is one kernel otherwise.
    """
    columns = b.shape[-1]
    panels = 1 if panel_width == columns else sizes.ceil_divide(columns, panel_width)
    padded = ops.pad(b, {b.ndim - 1: ops.Padding(0, panels * panel_width - columns)})
    packed = ops.moveaxis(ops.reshape(padded, (*b.shape[:-1], panels, panel_width)), -2, batch)
    return apply(CONTRACT, a, packed, batch=batch, depth=b.ndim - batch - 1, columns=columns, of_bytes=of_bytes)
