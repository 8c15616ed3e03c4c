"""Scatters, scans and sorts along one line of an axis, in order. A back end only shares the lines out."""

from collections.abc import Sequence
from dataclasses import dataclass

from plait import ops
from plait.ir import dtypes
from plait.ir.graph import Node
from plait.ir.sizes import Size, Symbol
from plait.kernel import memory
from plait.kernel.function import Variable
from plait.kernel.values import F64, I64, U8, Value
from plait.lowering.arithmetic import Arithmetic
from plait.lowering.evaluation import Lanes, Operands, Point
from plait.lowering.indexing import Index, any_index, flatten, loops_of
from plait.lowering.scalar_code import CODE, register_type
from plait.lowering.scalars import Program, Scalar
from plait.ops.axes import replaced, touched
from plait.ops.ordered import SCATTER


@dataclass(frozen=True)
class Lines:
    """A scatter, a running total or a sort: the index of what it goes through, and where it writes."""

    index: Index
    axis: int
    length: Size
    element: Scalar
    offset: Size
    #: Every size that depends on the index.
    expressions: list[Size]

    @property
    def across(self) -> list[Symbol]:
        return loops_of(replaced(self.index, self.axis, 0))

    def along(self, step: Size) -> dict[Symbol, Size]:
        return dict.fromkeys(loops_of([self.index[self.axis]]), step)


def lines_of(program: Program) -> Lines:
    node = program.output.node
    (axis,), source, shape = touched(node.attrs["axes"]), node.operands[-1], node.result.type.shape
    place = index = any_index(source.type.shape)
    scalars = [program.at(source, index)]
    if node.op is SCATTER:
        place = replaced(index, axis, found := Symbol("found", shape[axis]))
        program.lookups[found] = program.at(node.operands[1], index)
        scalars.append(program.lookups[found])
    offset = flatten(place, shape)
    expressions = [offset, *(size for scalar in scalars for size in program.expressions(scalar))]
    return Lines(index, axis, source.type.shape[axis], scalars[0], offset, expressions)


def scatter(operands: Operands, lines: Lines, at: dict[Symbol, Size], lanes: Lanes | None = None) -> None:
    """Combines one update, which `at` locates along the line too, into a result that already holds the operand."""
    point, combine, dtype = (
        Point(operands, at, lanes),
        operands.program.output.node.attrs["combine"],
        lines.element.dtype,
    )
    value = point.value(lines.element)
    if combine != "set":
        value = CODE[getattr(ops, combine)](
            point.load(operands.buffers[-1], lines.offset, dtype, constant=False), value
        )
    point.store(value, operands.buffers[-1], lines.offset, dtype)


def cumulative_sum(operands: Operands, lines: Lines, at: dict[Symbol, Size]) -> None:
    cumulative_sums(operands, lines, [(at, None)])


def cumulative_sums(
    operands: Operands, lines: Lines, places: Sequence[tuple[dict[Symbol, Size], Lanes | None]]
) -> None:
    """Goes along several lines, or vectors of lines, in step."""
    arithmetic, dtype = operands.arithmetic, lines.element.dtype
    # In float32, a long sum would stop growing once its terms fell below its last place.
    wide = F64 if dtypes.is_float(dtype) else register_type(dtype)
    totals = [Variable(arithmetic.function.constant(wide.times(lanes.width if lanes else 1), 0)) for _, lanes in places]
    with arithmetic.loop(0, lines.length) as step:
        for (at, lanes), total in zip(places, totals, strict=True):
            point = Point(operands, at | lines.along(step), lanes)
            total.set(total.get() + point.value(lines.element).to(wide))
            point.store(total.get().to(register_type(dtype)), operands.buffers[-1], lines.offset, dtype)


def compact(arithmetic: Arithmetic, node: Node, mask: Value, result: Value) -> None:
    function = arithmetic.function
    count, found = arithmetic.value(node.attrs["count"]), Variable(function.index(0))
    with function.loop(0, arithmetic.value(node.operands[0].type.size)) as position:
        # Writing every position and keeping only some leaves the processor no branch to guess.
        with function.when(found.get() < count):
            memory.store(position, result.offset(found.get(), 8))
        found.set(found.get() + memory.load(U8, mask.offset(position)).ne(0).to(I64))
