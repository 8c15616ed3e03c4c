"""Operators whose positions come from data."""

from plait.formats.onnx.export.rules.shapes import iota
from plait.formats.onnx.export.steps import Wire
from plait.formats.onnx.export.table import writes
from plait.formats.onnx.export.writer import Writer
from plait.ir import dtypes
from plait.ir.graph import Node
from plait.ops.axes import replaced, touched

_REDUCTIONS = {"set": "none", "add": "add", "multiply": "mul", "maximum": "max", "minimum": "min"}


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
