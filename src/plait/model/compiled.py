"""A model as native code, with its weights frozen."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

from plait.backends.interface import Entry
from plait.errors import UnsupportedError
from plait.ir.dtypes import Array
from plait.model.boundary import enter
from plait.model.inputs import Port
from plait.model.variants import Variant, Variants
from plait.ops import Tensor
from plait.options import CompileOptions
from plait.runtime.dispatch import FastPath
from plait.runtime.program import Dispatcher, compiling
from plait.state.variable import Variable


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
        options: CompileOptions,
    ) -> None:
        self.inputs, self.outputs = dict(inputs), dict(outputs)
        self._variants, self._weights, self._options = variants, weights, options
        self._dispatchers: WeakKeyDictionary[Variant, Dispatcher] = WeakKeyDictionary()
        self._fast_path: FastPath[tuple[Variant, Entry]] = FastPath()
        if variants.general:
            self._dispatcher(variants.general)

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        """From a dict of arrays by input name to one by output name, in the model's order."""
        variants = self._variants
        if type(variants) is Variants and type(inputs) is dict and len(inputs) == len(variants.declared):
            # Arrays like those of an earlier call need no conversion, and no check.
            known, arrays = self._fast_path.find(map(inputs.get, variants.declared), variants)
            if known and arrays is not None:
                return dict(zip(self.outputs, self._run(variants, arrays, known)[1], strict=True))
        return dict(zip(self.outputs, variants.serve(inputs, self._execute), strict=True))

    def _execute(self, variants: Variants, arrays: Sequence[Array]) -> tuple[Variant, Sequence[Array]]:
        return self._run(variants, arrays, self._fast_path.find(arrays, variants)[0])

    def _run(
        self, variants: Variants, arrays: Sequence[Array], known: tuple[Variant, Entry] | None
    ) -> tuple[Variant, Sequence[Array]]:
        def attempt(variant: Variant) -> tuple[Variant, Sequence[Array]]:
            enter(variant)
            if known and known[0] is variant:
                return variant, known[1](arrays)
            dispatcher = self._dispatcher(variant)
            entry = dispatcher.backend.to_host(dispatcher.entry([array.shape for array in arrays]))
            results = entry(arrays)
            if not variant.pinned:
                self._fast_path.remember(list(arrays), (variant, entry), variants)
            return variant, results

        if known and not known[0].signature.is_partial:
            return attempt(known[0])
        return variants.run(arrays, attempt, known and known[0])

    def _dispatcher(self, variant: Variant) -> Dispatcher:
        if variant not in self._dispatchers:
            with compiling:
                if variant not in self._dispatchers:
                    self._dispatchers[variant] = Dispatcher(variant.program(self._weights), self._options)
        return self._dispatchers[variant]

    def _compile_ahead(self) -> None:
        for dispatcher in self._dispatchers.values():
            dispatcher.compile_ahead()

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError("native code does not pickle. Pickle the Model, and compile it where it arrives.")

    def _is_current(self) -> bool:
        return all(weight.value is frozen for weight, frozen in self._weights.items())
