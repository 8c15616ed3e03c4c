"""Quantised values. What onnxruntime has no kernel for is written as its definition."""

import numpy as np

from plait.formats.onnx.export.steps import Wire
from plait.formats.onnx.export.table import operand_types, writes
from plait.formats.onnx.export.writer import Writer
from plait.ir.dtypes import DType, float32, int8, int32, uint8
from plait.ir.graph import Node


def _unshared(zero: Wire) -> Wire:
    """To compute exactly, onnxruntime turns int8 weights into uint8, and fails if two share a zero point."""
    return Wire(zero.dtype, zero.array) if zero.dtype == int8 and zero.array is not None else zero


def _unsigned(w: Writer, codes: Wire) -> Wire:
    return w.cast(w.op("Add", w.cast(codes, int32), 128), uint8)


def _scaled(w: Writer, op_type: str, node: Node, x: Wire, scale: Wire, zero: Wire | None, codes: DType) -> Wire | None:
    """The zero point is always written: it gives the codes their type, and runtimes fuse nothing without it."""
    if scale.dtype != float32:
        return None
    if zero is None:
        shape = node.operands[1].type.shape
        static = node.operands[1].type.static_shape
        zero = w.expand(w.wire(0, codes), (), shape) if static is None else w.constant(np.zeros(static, codes))
    attrs = {} if node.attrs["axis"] is None else {"axis": node.attrs["axis"]}
    return w.plain(op_type, x, scale, _unshared(zero), dtype=node.types[0].dtype, **attrs)


@writes("quantize")
def quantize(w: Writer, node: Node, x: Wire, scale: Wire, zero: Wire | None = None) -> Wire | None:
    return _scaled(w, "QuantizeLinear", node, x, scale, zero, node.attrs["dtype"])


@writes("dequantize")
def dequantize(w: Writer, node: Node, codes: Wire, scale: Wire, zero: Wire | None = None) -> Wire | None:
    return _scaled(w, "DequantizeLinear", node, codes, scale, zero, codes.dtype)


@writes("quantize_dynamically")
def quantize_dynamically(w: Writer, node: Node, x: Wire) -> list[Wire] | None:
    return w.step("DynamicQuantizeLinear", [x], [uint8, float32, uint8]) if x.dtype == float32 else None


@writes("integer_matmul")
def integer_matmul(w: Writer, node: Node, a: Wire, b: Wire, a_zero: Wire, b_zero: Wire) -> Wire | None:
    *_, right, left_zero, right_zero = operand_types(node)
    by_column = right_zero.ndim == 1 and right.ndim == 2
    if (a.dtype, b.dtype) == (int8, uint8) or left_zero.ndim or (right_zero.ndim and not by_column):
        return None
    if (a.dtype, b.dtype) == (uint8, int8) and b.array is None:
        # Without VNNI onnxruntime saturates such products, and its setting against that mends only stored weights.
        b, b_zero = _unsigned(w, b), _unsigned(w, b_zero)
    return w.plain("MatMulInteger", a, b, a_zero, _unshared(b_zero), dtype=int32)
