"""Control flow."""

from functools import partial

from plait import ops
from plait.errors import DTypeError, Error
from plait.formats.source.arguments import NotYetKnownError
from plait.formats.source.converters import Subgraph, converts
from plait.formats.source.values import Form, Value, described, flattened, unflattened
from plait.ops import Tensor


@converts("Identity")
def identity(x: Value) -> Value:
    return x


@converts("If")
def branch(condition: Tensor, *, then_branch: Subgraph, else_branch: Subgraph) -> list[Value]:
    layouts: list[tuple[Form, ...]] = []

    def flat(body: Subgraph) -> list[Tensor]:
        tensors, layout = flattened(results := body())
        if layouts and layout != layouts[0]:
            need = "branches with results of the same types, and sequences of the same lengths"
            raise ops.complain("If", need, *map(described, results), kind=DTypeError)
        layouts.append(layout)
        return tensors

    try:
        return unflattened(ops.cond(condition, partial(flat, then_branch), partial(flat, else_branch)), layouts[0])
    except NotYetKnownError:
        raise
    except Error as error:
        if ops.known(condition) is not None:
            raise
        # The branches differ in rank, or one makes no sense for these inputs. Once the condition is known,
        # only the branch that runs is built.
        undecided = NotYetKnownError(condition, "a condition")
        undecided.args = (f"{undecided}\n  One graph cannot hold both branches: {error}",)
        raise undecided from None
