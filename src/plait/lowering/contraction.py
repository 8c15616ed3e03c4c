"""The one form to which matrix products and convolutions are lowered."""

import math
from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple

import numpy as np

from plait import ops
from plait.ir import dtypes, sizes
from plait.ir.dtypes import Array
from plait.ir.graph import Attrs, Node, TensorType
from plait.ir.sizes import Size
from plait.ops import Tensor
from plait.ops.elementwise import Elementwise
from plait.ops.primitive import FLOAT, NUMBER, Accuracy, Primitive
from plait.ops.shapes import TRANSPOSE
from plait.ops.tracing import apply
from plait.passes.engine import producer


class Dot(Enum):
    """What one step of a contraction's depth multiplies."""

    #: One element by another of the same type.
    PLAIN = "plain"
    #: A word of four unsigned bytes, which may have been widened to 16 bits each, by one of four signed bytes.
    INT8 = "int8"
    #: A word of two bfloat16 by another, summed in float32.
    BFLOAT16 = "bfloat16"
    #: The same, but the first are two float32 elements, which are rounded as they are read.
    ROUNDING = "rounding"


class Contract(Primitive):
    """[*batch, *rows, *depth] by packed [*batch, panel, *depth, lane] gives [*batch, *rows, columns].

    `batch` and `depth` count axes. A batch axis of the packed operand may have length 1, and is then shared.
    Under `ROUNDING` that operand has one axis of depth, which pairs the steps of all of the first's in order.
    With `skips_padding` it is finite, so a kernel may leave out its products with the first operand's padding.
    """

    kinds = NUMBER
    accuracy = Accuracy.ROUNDING

    def infer(
        self, a: TensorType, packed: TensorType, *, batch: int, depth: int, columns: Size, dot: Dot, **_: bool
    ) -> TensorType:
        self.check_kind(*([a, packed] if dot is Dot.PLAIN else [packed]))
        summed = a.shape[a.ndim - depth :]
        if dot is Dot.ROUNDING:
            summed = (sizes.ceil_divide(sizes.product(summed), 2),)
        assert summed == packed.shape[batch + 1 : -1]
        dtype = packed.dtype if dot in (Dot.PLAIN, Dot.INT8) else dtypes.float32
        return TensorType(dtype, (*a.shape[: a.ndim - depth], columns))

    def reference(self, a: Array, packed: Array, *, batch: int, depth: int, columns: int, dot: Dot, **_: bool) -> Array:
        b = np.moveaxis(packed, batch, -2)
        b = b.reshape(*b.shape[:-2], b.shape[-2] * b.shape[-1])[..., :columns]
        if dot is Dot.INT8:
            a, b = _quarters(a, "u"), np.moveaxis(_quarters(b, "i"), -1, -2)
            depth += 1
        elif dot is Dot.BFLOAT16:
            a, b = _halves(a), np.moveaxis(_halves(b), -1, -2)
            depth += 1
        elif dot is Dot.ROUNDING:
            steps = a.shape[a.ndim - depth :]
            halves = np.ascontiguousarray(b.mT).view(np.uint16)[..., : math.prod(steps)]
            a, b = _widened(_bfloat16_bits(a)), _widened(halves).mT.reshape(*b.shape[:-2], *steps, columns)
        free, summed = range(a.ndim - depth), range(a.ndim - depth, a.ndim)
        product = np.einsum(a, [*free, *summed], b, [*range(batch), *summed, a.ndim], [*free, a.ndim], optimize=True)
        return np.asarray(product, a.dtype)

    def cost(self, operands: Sequence[TensorType], results: Sequence[TensorType], attrs: Attrs) -> Size:
        return {Dot.INT8: 8, Dot.BFLOAT16: 4}.get(attrs["dot"], 2) * operands[0].size * results[0].shape[-1]


class Words(Primitive):
    """The same memory, with the small integers along the last axis read as one of 32 or 64 bits."""

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(np.dtype(f"i{x.dtype.itemsize * x.shape[-1]}"), x.shape[:-1])

    def reference(self, x: Array) -> Array:
        return np.ascontiguousarray(x).view(f"i{x.itemsize * x.shape[-1]}")[..., 0]


