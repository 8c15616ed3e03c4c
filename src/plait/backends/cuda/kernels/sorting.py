"""Sorting a line by one thread, with no memory but the result."""

from plait.ir.sizes import Size, Symbol
from plait.kernel import memory
from plait.kernel.function import Variable
from plait.kernel.values import I64, Value, select
from plait.lowering.evaluation import Operands, Point
from plait.lowering.scans_and_sorts import Lines


def heap_sort(operands: Operands, lines: Lines, at: dict[Symbol, Size]) -> None:
    """The result is a heap of the positions that come first so far, with the last of them on top."""
    arithmetic, node = operands.arithmetic, operands.program.output.node
    function = arithmetic.function
    length, kept = map(arithmetic.value, (lines.length, node.result.type.shape[lines.axis]))

    def point(position: Value) -> Point:
        return Point(operands, at | lines.along(arithmetic.name(position)))

    def slot(position: Value) -> Value:
        return arithmetic.address(operands.buffers[-1], point(position).resolve(lines.offset), 8)

    def precedes(first: Value, second: Value) -> Value:
        a, b = (point(position).value(lines.element) for position in (first, second))
        low, high = (b, a) if node.attrs["descending"] else (a, b)
        return select(a.eq(b) | (a.ne(a) & b.ne(b)), first < second, (low < high) | high.ne(high))

    def sink(position: Value, start: Value, end: Value) -> None:
        hole = Variable(start)
        with function.forever() as leave_if:
            left = hole.get() * 2 + 1
            leave_if(left >= end)
            right = select(left + 1 < end, left + 1, left)
            child = select(precedes(memory.load(I64, slot(left)), memory.load(I64, slot(right))), right, left)
            rising = memory.load(I64, slot(child))
            leave_if(precedes(rising, position))
            memory.store(rising, slot(hole.get()))
            hole.set(child)
        memory.store(position, slot(hole.get()))

    top = function.index(0)
    with function.loop(0, kept) as step:
        sink(kept - 1 - step, kept - 1 - step, kept)
    with function.when(kept > 0), function.loop(kept, length) as position:
        is_better = precedes(position, memory.load(I64, slot(top)))
        with function.when(is_better):
            sink(position, top, kept)
    with function.loop(1, kept) as step:
        displaced = memory.load(I64, slot(kept - step))
        memory.store(memory.load(I64, slot(top)), slot(kept - step))
        sink(displaced, top, kept - step)
