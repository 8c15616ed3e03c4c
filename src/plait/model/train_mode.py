"""What a loaded model computes in train mode, once it has been asked to follow the mode."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from plait.ir import dtypes
from plait.model.adapters import Adapter
from plait.model.inputs import Port
from plait.model.variants import Variant, Variants
from plait.ops import Tensor
from plait.state.variable import Variable


@dataclass(frozen=True, eq=False)
class TrainMode:
    #: After the model's inputs they take a seed, if the model `draws`. After its outputs come the new `statistics`.
    variants: Variants
    statistics: tuple[Variable, ...]
    draws: bool
    #: `variants` as they were before any low-rank adapters.
    unadapted: Variants

    def seed(self) -> list[Tensor]:
        """The inputs to add to one call's. They come from the random state that layers draw on."""
        from plait.random.default import reserve
        from plait.random.keys import bits

        return [bits(reserve(1), ()).astype(dtypes.int64)] if self.draws else []

    def settle(self, results: Sequence[Tensor]) -> list[Tensor]:
        """Assigns the running statistics among one call's results, and returns the others."""
        count = len(results) - len(self.statistics)
        for variable, value in zip(self.statistics, results[count:], strict=True):
            variable.value = value
        return list(results[:count])

    def adapted(self, adapters: Mapping[Variable, Adapter]) -> TrainMode:
        return replace(self, variants=self.unadapted.adapted(adapters) if adapters else self.unadapted)

    def converted(
        self, ports: Mapping[str, Port], convert: Callable[[Variant], Variant], copies: Mapping[Variable, Variable]
    ) -> TrainMode:
        """For a copy of the model that takes `ports`, and has `copies` in place of those weights."""
        variants = self.variants.converted({**self.variants.declared, **ports}, convert)
        return TrainMode(variants, tuple(copies.get(x, x) for x in self.statistics), self.draws, variants)
