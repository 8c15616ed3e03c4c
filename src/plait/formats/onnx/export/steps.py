"""An ONNX graph being written, as plain objects.

Nothing has a name until the file is put together. The user's own names are then kept, and no two things share one.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from plait.ir.dtypes import Array, DType
from plait.ir.graph import Origin, TensorType

# One node of a loaded model may become several steps. These only serve the one that does its work.
_AUXILIARY = frozenset({"Cast", "Concat", "Expand", "Identity", "Range", "Reshape", "Shape", "Transpose"})


@dataclass(frozen=True, eq=False)
class Wire:
    """A tensor of the file."""

    dtype: DType
    #: Its elements, if it is a constant or a weight.
    array: Array | None = None


@dataclass(frozen=True, eq=False)
class Step:
    """A node of the file. None stands for an optional input that is left out."""

    op_type: str
    inputs: tuple[Wire | None, ...]
    outputs: tuple[Wire, ...]
    attrs: Mapping[str, Any]
    origin: Origin | None

    @property
    def bodies(self) -> list[Body]:
        return [attr for attr in self.attrs.values() if isinstance(attr, Body)]


@dataclass(frozen=True, eq=False)
class Body:
    """A graph of the file. Its steps may use the wires of the graphs around it."""

    inputs: Mapping[Wire, TensorType]
    steps: Sequence[Step]
    outputs: Mapping[Wire, TensorType]

    def every_step(self) -> Iterator[Step]:
        for step in self.steps:
            yield step
            for body in step.bodies:
                yield from body.every_step()


def pruned(inputs: Mapping[Wire, TensorType], steps: Sequence[Step], outputs: Mapping[Wire, TensorType]) -> Body:
    """The graph of just those steps that its outputs need."""
    needed: set[Wire | None] = set(outputs)
    kept = []
    for step in reversed(steps):
        if not needed.isdisjoint(step.outputs):
            kept.append(step)
            needed.update(step.inputs, *(inner.inputs for body in step.bodies for inner in body.every_step()))
    return Body(inputs, kept[::-1], outputs)


class Names(dict[Hashable, str]):
    """One namespace."""

    def __init__(self) -> None:
        super().__init__()
        self._taken: set[str] = set()
        self._clashes: Counter[str] = Counter()

    def give(self, item: Hashable, wanted: str) -> str:
        """The item's name. If it has none yet, that is `wanted`, with a number if it is taken."""
        if item not in self:
            name = wanted
            while name in self._taken:
                self._clashes[wanted] += 1
                name = f"{wanted}_{self._clashes[wanted]}"
            self._taken.add(name)
            self[item] = name
        return self[item]


def node_names(steps: Iterable[Step]) -> Names:
    """Steps are called after the node that they came from. A line of Python is no name: it holds a path."""
    origins = {step: step.origin.name if step.origin and step.origin.line is None else "" for step in steps}
    arithmetic = _size_arithmetic(origins)
    heirs: dict[str, Step] = {}
    for step in sorted(origins, key=lambda step: (step in arithmetic, step.op_type in _AUXILIARY)):
        heirs.setdefault(origins[step], step)
    names = Names()
    for origin, step in heirs.items():
        if origin:
            names.give(step, origin)
    for step, origin in origins.items():
        names.give(step, f"{origin}/{step.op_type}" if origin else step.op_type)
    return names


def _size_arithmetic(steps: Iterable[Step]) -> set[Step]:
    """The steps that use nothing but shapes and constants."""
    found: set[Step] = set()
    wires: set[Wire] = set()
    for step in steps:
        if step.op_type == "Shape" or all(x and (x in wires or x.array is not None) for x in step.inputs):
            found.add(step)
            wires.update(step.outputs)
    return found
