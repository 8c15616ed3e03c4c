"""Kernels whose threads share nothing: each takes one element, or one line."""

from collections.abc import Callable

from plait.backends.cuda.kernels.kernel import STATUS, Kernel
from plait.ir.graph import Node
from plait.ir.sizes import Size, Symbol
from plait.kernel import memory
from plait.kernel.values import I64, select
from plait.lowering import scans_and_sorts
from plait.lowering.evaluation import Operands, Point
from plait.lowering.indexing import Index, any_index, loops_of, place_in
from plait.lowering.nests import Nest
from plait.lowering.scalars import Program, Scalar
from plait.ops.gathering import least_index


def _store_each(kernel: Kernel, program: Program, index: Index, scalar: Scalar, offset: Size) -> None:
    with kernel.points(Nest(loops_of(index), [offset, *program.expressions(scalar)])) as at:
        point = Point(kernel.operands(program), at)
        point.store(point.value(scalar), kernel[-1], offset, scalar.dtype)


def pointwise(kernel: Kernel, program: Program) -> None:
    _store_each(kernel, program, program.space, *program.result())


def piece(kernel: Kernel, program: Program, piece: int) -> None:
    concat = program.output.node
    index = any_index(concat.operands[piece].type.shape)
    _store_each(kernel, program, index, program.at(concat.operands[piece], index), place_in(concat, piece, index))


def operand(kernel: Kernel, program: Program) -> None:
    """Brings the operand of a scatter into the result."""
    scalar, offset = program.first_operand()
    if (buffer := program.copied_from(scalar, offset)) is not None:
        with kernel.function.when(kernel[buffer].eq(kernel[-1])):
            kernel.function.return_()
    _store_each(kernel, program, program.space, scalar, offset)


def scatter(kernel: Kernel, program: Program) -> None:
    """Atomics would spread a line over threads too, but then the result would depend on their order."""

    def write(operands: Operands, found: scans_and_sorts.Lines, at: dict[Symbol, Size]) -> None:
        with kernel.arithmetic.loop(0, found.length) as step:
            scans_and_sorts.scatter(operands, found, at | found.along(step))

    by_line(kernel, program, write)


def by_line(
    kernel: Kernel, program: Program, write: Callable[[Operands, scans_and_sorts.Lines, dict[Symbol, Size]], None]
) -> None:
    found = scans_and_sorts.lines_of(program)
    with kernel.points(Nest(found.across, found.expressions)) as at:
        write(kernel.operands(program), found, at)


def check_index(kernel: Kernel, node: Node) -> None:
    loop, arithmetic = Symbol("i", node.result.type.size), kernel.arithmetic
    with kernel.points(Nest([loop], [loop])) as at:
        index = memory.load(I64, arithmetic.address(kernel[0], at[loop], 8))
        least, length = map(arithmetic.value, (least_index(**node.attrs), node.attrs["length"]))
        with kernel.function.when((index < least) | (index >= length)):
            memory.atomic_lower(kernel.argument(STATUS), arithmetic.value(at[loop]))
        memory.store(select(index < 0, index + length, index), arithmetic.address(kernel[1], at[loop], 8))


def compact(kernel: Kernel, node: Node) -> None:
    with kernel.points(Nest([], [])):
        scans_and_sorts.compact(kernel.arithmetic, node, kernel[0], kernel[1])
