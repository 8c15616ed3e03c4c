"""Kernels that work in order: along one axis, with threads and vectors over the others, or as one short task."""

from collections.abc import Callable

from plait.backends.cpu.kernels.grid import Grid, cycles_per_vector, vector_width
from plait.backends.cpu.kernels.kernel import Kernel
from plait.ir.graph import Node, Operator
from plait.kernel import memory
from plait.kernel.values import I32, I64, select
from plait.lowering.evaluation import Operands
from plait.lowering.indexing import extent, loops_of
from plait.lowering.nests import Nest
from plait.lowering.scalars import Program
from plait.lowering.scans_and_sorts import Lines, compact, cumulative_sum, lines_of, scatter
from plait.ops.entropy import ENTROPY
from plait.ops.gathering import CHECK_INDEX, COMPACT, least_index


def _grid(kernel: Kernel, lines: Lines) -> Grid:
    """Vectors run across the lines if those lie side by side."""
    nest = Nest(lines.across, lines.expressions, kernel.target.lanes)
    if loops_of(lines.index[lines.axis + 1 :]):
        return Grid(nest, vector_width(nest.loops[-1], kernel.target.lanes), nest.loops[-1])
    return Grid(nest, 1, None)


def write_scatter(kernel: Kernel, program: Program) -> None:
    lines, operands = lines_of(program), Operands(program, kernel.arithmetic, kernel.buffers)
    grid = _grid(kernel, lines)
    with (
        grid.patches(kernel, cycles_per_vector(program, lines.element) + 8, terms=lines.length) as patch,
        kernel.arithmetic.loop(*patch.rows) as row,
        kernel.arithmetic.loop(0, lines.length) as step,
    ):
        for (vector,) in kernel.vectors(patch.vectors, extent(grid.column), grid.width):
            scatter(operands, lines, grid.at(patch, row, vector.position) | lines.along(step), vector.lanes)


def write_cumulative_sum(kernel: Kernel, program: Program) -> None:
    lines, operands = lines_of(program), Operands(program, kernel.arithmetic, kernel.buffers)
    grid = _grid(kernel, lines)
    with (
        grid.patches(kernel, cycles_per_vector(program, lines.element) + 4, terms=lines.length) as patch,
        kernel.arithmetic.loop(*patch.rows) as row,
    ):
        for (vector,) in kernel.vectors(patch.vectors, extent(grid.column), grid.width):
            cumulative_sum(operands, lines, grid.at(patch, row, vector.position), vector.lanes)


def _check_index(kernel: Kernel, node: Node) -> None:
    function, (source, result) = kernel.function, kernel.buffers
    least, length = map(kernel.arithmetic.value, (least_index(**node.attrs), node.attrs["length"]))
    with function.loop(0, kernel.arithmetic.value(node.result.type.size)) as position:
        index = memory.load(I64, source.offset(position, 8))
        with function.when((index < least) | (index >= length)):
            kernel.fail(index)
        memory.store(select(index < 0, index + length, index), result.offset(position, 8))


def _compact(kernel: Kernel, node: Node) -> None:
    compact(kernel.arithmetic, node, *kernel.buffers)


def _entropy(kernel: Kernel, node: Node) -> None:
    kernel.function.call_external("getentropy", I32, kernel.buffers[0], kernel.function.index(8))


WRITERS: dict[Operator, Callable[..., None]] = {CHECK_INDEX: _check_index, COMPACT: _compact, ENTROPY: _entropy}
