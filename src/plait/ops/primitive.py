"""The record of a primitive, which holds all its rules, and the registry of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any, NamedTuple

from plait.errors import DTypeError
from plait.ir import dtypes, sizes
from plait.ir.dtypes import Array
from plait.ir.graph import Attrs, Operator, TensorType
from plait.ir.sizes import Size
from plait.ops.origins import complain

#: Every primitive and composite, by name.
REGISTRY: dict[str, Primitive] = {}

# The sets of element kinds that a primitive may take.
ANY, NUMBER, FLOAT, INTEGER, BITS = "biuf", "iuf", "f", "iu", "biu"
_KIND_NAMES = {NUMBER: "numbers", FLOAT: "floats", INTEGER: "integers", BITS: "booleans or integers"}


class Accuracy(Enum):
    """How far two correct implementations may differ."""

    EXACT = "exact"
    ROUNDING = "rounding"


class Sample(NamedTuple):
    """An operand of an example. Without a dtype, it is tried with each one that the primitive takes."""

    shape: tuple[int, ...]
    low: float = -3
    high: float = 3
    dtype: str | None = None


class Example(NamedTuple):
    """A function of tensors that uses the primitive, and what to call it with."""

    function: Callable[..., Any]
    operands: tuple[Sample, ...]


def example(function: Callable[..., Any], *operands: Sample | tuple[int, ...]) -> Example:
    return Example(function, tuple(item if isinstance(item, Sample) else Sample(item) for item in operands))


class Primitive(Operator):
    """An operation and its rules. Each rule takes the operands by position and the attributes by name."""

    kinds = ANY
    accuracy = Accuracy.EXACT
    #: Whether axis i of every operand is axis i of the result. If so, an `axes` attribute is the axis map:
    #: it holds what happens along each axis, and None where the axis passes untouched.
    aligned = False
    #: Whether the reference only moves elements about, and so works on arrays of symbolic sizes too.
    moves_only = False
    #: Whether the reference returns a view, and so costs no memory.
    is_view = False

    def __init__(self, name: str, *, registered: bool = True) -> None:
        """A primitive that only lowering makes is not `registered`: no transform ever meets it."""
        super().__init__(name)
        if registered:
            assert name not in REGISTRY, f"two primitives are called {name}"
            REGISTRY[name] = self

    def reference(self, *operands: Any, **attrs: Any) -> Any:
        """What the primitive means, in NumPy. Sizes arrive as numbers, and graphs as functions of arrays."""
        raise NotImplementedError(f"{self.name} has no reference")

    def on_sizes(self, *operands: Array, **attrs: Any) -> Array | None:
        """The result for operands that hold symbolic sizes, or None if it depends on their values."""
        return self.reference(*operands, **attrs) if self.moves_only else None

    def cost(self, operands: Sequence[TensorType], results: Sequence[TensorType], attrs: Attrs) -> Size:
        """The number of arithmetic operations."""
        return 0 if self.moves_only else sizes.total(type.size for type in results)

    def examples(self) -> Sequence[Example]:
        """The calls on which the registry's test tries every rule."""
        raise NotImplementedError(f"{self.name} has no examples")

    def check_kind(self, *operands: TensorType) -> None:
        """The part of a type rule that all share: one element type, of a kind that the primitive takes."""
        if len({type.dtype for type in operands}) > 1:
            raise complain(self.name, "one element type", *operands, kind=DTypeError)
        if dtypes.kind(operands[0].dtype) not in self.kinds:
            raise complain(self.name, _KIND_NAMES[self.kinds], *operands, kind=DTypeError)
