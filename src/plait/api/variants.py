"""The graphs of one model.

Nearly every call is served by the general graph, whose free sizes are symbols. Some inputs need a graph of
their own: where a size of 1 has to broadcast, where two sizes with one label differ, or where a rank or an
attribute depends on an input's value. Those are built on demand and kept in a bounded cache.
"""

from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

from plait.api.inputs import Port, describe, require_declared_shapes
from plait.errors import ShapeError
from plait.formats.onnx.importer import NeedsInputsError
from plait.ir import sizes
from plait.ir.dtypes import Array
from plait.ir.graph import Graph, TensorType, bare_symbols, type_of, with_sizes
from plait.ir.sizes import Size, Symbol
from plait.ops.checks import CHECK
from plait.state.variable import Variable

MOST_VARIANTS = 16
_T = TypeVar("_T")


@dataclass(frozen=True, eq=False)
class Variant:
    #: Its inputs are the model's, then one for each of `weights`.
    graph: Graph
    weights: tuple[Variable, ...]
    #: The contents of the inputs for whose values it was built, by position.
    pinned: Mapping[int, bytes] = field(default_factory=dict)

    def accepts(self, types: Sequence[TensorType], arrays: Sequence[Array | None]) -> bool:
        """Whether these inputs fit the graph's types and pass the checks that it makes at the top level."""
        expected = self.graph.input_types[: len(types)]
        if any(a.ndim != b.ndim for a, b in zip(expected, types, strict=True)):
            return False
        bound = {symbol: types[i].shape[axis] for symbol, (i, axis) in bare_symbols(expected).items()}
        if with_sizes(expected, bound) != tuple(types):
            return False
        if any(
            (array := arrays[i]) is None or array.tobytes() != content for i, content in self.pinned.items()
        ):
            return False
        for node in self.graph.nodes:
            if node.op is CHECK:
                margin = sizes.substitute(node.attrs["margin"], bound)
                if isinstance(margin, int) and (margin < 0 or (margin and node.attrs["zero"])):
                    return False
        return True


#: Builds the graph and weights for input types, given the values of some inputs by name.
Builder = Callable[[Sequence[TensorType], Mapping[str, Array]], tuple[Graph, tuple[Variable, ...]]]


class Variants:
    """Finds or builds the graph for given inputs."""

    def __init__(self, declared: Mapping[str, Port], general: Variant | None, build: Builder) -> None:
        self.declared, self.general, self._build = declared, general, build
        self._special: deque[Variant] = deque(maxlen=MOST_VARIANTS)

    def find(
        self, types: Sequence[TensorType], arrays: Sequence[Array | None], *, exact: bool = False
    ) -> Variant:
        """A graph that accepts the inputs. With `exact`, one whose input sizes are all as given."""
        require_declared_shapes(self.declared, types)
        for variant in [*([self.general] if self.general else []), *self._special.copy()]:
            if (not exact or variant.graph.input_types[: len(types)] == tuple(types)) and variant.accepts(
                types, arrays
            ):
                return variant
        # If the inputs are simply wrong, this finds the first node that objects, with sizes as numbers.
        variant = self._built(types, arrays)
        if not exact and not variant.pinned:
            with suppress(ShapeError, NeedsInputsError):
                loose = Variant(*self._build(self._loosened(types), {}))
                variant = loose if loose.accepts(types, arrays) else variant
        self._special.appendleft(variant)
        return variant

    def run(self, arrays: Sequence[Array], attempt: Callable[[Variant], _T]) -> _T:
        """Calls `attempt` with a graph for `arrays`."""
        types = [type_of(array) for array in arrays]
        variant = self.find(types, arrays)
        try:
            return attempt(variant)
        except ShapeError:
            # A check inside a branch has failed. With every size a number, a size of 1 can broadcast there.
            if (exact := self.find(types, arrays, exact=True)) is variant:
                raise
        return attempt(exact)

    def _built(self, types: Sequence[TensorType], arrays: Sequence[Array | None]) -> Variant:
        available = {
            name: array for name, array in zip(self.declared, arrays, strict=True) if array is not None
        }
        values: dict[str, Array] = {}
        while True:
            try:
                graph, weights = self._build(types, values)
            except NeedsInputsError as error:
                if not (more := (error.names & available.keys()) - values.keys()):
                    raise
                values.update({name: available[name].copy() for name in more})
            except ShapeError as error:
                given = describe(dict(zip(self.declared, types, strict=True)))
                raise ShapeError(
                    f"{error}\n  The inputs were {given}; the model takes {describe(self.declared)}."
                ) from None
            else:
                pinned = {i: values[name].tobytes() for i, name in enumerate(self.declared) if name in values}
                return Variant(graph, weights, pinned)

    def _loosened(self, types: Sequence[TensorType]) -> list[TensorType]:
        """The declared types, with each size of 1 fixed, and a label shared only where its sizes agree."""
        symbols: dict[Hashable, Symbol] = {}

        def loosen(label: Any, size: Size) -> Size:
            if isinstance(label, int) or size == 1:
                return size
            return symbols.setdefault((label, size), Symbol(str(label)))

        return [
            TensorType(
                type.dtype, tuple(map(loosen, port.shape or [Symbol("?") for _ in type.shape], type.shape))
            )
            for port, type in zip(self.declared.values(), types, strict=True)
        ]
