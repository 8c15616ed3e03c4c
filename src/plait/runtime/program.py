"""A program, and the dispatcher that has native code for each call of it.

Whoever runs a graph hands it over as a `Program`, so what is decided here or in a back end holds for all of them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import TypeAlias

from plait.backends.cpu.backend import CPU
from plait.backends.interface import Backend, Buffer, Entry, Executable
from plait.ir.assumptions import answered_by
from plait.ir.dtypes import Array
from plait.ir.graph import Graph, Updates, bare_symbols, with_sizes
from plait.ir.locks import fork_safe_lock
from plait.ir.sizes import Symbol
from plait.options import CompileOptions

Shapes: TypeAlias = Sequence[Sequence[int]]
#: Threads that need the same code wait for one compilation, rather than each make their own.
compiling = fork_safe_lock()


def backend_for(device: str) -> Backend:
    kind, _, which = device.partition(":")
    if kind == "cpu":
        return CPU
    from plait.backends.cuda.backend import Cuda

    return Cuda(which)


@dataclass(frozen=True, eq=False)
class Program:
    graph: Graph
    #: The inputs that are frozen, by position. A call gives the others, in order.
    weights: Mapping[int, Array] = field(default_factory=dict)
    updates: Updates = ()

    def suited_to(self, shapes: Shapes) -> "Program":
        """Narrow weights are unpacked in each run, unless the code knows that there is only one row to multiply."""
        ones = {symbol for symbol, (position, axis) in self._free_sizes.items() if shapes[position][axis] == 1}
        return self.for_one_row if ones and self.narrow_rows <= ones else self

    @cached_property
    def _free_sizes(self) -> Mapping[Symbol, tuple[int, int]]:
        return bare_symbols([type for i, type in enumerate(self.graph.input_types) if i not in self.weights])

    @cached_property
    def narrow_rows(self) -> frozenset[Symbol]:
        from plait.passes.narrow import narrow_rows  # A start that finds its code in the cache may need no pass.

        return narrow_rows(self.graph, self.weights, self._free_sizes.keys())

    @cached_property
    def for_one_row(self) -> "Program":
        if not self._free_sizes or not self.narrow_rows:
            return self
        return replace(self, graph=with_sizes(self.graph, dict.fromkeys(self.narrow_rows, 1)))


class Dispatcher:
    """It compiles the program at once, and a form of it that suits certain shapes when those come, or ahead of them."""

    def __init__(self, program: Program, options: CompileOptions) -> None:
        self.program, self._options = program, options
        self.backend = backend_for(options.device)
        self.executables = {program: self._compile(program)}

    def entry(self, shapes: Shapes) -> Entry:
        """The function that runs inputs of these shapes. Keep it to make a repeated call quick."""
        executable = self._executable(self.program.suited_to(shapes))
        return partial(executable.run, executable.prepare(shapes))

    def compile_ahead(self) -> None:
        """Compiles every form now, so that no call has to."""
        self._executable(self.program.for_one_row)

    def _executable(self, program: Program) -> Executable:
        if program not in self.executables:
            with compiling:
                if program not in self.executables:
                    self.executables[program] = self._compile(program)
        return self.executables[program]

    def run(self, inputs: Sequence[Buffer]) -> list[Buffer]:
        return self.entry([x.shape for x in inputs])(inputs)

    def _compile(self, program: Program) -> Executable:
        with answered_by(None):
            return self.backend.compile(program.graph, program.weights, program.updates, self._options)
