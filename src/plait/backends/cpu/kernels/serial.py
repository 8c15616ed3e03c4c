"""Kernels that are one short task on one thread."""

from collections.abc import Callable

from plait.backends.cpu.kernels.kernel import Kernel
from plait.ir.graph import Node, Operator
from plait.kernel import memory
from plait.kernel.values import I32, I64, select
from plait.lowering.scans_and_sorts import compact
from plait.ops.entropy import ENTROPY
from plait.ops.gathering import CHECK_INDEX, COMPACT, least_index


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
