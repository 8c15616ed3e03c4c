"""Control flow."""

from plait.formats.source.branching import branch
from plait.formats.source.converters import Subgraph, converts
from plait.formats.source.values import Value
from plait.ops import Tensor


@converts("Identity")
def identity(x: Value) -> Value:
    return x


@converts("If")
def conditional(condition: Tensor, *, then_branch: Subgraph, else_branch: Subgraph) -> list[Value]:
    return branch(condition, then_branch, else_branch)
