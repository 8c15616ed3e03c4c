"""The way into and out of a model that has more than plain tensors, at its edges or inside.

A graph takes only arrays, so a sequence of three tensors is three inputs, and an empty optional is none. Each such
layout of the inputs has variants of its own, in which sizes are free as usual.
"""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

from plait.errors import UnsupportedError
from plait.formats.source.handles import StringTable, open_table
from plait.formats.source.values import Form, flattened, typed, unflattened
from plait.ir.dtypes import Array
from plait.ir.graph import TensorType
from plait.model.containers import from_python, to_python
from plait.model.inputs import Container, Port, Unranked, describe, in_order
from plait.model.variants import MOST_VARIANTS, Execute, File, Variant, Variants
from plait.runtime.program import compiling

#: The structure of each input, as `flattened` gives it.
Layout: TypeAlias = tuple[Form, ...]
#: A `Builder` that first takes the structure of each input, with the name of a flat input for each tensor.
LayoutBuilder: TypeAlias = Callable[[Sequence[Form], Sequence[TensorType], Mapping[str, Array]], Variant]


class Boundary(Variants):
    """It holds the variants for the usual layout itself."""

    def __init__(
        self, declared: Mapping[str, Port], general: Variant | None, build: LayoutBuilder, file: File | None = None
    ) -> None:
        usual = usual_forms(declared)
        super().__init__(declared, general, partial(build, usual), file)
        self._has_containers = any(isinstance(port, Container) for port in declared.values())
        self._usual = None if self._has_containers else flattened(usual)[1]
        self._optional = dict.fromkeys(name for name, port in declared.items() if _is_optional(port))
        self._build_for = build
        self._others: deque[tuple[Layout, Variants]] = deque(maxlen=MOST_VARIANTS)

    def serve(self, feeds: Mapping[str, Any], execute: Execute) -> list[Any]:
        """An optional input may be left out."""
        values = in_order(self.declared, {**self._optional, **feeds} if isinstance(feeds, Mapping) else feeds)
        with StringTable():
            arrays, layout = flattened(map(from_python, self.declared, self.declared.values(), values))
            variant, results = execute(self if layout == self._usual else self._variants_for(layout), arrays)
            return list(map(to_python, unflattened(results, variant.decoding.forms)))

    def _variants_for(self, layout: Layout) -> Variants:
        if found := self._find_layout(layout):
            return found
        with compiling:
            return self._find_layout(layout) or self._add_layout(layout)

    def _find_layout(self, layout: Layout) -> Variants | None:
        return next((variants for known, variants in self._others.copy() if known == layout), None)

    def _add_layout(self, layout: Layout) -> Variants:
        flat = _flat_ports(self.declared, layout)
        variants = Variants(flat, None, partial(self._build_for, unflattened(flat, layout)))
        self._others.appendleft((layout, variants))
        return variants

    def converted(self, declared: Mapping[str, Port], convert: Callable[[Variant], Variant]) -> "Boundary":
        if self._has_containers:
            raise UnsupportedError(
                f"only a model of tensors can be changed so, but this takes {describe(self.declared)}."
            )
        return Boundary(declared, self.general and convert(self.general), partial(self._converted_for, convert))

    def _converted_for(self, convert: Callable[[Variant], Variant], forms: Sequence[Form], *inputs: Any) -> Variant:
        return self._converted(convert, partial(self._build_for, forms), *inputs)


def enter(variant: Variant) -> None:
    """Readies the current run for the graph that is about to serve it."""
    if variant.decoding.strings and (table := open_table()):
        table.include(variant.decoding.strings)


def usual_forms(ports: Mapping[str, Port]) -> list[Form]:
    """Each input as one tensor, under its own name."""
    names: list[Any] = list(ports)
    return [name if (dtype := ports[name].dtype) is None else typed(name, dtype) for name in names]


def _is_optional(port: Port) -> bool:
    return isinstance(port, Container) and port.kind == "optional"


def _flat_ports(declared: Mapping[str, Port], layout: Layout) -> dict[str, Port]:
    flat: dict[str, Port] = {}
    for (name, port), form in zip(declared.items(), layout, strict=True):
        port = port.element if isinstance(port, Container) and _is_optional(port) else port
        for i, _ in enumerate(flattened([form])[0]):
            flat |= {f"{name}[{i}]": Unranked(None)} if isinstance(port, Container) else {name: port}
    return flat
