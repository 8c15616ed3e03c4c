"""Low-rank adapters (Hu et al., "LoRA", 2021), and the graph of a model whose matrices have them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from plait import ops
from plait.ir.graph import Attrs, Graph, Node, Value
from plait.ops import Tensor
from plait.ops.linear import MATMUL
from plait.ops.sources import TensorLike
from plait.ops.tracing import Trace
from plait.ops.walking import walk
from plait.state.module import Module
from plait.state.variable import Parameter, Variable


class Adapter(Module):
    """Adds `scale * B @ A` to a matrix [outputs, inputs], which may be kept `transposed`, and be narrower."""

    def __init__(self, a: Tensor, b: Tensor, scale: float, transposed: bool) -> None:
        self.scale, self.transposed = scale, transposed
        self.A, self.B = Parameter(a), Parameter(b)

    def forward(self, input: TensorLike) -> Tensor:
        return (ops.matmul(input, self.A.T) * self.scale) @ self.B.T

    def factors(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        """Two matrices whose product is the change, given the values of `A` and `B`."""
        return (a.T * self.scale, b.T) if self.transposed else (b, a * self.scale)

    def merged(self, matrix: Variable) -> Tensor:
        return _plus(matrix.value, ops.matmul(*self.factors(self.A.value, self.B.value)))


def multiplied(graph: Graph) -> dict[Value, bool]:
    """The inputs that are matrices in products, each with whether its layout is [inputs, outputs]."""
    matrices = {value: (value, False) for value in graph.inputs if value.type.ndim == 2}
    found: dict[Value, bool] = {}
    for node in graph.nodes:
        for side, operand in enumerate(node.operands):
            if operand in matrices:
                source, turned = matrices[operand]
                if _turns(node):
                    matrices[node.result] = source, not turned
                elif node.op is MATMUL:
                    found.setdefault(source, turned != (side == 1))
    return found


class _Sum(NamedTuple):
    """A tensor that, if it has `parts`, is the first plus the product of the other two."""

    whole: Tensor
    parts: tuple[Tensor, Tensor, Tensor] | None = None


def adapted(graph: Graph, adapters: Mapping[int, Adapter]) -> Graph:
    """The graph with the inputs at those positions adapted. It takes `A` and `B` of each after its own inputs.

    A product goes through the two thin factors in turn, so that the gradient never holds the whole matrix.
    """
    with Trace(nested=False) as trace:
        inputs = [_Sum(trace.input(type)) for type in graph.input_types]
        for position, adapter in adapters.items():
            matrix = inputs[position].whole
            left, right = adapter.factors(*(trace.input(x._tensor.type) for x in (adapter.A, adapter.B)))
            inputs[position] = _Sum(_plus(matrix, left @ right), (matrix, left, right))
        return trace.finish([result.whole for result in walk(graph, inputs, _step, lambda item: item.whole)])


def _step(node: Node, attrs: Attrs, operands: Sequence[_Sum]) -> list[_Sum]:
    if _turns(node) and operands[0].parts:
        matrix, left, right = operands[0].parts
        return [_Sum(operands[0].whole.T, (matrix.T, right.T, left.T))]
    if node.op is MATMUL and operands[1].parts:
        x, (matrix, left, right) = operands[0].whole, operands[1].parts
        return [_Sum(_plus(x @ matrix, (x @ left) @ right))]
    if node.op is MATMUL and operands[0].parts:
        x, (matrix, left, right) = operands[1].whole, operands[0].parts
        return [_Sum(_plus(matrix @ x, left @ (right @ x)))]
    return list(map(_Sum, ops.apply_all(node.op, [item.whole for item in operands], attrs)))


def _plus(x: Tensor, change: Tensor) -> Tensor:
    return (x + change).astype(x.dtype)


def _turns(node: Node) -> bool:
    return node.op.name == "transpose" and node.attrs["order"] == (1, 0)
