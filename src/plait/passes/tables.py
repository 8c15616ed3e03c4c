"""A chain of element-wise operators from codes to codes has 256 possible results, which are computed beforehand."""

from typing import NamedTuple

import numpy as np

from plait import ops
from plait.ir import dtypes
from plait.ir.dtypes import Array
from plait.ir.graph import Node, Value
from plait.ops import Tensor
from plait.ops.elementwise import Elementwise
from plait.ops.interpreter import evaluate
from plait.ops.primitive import Accuracy, Primitive
from plait.ops.quantization import BYTES, DEQUANTIZE, QUANTIZE
from plait.ops.shapes import BROADCAST, RESHAPE
from plait.ops.sources import CONSTANT
from plait.passes.engine import Call

# In vector instructions, a lookup costs about this much. `benchmarks.tables` measures it.
_LOOKUP_COST = 20
_SCALING_COST = 4


class _Function(NamedTuple):
    """A tensor whose every element follows from the one at its place in `codes`."""

    #: None if all its elements are one number.
    codes: Value | None
    #: For each code, by its bits.
    results: Array
    cost: int = 0


def _every_code(value: Value) -> Array:
    return np.arange(256, dtype=dtypes.uint8).view(value.type.dtype)


def _is_elementwise(node: Node) -> bool:
    return isinstance(node.op, Elementwise) or (node.op in (QUANTIZE, DEQUANTIZE) and node.attrs["axis"] is None)


def _cost(node: Node) -> int:
    """What only approximates is always looked up, since two processors might round it differently."""
    if node.op in (QUANTIZE, DEQUANTIZE):
        return _SCALING_COST
    return 1 if isinstance(node.op, Primitive) and node.op.accuracy is Accuracy.EXACT else _LOOKUP_COST


class Tables:
    def __init__(self) -> None:
        self._functions: dict[Value, _Function | None] = {}

    def tabulate(self, call: Call) -> Tensor | None:
        """The codes themselves if the chain gives them back, and else a lookup, unless arithmetic is quicker."""
        trace = call.operands[0]._trace
        assert trace is not None
        function = self._function(result := trace.node(*call).result)
        if function is None or function.codes is None or function.codes == result:
            return None
        codes, results = trace.tensor(function.codes), function.results
        if results.dtype == codes.dtype and np.array_equal(results, _every_code(function.codes)):
            return codes
        if function.cost <= _LOOKUP_COST or codes.ndim == 0:
            return None
        # The codes keep their shape, so that transposes still pass.
        table = ops.broadcast_to(ops.constant(results), (*codes.shape[:-1], results.size))
        found = ops.gather(table, codes.astype(dtypes.uint8).astype(dtypes.int64), codes.ndim - 1)
        self._functions[trace.value(found)] = function
        return found

    def _function(self, value: Value) -> _Function | None:
        pending = [value]
        while pending:
            node = pending[-1].node
            passed = node.operands if _is_elementwise(node) or node.op in (BROADCAST, RESHAPE) else ()
            if pending[-1] in self._functions:
                pending.pop()
            elif unvisited := [operand for operand in passed if operand not in self._functions]:
                pending.extend(unvisited)
            else:
                last = pending.pop()
                own = _Function(last, _every_code(last)) if last.type.dtype in BYTES else None
                self._functions[last] = self._derived(node) or own
        return self._functions[value]

    def _derived(self, node: Node) -> _Function | None:
        if node.op is CONSTANT:
            array = node.attrs["payload"].array
            return _Function(None, array.reshape(())) if array.size == 1 else None
        if node.op in (BROADCAST, RESHAPE):
            source = self._functions[node.operands[0]]
            return source if source and source.codes is None else None
        if not _is_elementwise(node):
            return None
        operands = [function for value in node.operands if (function := self._functions[value])]
        sources = {function.codes for function in operands} - {None}
        if len(operands) < len(node.operands) or len(sources) > 1:
            return None
        arrays = [function.results for function in operands]
        if isinstance(node.op, Elementwise):
            arrays = list(np.broadcast_arrays(*arrays))
        (results,) = evaluate(node.op, arrays, node.attrs)
        cost = _cost(node) + sum(function.cost for function in operands) if sources else 0
        return _Function(next(iter(sources), None), results, cost)
