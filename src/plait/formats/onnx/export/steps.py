"""An ONNX graph being written, as plain objects. Nothing has a name until the file is put together."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from plait.ir.dtypes import Array, DType
from plait.ir.graph import Origin, TensorType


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