class Bfloat16Bits(Elementwise):
    """The bits of the bfloat16 nearest to a float32."""

    def infer(self, x: TensorType) -> TensorType:  # type: ignore[override]
        assert x.dtype == dtypes.float32
        return TensorType(dtypes.uint16, x.shape)

    def reference(self, x: Array) -> Array:  # type: ignore[override]
        return _bfloat16_bits(x)


def _bfloat16_bits(x: Array) -> Array:
    bits = x.view(np.uint32)
    nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return np.where(np.isnan(x), np.uint16(0x7FC0), nearest_even.astype(np.uint16))


def _widened(bits: Array) -> Array:
    return (bits.astype(np.uint32) << 16).view(np.float32)


CONTRACT, WORDS = Contract("contract", registered=False), Words("words", registered=False)
BFLOAT16_BITS = Bfloat16Bits("bfloat16_bits", 1, FLOAT, _bfloat16_bits, registered=False)


def _quarters(words: Array, kind: str) -> Array:
    return np.ascontiguousarray(words[..., None]).view(f"{kind}{words.itemsize // 4}").astype(np.int32)


def _halves(words: Array) -> Array:
    return _widened(np.ascontiguousarray(words[..., None]).view(np.uint16))


def words(x: Tensor, axis: int, each: int = 4) -> Tensor:
    """Small integers in groups along an axis, counted from the end, which is padded with zeros."""
    axis, count = x.ndim + axis, sizes.ceil_divide(x.shape[axis], each)
    padded = ops.pad(x, {axis: ops.Padding(0, each * count - x.shape[axis])})
    grouped = ops.reshape(padded, (*x.shape[:axis], count, each, *x.shape[axis + 1 :]))
    return apply(WORDS, ops.moveaxis(grouped, axis + 1, -1))


def bfloat16_pairs(x: Tensor, axis: int) -> Tensor:
    """Float32 elements as words of two bfloat16 along an axis, counted from the end, which is padded with zeros."""
    axis, count = x.ndim + axis, sizes.ceil_divide(x.shape[axis], 2)
    turned = producer(x, TRANSPOSE)
    if turned and turned.attrs["order"][axis] == x.ndim - 1:
        # The axis lies along memory, as the depth of attention's keys does, so pairs are words already.
        return ops.permute_dims(bfloat16_pairs(turned.operands[0], -1), turned.attrs["order"])
    if axis == x.ndim - 1:
        return words(BFLOAT16_BITS(x), -1, 2)
    even = ops.pad(x, {axis: ops.Padding(0, 2 * count - x.shape[axis])})
    low, high = (
        BFLOAT16_BITS(ops.strided_slice(even, {axis: ops.Span(i, count, 2)})).astype(dtypes.int32) for i in (0, 1)
    )
    return low | (high << 16)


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


def contract(
    a: Tensor, b: Tensor, batch: int, panel_width: Size, dot: Dot = Dot.PLAIN, *, skips_padding: bool = False
) -> Tensor:
    """[*batch, *rows, *depth] by [*batch, *depth, columns].

    Packing `b` is ordinary graph: it folds away if `b` is constant, and is one kernel otherwise.
    """
    depth, columns = b.ndim - batch - 1, b.shape[-1]
    if dot is Dot.ROUNDING:
        b = bfloat16_pairs(ops.reshape(b, (*b.shape[:batch], sizes.product(b.shape[batch:-1]), columns)), -2)
    panels = 1 if panel_width == columns else sizes.ceil_divide(columns, panel_width)
    padded = ops.pad(b, {b.ndim - 1: ops.Padding(0, panels * panel_width - columns)})
    packed = ops.moveaxis(ops.reshape(padded, (*b.shape[:-1], panels, panel_width)), -2, batch)
    return apply(CONTRACT, a, packed, batch=batch, depth=depth, columns=columns, dot=dot, skips_padding=skips_padding)
