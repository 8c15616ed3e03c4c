"""Collects the steps of one ONNX graph. Equal steps are written once, and sizes become arithmetic on shapes.

The standard leaves some element types out of each operator, and runtimes leave out more. So an operator is written in
its `carrier`, a type that onnxruntime has too, between two casts if need be.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Hashable, Sequence
from functools import partial, reduce
from itertools import groupby
from typing import Any

import numpy as np

from plait.formats.onnx.export.biases import with_biases
from plait.formats.onnx.export.steps import Body, Step, Wire, pruned
from plait.formats.source.element_types import element_code
from plait.ir import dtypes, sizes
from plait.ir.dtypes import Array, DType, bool_, float16, float32, float64, int8, int32, int64, uint8, uint32, uint64
from plait.ir.graph import Origin, Payload, TensorType, bare_symbols
from plait.ir.sizes import Expr, Maximum, Quotient, Shape, Size, Symbol

_FLOATS = frozenset({float16, float32, float64})
_INTEGERS = frozenset(filter(dtypes.is_integer, dtypes.NATIVE))
_COMMON = _FLOATS | {int32, int64}
_GROUPS = {
    "Atan Ceil Conv ConvTranspose Cos Erf Exp Floor Log Mod Round Sin Sqrt Tanh": _FLOATS,
    "AveragePool Gelu LayerNormalization LogSoftmax MaxPool Relu Sigmoid Softmax Softplus": _FLOATS,
    "ReduceLogSumExp ReduceMean": _FLOATS,
    "CumSum MatMul Pow ReduceMax ReduceMin ReduceProd ReduceSum TopK": _COMMON,
    "Neg": _COMMON | {int8},
    "Where": _COMMON | {uint8},
    "Max Min": _COMMON | {uint32, uint64},
    "Pad": _COMMON | {int8, uint8, uint32, uint64},
    "Abs Add Div Less LessOrEqual Mul Sub": _FLOATS | _INTEGERS,
    "Equal Expand": _FLOATS | _INTEGERS | {bool_},
    "ScatterElements": _INTEGERS | {float32, float64},
    "BitShift": frozenset({uint8, uint32, uint64}),
}
_TYPES = {op_type: types for group, types in _GROUPS.items() for op_type in group.split()}
_PREDICATES = frozenset({"Equal", "Less", "LessOrEqual"})


def carrier(op_type: str, dtype: DType) -> DType:
    """The type in which to write an operator on `dtype`. It holds every value, but for uint64 only the bits."""
    types = _TYPES.get(op_type)
    if types is None or dtype in types:
        return dtype
    if dtypes.is_float(dtype):
        return float32
    return next((wide for wide in (uint8, int32, uint32) if wide in types and np.can_cast(dtype, wide)), int64)


class Writer:
    """The writer of a subgraph sees what its `parent` has written, but not the other way round."""

    def __init__(self, parent: Writer | None = None, *, opset: int = 0) -> None:
        #: A composite is written as its definition where this opset has no operator for it.
        self.opset: int = parent.opset if parent else opset
        self.origin: Origin | None = parent.origin if parent else None
        #: For a wire that only repeats a smaller one, that one and its shape, with a 1 where it is repeated.
        self.repeats: dict[Wire, tuple[Wire, Shape]] = parent.repeats if parent else {}
        self._constants: dict[Payload, Wire] = parent._constants if parent else {}
        self._written: ChainMap[Hashable, Wire] = parent._written.new_child() if parent else ChainMap()
        self._sizes: ChainMap[Size, Wire] = parent._sizes.new_child() if parent else ChainMap()
        self._steps: list[Step] = []

    def step(self, op_type: str, inputs: Sequence[Wire | None], results: Sequence[DType], **attrs: Any) -> list[Wire]:
        """Writes a node just as it is given."""
        outputs = [Wire(dtype) for dtype in results]
        self._steps.append(Step(op_type, tuple(inputs), tuple(outputs), attrs, self.origin))
        return outputs

    def plain(self, op_type: str, *inputs: Wire, dtype: DType | None = None, **attrs: Hashable) -> Wire:
        """A node with one result, which has the type of the first input unless `dtype` is given."""
        key = (op_type, inputs, *attrs.items())
        if key not in self._written:
            (self._written[key],) = self.step(op_type, inputs, [dtype or inputs[0].dtype], **attrs)
        return self._written[key]

    def op(
        self, op_type: str, *values: Wire | float, before: Sequence[Wire] = (), after: Sequence[Wire] = (), **attrs: Any
    ) -> Wire:
        """An operator on values of one type, in its carrier. `before` and `after` are inputs of other types."""
        dtype = next(value.dtype for value in values if isinstance(value, Wire))
        wide = carrier(op_type, dtype)
        wires = [self.cast(self.wire(value, dtype), wide) for value in values]
        if op_type in _PREDICATES:
            return self.plain(op_type, *wires, dtype=dtypes.bool_)
        return self.cast(self.plain(op_type, *before, *wires, *after, dtype=wide, **attrs), dtype)

    def carried(self, op_type: str, x: Wire) -> Wire:
        return self.cast(x, carrier(op_type, x.dtype))

    def where(self, condition: Wire, a: Wire | float, b: Wire | float) -> Wire:
        return self.op("Where", a, b, before=[condition])

    def cast(self, x: Wire, dtype: DType) -> Wire:
        return x if x.dtype == dtype else self.plain("Cast", x, dtype=dtype, to=element_code(dtype))

    def constant(self, array: Array) -> Wire:
        return self._constants.setdefault(Payload(array), Wire(array.dtype, array))

    def wire(self, value: Wire | float, dtype: DType) -> Wire:
        return value if isinstance(value, Wire) else self.constant(np.array(value, dtype))

    def reshape(self, x: Wire, shape: Sequence[Size]) -> Wire:
        return self.plain("Reshape", x, self.vector(shape), allowzero=1)

    def expand(self, x: Wire, old: Shape, new: Shape) -> Wire:
        """Broadcasts `x`, whose shape is `old` but for leading ones."""
        if old == new:
            return x
        result = self.op("Expand", x, after=[self.vector(new)])
        self.repeats[result] = x, old
        return result

    def bind(self, symbol: Symbol, scalar: Wire) -> None:
        self._sizes[symbol] = self.reshape(scalar, [1])

    def read_sizes(self, wires: Sequence[Wire], types: Sequence[TensorType]) -> None:
        """Gives the symbols in `types` that have no value yet the sizes that `wires` turn out to have."""
        for symbol, (position, axis) in bare_symbols(types).items():
            if symbol not in self._sizes:
                self._sizes[symbol] = self.plain("Shape", wires[position], dtype=dtypes.int64, start=axis, end=axis + 1)

    def scalar(self, size: Size) -> Wire:
        return self.reshape(self._size(size), []) if isinstance(size, Expr) else self.wire(size, dtypes.int64)

    def vector(self, items: Sequence[Size]) -> Wire:
        """Sizes as an int64 vector."""
        if not any(isinstance(size, Expr) for size in items):
            return self.constant(np.array(items, dtypes.int64))
        pieces: list[Wire] = []
        for symbolic, run in groupby(items, lambda size: isinstance(size, Expr)):
            part = list(run)
            pieces.extend(map(self._size, part) if symbolic else [self.vector(part)])
        return pieces[0] if len(pieces) == 1 else self.plain("Concat", *pieces, axis=0)

    def _size(self, size: Size) -> Wire:
        """One size, as a vector of one element."""
        if not isinstance(size, Expr):
            return self.vector([size])
        if size not in self._sizes:
            self._sizes[size] = self._computed(size)
        return self._sizes[size]

    def _computed(self, size: Expr) -> Wire:
        assert not isinstance(size, Symbol), f"nothing binds {size}"
        if isinstance(size, Maximum):
            return self.plain("Max", *map(self._size, size.choices))
        if isinstance(size, Quotient):
            return self._quotient(size.numerator, size.divisor)
        terms = []
        for atoms, coefficient in size.terms.items():
            factors: Sequence[Size] = atoms if atoms and coefficient == 1 else [*atoms, coefficient]
            terms.append(reduce(partial(self.plain, "Mul"), map(self._size, factors)))
        return reduce(partial(self.plain, "Add"), terms)

    def _quotient(self, numerator: Size, divisor: Size) -> Wire:
        """Sizes round down, and give 0 for a divisor of 0. ONNX's Div rounds towards zero, and fails there."""
        safe = sizes.maximum(divisor, 1)
        result = self.plain("Div", self._size(sizes.maximum(numerator, 0)), self._size(safe))
        if not sizes.never_negative(numerator):
            below = self._size(sizes.maximum(-numerator, 0) + safe - 1)
            result = self.plain("Sub", result, self.plain("Div", below, self._size(safe)))
        return result if safe == divisor else self.plain("Mul", result, self._size(sizes.minimum(divisor, 1)))

    def finish(self, inputs: dict[Wire, TensorType], results: Sequence[Wire], types: Sequence[TensorType]) -> Body:
        """The graph. Each of its outputs is made by one of its own steps, and is no other output too."""
        free = {wire for step in self._steps for wire in step.outputs}
        outputs = {}
        for wire, type in zip(results, types, strict=True):
            outputs[wire if wire in free else self.step("Identity", [wire], [wire.dtype])[0]] = type
            free.discard(wire)
        return pruned(inputs, with_biases(self._steps, outputs), outputs)
