"""Operators that move elements about, to positions that are fixed or that come from data."""

from plait import ops
from plait.formats.onnx.export.steps import Wire
from plait.formats.onnx.export.table import operand_types, write_as, writes
from plait.formats.onnx.export.writer import Writer
from plait.formats.source.element_types import element_code
from plait.ir import dtypes, sizes
from plait.ir.dtypes import Array
from plait.ir.graph import Node
from plait.ir.sizes import Shape, Size
from plait.ops import Padding, Span, Tensor
from plait.ops.axes import Axes, replaced, touched

_FIRST, _LAST = -(1 << 63), (1 << 63) - 1

writes("constant")(lambda w, node: w.constant(node.attrs["payload"].array))
writes("sizes")(lambda w, node: w.vector(node.attrs["elements"]))
writes("iota")(lambda w, node: iota(w, node.attrs["length"]))
# ONNX has no assertions, and no marks for differentiation.
writes("check")(lambda w, node: ())
writes("retype", "stop_gradient", "report_cotangent")(lambda w, node, x: x)
writes("transpose")(lambda w, node, x: w.plain("Transpose", x, perm=node.attrs["order"]))
writes("concat")(lambda w, node, *pieces: w.plain("Concat", *pieces, axis=touched(node.attrs["axes"])[0]))
_REDUCTIONS = {"set": "none", "add": "add", "multiply": "mul", "maximum": "max", "minimum": "min"}


@writes("entropy")
def _entropy(w: Writer, node: Node) -> Wire:
    double = element_code(dtypes.float64)
    (draw,) = w.step("RandomUniform", [], [dtypes.float64], dtype=double, high=2.0**53, shape=(1,))
    return w.reshape(w.cast(draw, dtypes.int64), ())


def iota(w: Writer, length: Size) -> Wire:
    return w.plain("Range", w.scalar(0), w.scalar(length), w.scalar(1))


@writes("bind_size")
def bind_size(w: Writer, node: Node, count: Wire) -> Wire:
    w.bind(node.attrs["symbol"], count)
    return w.expand(w.wire(False, dtypes.bool_), (1, 1), node.types[0].shape)


@writes("reshape")
def reshape(w: Writer, node: Node, x: Wire) -> Wire:
    old, new = node.operands[0].type.shape, node.attrs["shape"]
    result = w.reshape(x, new)
    if new == (1,) * (len(new) - len(old)) + old:
        w.repeats[result] = x, new
    return result


@writes("broadcast")
def broadcast(w: Writer, node: Node, x: Wire) -> Wire:
    source, shape = w.repeats.get(x, (x, node.operands[0].type.shape))
    return x if shape == node.types[0].shape else w.expand(source, shape, node.types[0].shape)


@writes("slice")
def cut(w: Writer, node: Node, x: Wire) -> Wire:
    """A backward span is taken forwards and then flipped: to ONNX, an end of -1 is the last element."""
    forwards: list[Shape] = []
    flips: list[Shape] = []
    for axis in touched(node.attrs["axes"]):
        (start, size, step), length = node.attrs["axes"][axis], node.operands[0].type.shape[axis]
        if step < 0:
            start, step = start + (size - 1) * step, -step
            flips.append((-1, _FIRST, axis, -1))
        if (start, size, step) != (0, length, 1):
            forwards.append((_bound(start, length), _bound(start + size * step, length), axis, step))
    for rows in (forwards, flips):
        if rows:
            x = w.plain("Slice", x, *(w.vector(column) for column in zip(*rows, strict=True)))
    return x


def _bound(position: Size, length: Size) -> Size:
    """A position at a fixed distance from the end is counted from there, which takes no arithmetic."""
    offset = position - length
    if isinstance(position, int) or not isinstance(offset, int):
        return position
    return offset if offset < 0 else _LAST


@writes("pad")
def pad(w: Writer, node: Node, x: Wire) -> Wire:
    axes, fill = node.attrs["axes"], node.attrs["fill"].array
    paddings = [entry or Padding() for entry in axes]
    if any(gap or not (sizes.never_negative(low) and sizes.never_negative(high)) for low, high, gap in paddings):
        return write_as(w, lambda x: _by_plain_pads(x, axes, fill), operand_types(node), x)
    amounts = w.vector([padding.low for padding in paddings] + [padding.high for padding in paddings])
    wide = w.carried("Pad", x)
    return w.cast(w.plain("Pad", wide, amounts, w.constant(fill.astype(wide.dtype))), x.dtype)


def _by_plain_pads(x: Tensor, axes: Axes, fill: Array) -> Tensor:
    """Padding with gaps or negative amounts, as padding without either, and slices."""
    for axis in touched(axes):
        low, _, gap = axes[axis]
        length = axes[axis].length(x.shape[axis])
        if gap:
            spaced = ops.pad(ops.expand_dims(x, axis + 1), {axis + 1: Padding(high=gap)}, fill)
            x = ops.reshape(spaced, (*x.shape[:axis], x.shape[axis] * (gap + 1), *x.shape[axis + 1 :]))
        high = length - low - x.shape[axis]
        x = ops.pad(x, {axis: Padding(sizes.maximum(low, 0), sizes.maximum(high, 0))}, fill)
        x = ops.strided_slice(x, {axis: Span(sizes.maximum(-low, 0), length)})
    return x


@writes("check_index")
def check_index(w: Writer, node: Node, indices: Wire) -> Wire:
    """Gather counts negative indices from the end, and refuses those outside the axis, just as plait does."""
    if node.attrs["labels"]:
        indices = w.where(w.op("Less", indices, 0), w.scalar(node.attrs["length"]), indices)
    return w.plain("Gather", iota(w, node.attrs["length"]), indices)


@writes("take")
def take(w: Writer, node: Node, x: Wire, indices: Wire) -> Wire:
    (axis,), whole = touched(node.attrs["axes"]), node.types[0].shape
    source, shape = w.repeats.get(indices, (indices, whole))
    if shape == replaced([1] * len(whole), axis, whole[axis]):
        return w.plain("Gather", x, w.reshape(source, [whole[axis]]), axis=axis)
    return w.plain("GatherElements", x, indices, axis=axis)


@writes("put")
def put(w: Writer, node: Node, x: Wire, indices: Wire, updates: Wire) -> Wire:
    op_type, (axis,) = "ScatterElements", touched(node.attrs["axes"])
    inputs = (w.carried(op_type, x), indices, w.carried(op_type, updates))
    return w.cast(w.plain(op_type, *inputs, axis=axis, reduction=_REDUCTIONS[node.attrs["combine"]]), x.dtype)


@writes("compact")
def compact(w: Writer, node: Node, mask: Wire) -> Wire:
    return w.reshape(w.plain("NonZero", mask, dtype=dtypes.int64), node.types[0].shape)
