"""The kernels of a plan's steps, each written once, and what the driver needs to launch them."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from plait.backends.cpu import kernels
from plait.backends.cpu.kernels.kernel import PARAMETERS, Kernel
from plait.ir import sizes
from plait.ir.graph import all_symbols, structure
from plait.ir.sizes import Size, Symbol
from plait.kernel.function import Module
from plait.kernel.values import I32
from plait.lowering.planning import Plan, Step


class Launch(NamedTuple):
    kernel: str
    tasks: Size
    cycles: Size
    can_fail: bool
    #: The words of the frame that hold the kernel's buffers, and then its symbols.
    words: Sequence[int] = ()


class Kernels:
    def __init__(self, module: Module, plan: Plan, threads: Size) -> None:
        self._module, self._plan, self._threads = module, plan, threads
        self._written: dict[Hashable, list[Launch]] = {}
        self._stand_ins: list[Symbol] = []

    @property
    def count(self) -> int:
        return sum(map(len, self._written.values()))

    def launches(self, steps: Sequence[Step]) -> list[Launch]:
        """Those of one step, or of several that are fused horizontally."""
        launches = [launch for step in steps for launch in self._of_step(step)]
        is_fusable = len(steps) > 1 and len({launch.tasks for launch in launches}) == 1
        return [self._fused(launches)] if is_fusable else launches

    def _of_step(self, step: Step) -> list[Launch]:
        body, buffers = step.node.attrs["body"], [*step.operands, *step.results, *step.spares]
        symbols = sizes.in_order(all_symbols(step.node).union(*(sizes.symbols_in(t.shape) for t in body.input_types)))
        # Kernels get symbols by position, so those that differ only in their symbols are the same.
        self._stand_ins += (Symbol("size") for _ in symbols[len(self._stand_ins) :])
        stand_ins = dict(zip(symbols, self._stand_ins, strict=False))
        if (key := structure(body, stand_ins)) not in self._written:
            self._written[key] = [self._write(write, len(buffers), stand_ins) for write in kernels.writers(step.node)]
        actual = {stand_in: symbol for symbol, stand_in in stand_ins.items()}
        words = [*buffers, *(self._plan.symbols[symbol] for symbol in symbols)]
        return [_renamed(launch, actual)._replace(words=words) for launch in self._written[key]]

    def _write(self, write: Callable[[Kernel], None], buffers: int, stand_ins: Mapping[Symbol, Symbol]) -> Launch:
        with self._module.function("kernel", PARAMETERS) as function:
            kernel = Kernel(function, buffers, list(stand_ins), self._threads)
            write(kernel)
        return _renamed(Launch(function.name, kernel.task_count, kernel.cycles, kernel.can_fail), stand_ins)

    def _fused(self, launches: Sequence[Launch]) -> Launch:
        """Kernels that read in order cut equal sizes into the same tasks, so each task can do them all in turn."""
        starts = accumulate((len(launch.words) for launch in launches), initial=0)
        with self._module.function("sweep", PARAMETERS) as function:
            frame, table, first, last, thread = function.parameters
            with function.loop(first, last) as task:
                for launch, start in zip(launches, starts, strict=False):
                    function.run(launch.kernel, frame, table.offset(start, I32.bits // 8), task, task + 1, thread)
        cycles, words = sizes.total(x.cycles for x in launches), [word for x in launches for word in x.words]
        return Launch(function.name, launches[0].tasks, cycles, can_fail=False, words=words)


def _renamed(launch: Launch, names: Mapping[Symbol, Symbol]) -> Launch:
    return launch._replace(tasks=sizes.substitute(launch.tasks, names), cycles=sizes.substitute(launch.cycles, names))
