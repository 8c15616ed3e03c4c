"""Composites: functions of primitives that keep their name in the graph."""

from collections.abc import Callable, Sequence
from typing import Any

from plait.ir import sizes
from plait.ir.dtypes import Array
from plait.ir.graph import Attrs, Graph, TensorType, type_of
from plait.ir.sizes import Size
from plait.ops.interpreter import interpret
from plait.ops.primitive import FLOAT, Accuracy, Example, Primitive
from plait.ops.tensor import Tensor
from plait.ops.tracing import apply, record


class Composite(Primitive):
    """An operator all of whose rules follow from its definition. It takes tensors, then named attributes."""

    accuracy = Accuracy.ROUNDING

    def __init__(
        self, name: str, define: Callable[..., Tensor], examples: Sequence[Example], kinds: str
    ) -> None:
        super().__init__(name)
        self.define, self.kinds, self._examples = define, kinds, examples
        self.__doc__ = define.__doc__

    def __call__(self, *operands: Tensor, **attrs: Any) -> Tensor:
        return apply(self, *operands, **attrs)

    def expansion(self, operands: Sequence[TensorType], attrs: Attrs) -> Graph:
        return record(lambda *tensors: self.define(*tensors, **attrs), operands)

    def infer(self, *operands: TensorType, **attrs: Any) -> tuple[TensorType, ...]:
        self.check_kind(operands[0])
        return self.expansion(operands, attrs).output_types

    def reference(self, *operands: Array, **attrs: Any) -> tuple[Array, ...]:
        return interpret(self.expansion([type_of(x) for x in operands], attrs), *operands)

    def cost(self, operands: Sequence[TensorType], results: Sequence[TensorType], attrs: Attrs) -> Size:
        return cost_of(self.expansion(operands, attrs))

    def examples(self) -> Sequence[Example]:
        return self._examples


def composite(
    name: str, *examples: Example, kinds: str = FLOAT
) -> Callable[[Callable[..., Tensor]], Composite]:
    """Declares a composite. `kinds` applies to its first operand."""
    return lambda define: Composite(name, define, examples, kinds)


def cost_of(graph: Graph) -> Size:
    """The number of arithmetic operations in a run of `graph`."""
    return sizes.total(
        node.op.cost([value.type for value in node.operands], node.types, node.attrs)
        for node in graph.nodes
        if isinstance(node.op, Primitive)
    )
