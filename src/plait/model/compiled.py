"""A model as native code, with its weights frozen."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

from plait.backends.interface import Entry
from plait.errors import ShapeError, UnsupportedError
from plait.ir.dtypes import Array
from plait.model.boundary import enter
from plait.model.inputs import Port
from plait.model.variants import Variant, Variants
from plait.ops import Tensor
from plait.options import CompileOptions
from plait.runtime.bounded import BoundedCache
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
        self._calls: BoundedCache[Hashable, tuple[Variant, Entry]] = BoundedCache()
        if variants.general:
            self._dispatcher(variants.general)

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        """From a dict of arrays by input name to one by output name, in the model's order."""
        return dict(zip(self.outputs, self._variants.serve(inputs, self._execute), strict=True))

    def _execute(self, variants: Variants, arrays: Sequence[Array]) -> tuple[Variant, Sequence[Array]]:
        key = (variants, *[(array.shape, array.dtype) for array in arrays])
        if remembered := self._calls.get(key):
            variant, entry = remembered
            try:
                enter(variant)
                return variant, entry(arrays)
            except ShapeError:
                pass  # A check inside a branch has failed. The slow way finds a remedy or a better message.
        return variants.run(arrays, lambda variant: (variant, self._run_variant(variant, arrays, key)))

    def _run_variant(self, variant: Variant, arrays: Sequence[Array], key: Hashable) -> list[Array]:
        dispatcher = self._dispatcher(variant)
        entry = dispatcher.backend.to_host(dispatcher.entry([array.shape for array in arrays]))
        enter(variant)
        results = entry(arrays)
        if not variant.pinned:
            self._calls[key] = variant, entry
        return results

    def _dispatcher(self, variant: Variant) -> Dispatcher:
        if variant not in self._dispatchers:
            with compiling:
                if variant not in self._dispatchers:
                    self._dispatchers[variant] = Dispatcher(variant.program(self._weights), self._options)
        return self._dispatchers[variant]

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError("native code does not pickle. Pickle the Model, and compile it where it arrives.")

    def _is_current(self) -> bool:
        return all(weight.value is frozen for weight, frozen in self._weights.items())
