"""Control flow."""

from collections.abc import Callable, Sequence

from plait import ops
from plait.errors import Error
from plait.formats.onnx.converters import NotYetKnownError, converts
from plait.formats.onnx.values import Value
from plait.ops import Tensor

Branch = Callable[[], Sequence[Tensor]]


@converts("Identity")
def identity(x: Value) -> Value:
    return x


@converts("If")
def branch(condition: Tensor, *, then_branch: Branch, else_branch: Branch) -> list[Tensor]:
    try:
        return ops.cond(condition, then_branch, else_branch)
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


@converts("OptionalHasElement")
def has_element(x: Tensor | None = None) -> Tensor:
    """Optional values are refused when a model is read, so `x` is a plain tensor or is left out."""
    return ops.asarray(x is not None)


@converts("OptionalGetElement")
def get_element(x: Tensor) -> Tensor:
    return x
