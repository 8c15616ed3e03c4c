"""Reductions, matrix products, running totals and sorting."""

import math

from plait.formats.onnx.export.steps import Wire
from plait.formats.onnx.export.table import writes
from plait.formats.onnx.export.writer import Writer
from plait.ir import dtypes
from plait.ir.graph import Node
from plait.ir.sizes import Size
from plait.ops.axes import touched

_TOP_BIT = 1 << 63

writes("matmul")(lambda w, node, a, b: w.op("MatMul", a, b))
writes("cumulative_sum")(lambda w, node, x: w.op("CumSum", x, after=[w.scalar(*touched(node.attrs["axes"]))]))


def _order_kept(w: Writer, x: Wire) -> Wire:
    """uint64 is carried as int64, which has the same order once the top bit is flipped. This undoes itself."""
    return w.op("BitwiseXor", x, _TOP_BIT) if x.dtype == dtypes.uint64 else x


@writes("sum", "prod")
def total(w: Writer, node: Node, x: Wire) -> Wire:
    return w.op(f"Reduce{node.op.name.capitalize()}", x, after=[w.vector(touched(node.attrs["axes"]))])


@writes("max", "min")
def extreme(w: Writer, node: Node, x: Wire) -> Wire:
    result = total(w, node, w.cast(x, dtypes.uint8) if x.dtype == dtypes.bool_ else _order_kept(w, x))
    return _order_kept(w, w.cast(result, x.dtype))


@writes("mean", "logsumexp")
def float_reduction(w: Writer, node: Node, x: Wire) -> Wire:
    op_type = "ReduceMean" if node.op.name == "mean" else "ReduceLogSumExp"
    return w.op(op_type, x, after=[w.vector(node.attrs["axes"])]) if node.attrs["axes"] else x


@writes("softmax", "log_softmax")
def softmax(w: Writer, node: Node, x: Wire) -> Wire | None:
    # Before opset 13, these act on all the axes from the given one on.
    if len(node.attrs["axes"]) != 1 or (w.opset < 13 and node.attrs["axes"] != (node.types[0].ndim - 1,)):
        return None
    return w.op("Softmax" if node.op.name == "softmax" else "LogSoftmax", x, axis=node.attrs["axes"][0])


@writes("standardize")
def standardize(w: Writer, node: Node, x: Wire) -> Wire | None:
    """LayerNormalization takes only the last axes, and computes in float32."""
    shape, axes = node.types[0].shape, sorted(node.attrs["axes"])
    if not axes or axes != list(range(axes[0], len(shape))) or x.dtype == dtypes.float64 or w.opset < 17:
        return None
    ones = w.op("Expand", w.wire(1, x.dtype), after=[w.vector(shape[axes[0] :])])
    return w.op("LayerNormalization", x, ones, axis=axes[0], epsilon=float(node.attrs["epsilon"]))


@writes("argsort")
def argsort(w: Writer, node: Node, x: Wire) -> Wire:
    (axis,), descending = touched(node.attrs["axes"]), node.attrs["descending"]

    def first(keys: Wire, count: Size) -> Wire:
        keys = w.carried("TopK", keys)
        types = [keys.dtype, dtypes.int64]
        return w.step("TopK", [keys, w.vector([count])], types, axis=axis, largest=int(descending))[1]

    if not dtypes.is_float(x.dtype):
        return first(_order_kept(w, x), node.types[0].shape[axis])
    # TopK gives NaN no place. So it is sorted as infinity, and a second pass moves it past the real ones.
    real = w.op("Equal", x, x)
    order = first(w.where(real, x, math.inf), node.operands[0].type.shape[axis])
    is_nan = w.plain("GatherElements", w.op("Not", real), order, axis=axis)
    return w.plain("GatherElements", order, first(is_nan, node.types[0].shape[axis]), axis=axis)
