"""The random state that layers draw on: a key in a Variable, whose counter moves on past each draw."""

from contextvars import Context

from plait import ops
from plait.ir import dtypes
from plait.ir.locks import fork_safe_lock
from plait.ir.sizes import Size
from plait.ops import Tensor
from plait.ops.sources import TensorLike
from plait.random.keys import as_key, key
from plait.state.variable import Variable

# The first import may happen while a function is traced, and the state must not belong to that trace.
STATE = Context().run(lambda: Variable(key(0)))
_drawing = fork_safe_lock()


def seed(seed: TensorLike) -> None:
    """Restarts the numbers that initialisers and dropout draw. A process starts with the seed 0."""
    STATE.value = key(seed)


def get_state() -> Tensor:
    """Where those numbers have got to, as a uint64[2]."""
    return STATE.value


def set_state(state: TensorLike) -> None:
    """Goes back to what `get_state` returned."""
    STATE.value = as_key("set_state", state)


def reserve(count: Size) -> Tensor:
    """A key for one draw of at most `count` elements, which no other draw overlaps. It is not for splitting."""
    step = ops.asarray([count, 0]).astype(dtypes.uint64)
    with _drawing:
        current = STATE.value
        STATE.value = current + step
    return current
