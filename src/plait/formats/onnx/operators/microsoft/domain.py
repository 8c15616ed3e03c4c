"""What the converters of `com.microsoft` share."""

from functools import partial

from plait import ops
from plait.errors import UnsupportedError
from plait.formats.source import converters
from plait.ir.graph import quoted
from plait.ops import Tensor

converts = partial(converters.converts, domain="com.microsoft")


def refuse(operation: str, **given: object) -> None:
    """Refuses the first of these inputs and attributes that is in use."""
    for name, value in given.items():
        if isinstance(value, Tensor) or value:
            raise ops.complain(operation, "only what plait supports", quoted(name), kind=UnsupportedError)


def plus(x: Tensor, addend: Tensor | None) -> Tensor:
    """Adds a bias or a residual, if there is one. It cannot make `x` larger."""
    return x if addend is None else x + ops.broadcast_to(addend, x.shape).astype(x.dtype)
