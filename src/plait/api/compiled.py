"""A model as native code, with its weights frozen."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NoReturn
from weakref import WeakKeyDictionary

from plait.api.boundary import Boundary, enter
from plait.api.devices import Compiler
from plait.api.inputs import Port, as_inputs
from plait.api.variants import Variant, Variants
from plait.errors import ShapeError, UnsupportedError
from plait.ir.dtypes import Array
from plait.ir.graph import Graph, bare_symbols, with_sizes
from plait.ir.locks import fork_safe_lock
from plait.ir.sizes import Symbol
from plait.ops import Tensor
from plait.state.variable import Variable

if TYPE_CHECKING:
    from plait.backends.cpu.executable import Executable, Prepared


_MOST_REMEMBERED_SHAPES = 256
#: Threads that need the same code wait for one compilation, rather than each make their own.
compiling = fork_safe_lock()


def sizes_of_one(graph: Graph, arrays: Sequence[Array]) -> set[Symbol]:
    places = bare_symbols(graph.input_types)
    return {symbol for symbol, (position, axis) in places.items() if arrays[position].shape[axis] == 1}


class CompiledModel:
    """What `Model.compile` returns. It may be run from several threads at once."""

    inputs: dict[str, Port]
    outputs: dict[str, Port]

    def __init__(
        self,
        inputs: Mapping[str, Port],
        outputs: Mapping[str, Port],
        variants: Variants,
        weights: Mapping[Variable, Tensor],
        compile: Compiler,
    ) -> None:
        self.inputs, self.outputs = dict(inputs), dict(outputs)
        self._variants, self._weights = variants, weights
        self._compile = compile
        self._executables: WeakKeyDictionary[Variant, Executable] = WeakKeyDictionary()
        self._for_one_row: WeakKeyDictionary[Variant, tuple[Set[Symbol], Variant | None]] = WeakKeyDictionary()
        self._calls: dict[tuple[Any, ...], tuple[Executable, Prepared, Variant]] = {}
        if variants.general:
            self._executable(variants.general)

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        """From a dict of arrays by input name to one by output name, in the model's order."""
        arrays = as_inputs(self._variants.declared, inputs)
        key = tuple([(array.shape, array.dtype) for array in arrays])
        if remembered := self._calls.get(key):
            try:
                return dict(zip(self.outputs, remembered[0].run(remembered[1], arrays), strict=True))
            except ShapeError:
                pass  # A check inside a branch has failed. The slow way finds a remedy or a better message.
        results = self._variants.run(arrays, lambda variant: self._run_variant(variant, arrays, key))
        return dict(zip(self.outputs, results, strict=True))

    def _run_variant(self, variant: Variant, arrays: Sequence[Array], key: tuple[Any, ...]) -> list[Array]:
        executable = self._executable(self._suited(variant, arrays))
        call = executable.prepare([array.shape for array in arrays])
        results = executable.run(call, arrays)
        if not variant.pinned:
            if len(self._calls) >= _MOST_REMEMBERED_SHAPES:
                self._calls.clear()
            self._calls[key] = executable, call, variant
        return results

    def _suited(self, variant: Variant, arrays: Sequence[Array]) -> Variant:
        """Narrow weights are unpacked in each run, unless the code knows that there is only one row to multiply."""
        if not (ones := sizes_of_one(variant.graph, arrays)):
            return variant
        from plait.passes.narrow import narrow_rows

        with compiling:
            if variant not in self._for_one_row:
                self._for_one_row[variant] = narrow_rows(variant.graph, self._constants(variant)), None
            rows, single = self._for_one_row[variant]
            if not rows or not rows <= ones:
                return variant
            single = single or replace(variant, graph=with_sizes(variant.graph, dict.fromkeys(rows, 1)))
            self._for_one_row[variant] = rows, single
        return single

    def _constants(self, variant: Variant) -> dict[int, Array]:
        first = len(variant.graph.inputs) - len(variant.weights)
        return {i: self._weights.get(weight, weight.value).compute() for i, weight in enumerate(variant.weights, first)}

    def _executable(self, variant: Variant) -> Executable:
        if variant not in self._executables:
            with compiling:
                if variant not in self._executables:
                    self._executables[variant] = self._compile(variant.graph, self._constants(variant))
        return self._executables[variant]

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError("native code does not pickle. Pickle the Model, and compile it where it arrives.")

    def _is_current(self) -> bool:
        return all(weight.value is frozen for weight, frozen in self._weights.items())


class CompiledBehindBoundary(CompiledModel):
    """For a model that has more than plain tensors. Others are spared the conversions."""

    _variants: Boundary

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        return dict(zip(self.outputs, self._variants.serve(inputs, self._execute), strict=True))

    def _execute(self, variants: Variants, arrays: Sequence[Array]) -> tuple[Variant, Sequence[Array]]:
        key = (variants, *[(array.shape, array.dtype) for array in arrays])
        if remembered := self._calls.get(key):
            executable, call, variant = remembered
            with suppress(ShapeError):
                enter(variant)
                return variant, executable.run(call, arrays)

        def attempt(variant: Variant) -> tuple[Variant, Sequence[Array]]:
            enter(variant)
            return variant, self._run_variant(variant, arrays, key)

        return variants.run(arrays, attempt)
