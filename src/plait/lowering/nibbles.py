"""What depends on only four bits of each lane has 16 values, which one register holds and one instruction picks from.

That is how weights of four bits are decoded: a block's offset and scale are applied to the table, and not to each code.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from plait import ops
from plait.kernel.target import Target
from plait.kernel.values import F32, U32, Value
from plait.lowering.scalar_code import CODE, register_type
from plait.lowering.scalars import Apply, Literal, Program, Scalar

_ENTRIES = 16


def may_look_up(program: Program, target: Target) -> bool:
    return target.lanes == _ENTRIES and ops.bitwise_and in program.operators


class _Table(NamedTuple):
    #: Only the lowest four bits count.
    codes: Value
    entries: Value


class Tables:
    """Those of one point, given how it finds the value of a scalar, and applies an operator."""

    def __init__(self, value: Callable[[Scalar], Value], apply: Callable[[Apply, Sequence[Value]], Value]) -> None:
        self._value, self._apply = value, apply
        self._found: dict[Scalar, _Table | None] = {}

    def look_up(self, scalar: Apply) -> Value | None:
        if register_type(scalar.dtype) != F32 or (table := self._table(scalar)) is None:
            return None
        function, type = table.codes.function, table.entries.type
        return function.call_external("llvm.x86.avx512.permvar.sf.512", type, table.entries, table.codes)

    def _table(self, scalar: Scalar) -> _Table | None:
        if scalar not in self._found:
            self._found[scalar] = self._make(scalar) if isinstance(scalar, Apply) else None
        return self._found[scalar]

    def _make(self, scalar: Apply) -> _Table | None:
        if scalar.op is ops.bitwise_and and isinstance(mask := scalar.operands[1], Literal) and mask.number == 15:
            if self._value(scalar).lanes != _ENTRIES:
                return None
            index = self._index(scalar.operands[0])
            return _Table(index, index.function.lane_numbers(_ENTRIES, register_type(scalar.dtype)))
        tables = {operand: table for operand in scalar.operands if (table := self._table(operand))}
        if len(tables) != 1 or any(self._value(x).lanes > 1 for x in scalar.operands if x not in tables):
            return None
        (table,) = tables.values()
        operands = [table.entries if x in tables else self._value(x) for x in scalar.operands]
        return _Table(table.codes, self._apply(scalar, operands))

    def _index(self, bits: Scalar) -> Value:
        """A byte is widened before it is shifted, so that its two halves share the widening."""
        if isinstance(bits, Apply) and bits.op is ops.bitwise_right_shift and bits.dtype.name == "uint8":
            return CODE[bits.op](*(self._value(x).to(U32) for x in bits.operands))
        return self._value(bits).to(U32)
