"""Horizontal fusion: neighbouring steps that go through their elements together, a stretch at a time.

An optimiser's update has a result, and so a kernel, for each moment and for the weight. Swept together, they
read each operand from memory only once.
"""

from collections.abc import Iterable, Iterator

from plait.ir.sizes import Size
from plait.lowering.fusion import FUSED
from plait.lowering.planning import Step
from plait.lowering.scalars import Load, Program, is_pointwise


def fused_groups(steps: Iterable[Step]) -> Iterator[list[Step]]:
    """All the steps, in runs of one or more."""
    run: list[Step] = []
    for step in steps:
        if run and not _continues(run, step):
            yield run
            run = []
        run.append(step)
    if run:
        yield run


def _continues(run: list[Step], step: Step) -> bool:
    if not (_is_plain(step) and _is_plain(run[-1])) or _extent(step) != _extent(run[-1]):
        return False
    # A single number is read for every stretch, so its memory must not be handed on to a result.
    numbers = {
        word
        for earlier in run
        for word, x in zip(earlier.operands, earlier.node.operands, strict=True)
        if x.type.size == 1
    }
    return step.results[0] not in numbers and _reads_in_order(run[-1]) and _reads_in_order(step)


def _extent(step: Step) -> tuple[Size, int]:
    return step.node.result.type.size, step.node.result.type.dtype.itemsize


def _is_plain(step: Step) -> bool:
    return step.node.op is FUSED and is_pointwise(step.node.attrs["body"]) and step.node.result.type.size != 1


def _reads_in_order(step: Step) -> bool:
    """Whether each operand is a single number, or is read at the very bytes at which the result is written."""
    program, (size, itemsize) = Program(step.node.attrs["body"]), _extent(step)
    result, offset = program.result()
    for scalar in program.walk([result]):
        if isinstance(scalar, Load):
            type = step.node.operands[scalar.buffer].type
            in_order = (scalar.offset, type.size, type.dtype.itemsize) == (offset, size, itemsize)
            if scalar.guards or not (in_order or type.size == 1):
                return False
        elif scalar.expressions:
            return False
    return True
