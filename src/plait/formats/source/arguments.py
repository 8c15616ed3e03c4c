"""How converters read and check a node's inputs and attributes."""

from collections.abc import Callable, Collection, Sized
from functools import wraps
from typing import Any

from plait import ops
from plait.errors import ArgumentError, DTypeError, OutOfRangeError, UnsupportedError
from plait.formats.source.element_types import element_type, is_coded, spelt
from plait.ir import dtypes
from plait.ir.dtypes import Array, DType
from plait.ir.graph import quoted
from plait.ir.sizes import Expr, Shape, Size
from plait.ops import Tensor
from plait.ops.checks import GREATEST_SIZE
from plait.ops.origins import current_origin
from plait.ops.slicing import CONCAT
from plait.ops.tracing import current_trace

# Far more than any shape or Split needs, yet few enough to look at one by one.
_MOST_ELEMENTS = 1 << 14


class NotYetKnownError(UnsupportedError):
    """The structure of the graph depends on `tensor`. Building again for particular inputs may settle it."""

    def __init__(self, tensor: Tensor, what: str) -> None:
        need = f"{what} that follows from the model's inputs by simple arithmetic"
        super().__init__(str(ops.complain("the operator", need, "one that does not")))
        self.tensor = tensor


def static(tensor: Tensor, what: str) -> Array:
    """The elements of an input that decides a rank or an attribute, such as `axes`.

    If they depend on the model's inputs, the model is built again for each value of those.
    """
    array = ops.known(tensor)
    if array is None or array.dtype == object:
        raise NotYetKnownError(tensor, what)
    return array


def static_ints(tensor: Tensor, what: str) -> tuple[int, ...]:
    _require_integers(tensor, what)
    return tuple(static(tensor, what).reshape(-1).tolist())


def elements_of(tensor: Tensor, what: str) -> list[Any]:
    """Each element of a short tensor: as a number or a size if it is known, and otherwise as a scalar Tensor.

    The parts of a concatenation are looked at one by one, so that a single size from data does not hide the
    numbers beside it. A literal 1 that got lost could no longer broadcast.
    """
    if not isinstance(tensor.size, int):
        raise NotYetKnownError(ops.asarray(tensor.size), f"a length of {what}")
    if tensor.size > _MOST_ELEMENTS:
        raise ops.complain("the operator", f"at most {_MOST_ELEMENTS} numbers for {what}", tensor.type)
    elements: list[Any] = []
    pending, trace = [tensor], current_trace()
    while pending:
        part = pending.pop()
        if (array := ops.known(part)) is not None:
            elements.extend(array.reshape(-1).tolist())
        elif trace and part.ndim == 1 and (node := trace.value(part).node).op is CONCAT:
            pending.extend(map(trace.tensor, reversed(node.operands)))
        else:
            elements.extend(ops.reshape(part, (part.size,)))
    return elements


def integer_elements(tensor: Tensor, what: str) -> list[Size | Tensor]:
    _require_integers(tensor, what)
    return [
        item.astype(dtypes.int64) if isinstance(item, Tensor) else item if isinstance(item, Expr) else int(item)
        for item in elements_of(tensor, what)
    ]


def as_sizes(tensor: Tensor, what: str, *, signed: bool = False) -> Shape:
    """The elements of an integer tensor as sizes. Those that only a run can tell become new symbols.

    Such a symbol cannot be negative. Where a negative element has a meaning, pass `signed`.
    """
    bind = _signed_size if signed else ops.as_size
    return tuple(bind(item) if isinstance(item, Tensor) else item for item in integer_elements(tensor, what))


def _signed_size(element: Tensor) -> Size:
    element = ops.clip(element, -GREATEST_SIZE, GREATEST_SIZE)
    return ops.as_size(ops.maximum(element, 0)) - ops.as_size(ops.maximum(-element, 0))


def _require_integers(tensor: Tensor, what: str) -> None:
    if not dtypes.is_integer(tensor.dtype):
        raise ops.complain("the operator", f"integers for {what}", tensor.type, kind=DTypeError)


def chosen(operation: str, attribute: str, value: str, choices: Collection[str]) -> str:
    """`value`, which must be one of `choices`."""
    if value not in choices:
        need = f"{attribute} to be one of {', '.join(choices)}"
        raise ops.complain(operation, need, quoted(value), kind=ArgumentError)
    return value


def require_length(operation: str, what: str, items: Sized, length: int) -> None:
    if len(items) != length:
        raise ops.complain(operation, f"{what} of length {length}", f"a length of {len(items)}")


def require_rank(operation: str, x: Tensor, least: int, most: int | None = None) -> None:
    if x.ndim < least or (most is not None and x.ndim > most):
        ranks = f"{least} or more" if most is None else " or ".join(map(str, range(least, most + 1)))
        raise ops.complain(operation, f"a tensor of rank {ranks}", x.type)


def require_one_type(operation: str, *operands: Tensor | None) -> None:
    """ONNX never promotes."""
    given = [x for x in operands if x is not None]
    if len({x.dtype for x in given}) > 1:
        raise ops.complain(operation, "one element type", *(x.type for x in given), kind=DTypeError)


def from_start(indices: Tensor, length: Size) -> Tensor:
    """For indices that may not count from the end: a negative one leaves the axis, so that the look-up refuses it."""
    _require_integers(indices, "indices")
    if (known := ops.known(indices)) is not None and known.dtype != object and (known >= 0).all():
        return indices
    indices = indices.astype(dtypes.int64)
    return ops.where(indices < 0, indices - length, indices)


def checked_lengths(operation: str, what: str, lengths: Tensor, most: Size) -> Tensor:
    """`lengths` as int64. One that is negative, or above `most`, is an error."""
    _require_integers(lengths, what)
    need = f"{what} from 0 up to what the axis allows"
    if (known := ops.known(lengths)) is None:
        return ops.checked(lengths, most + 1, labels=True, subject=(operation, need))
    for length in dict.fromkeys(known.reshape(-1).tolist()):
        complaint = ops.Complaint(operation, need, (length, ("a limit of", most)), OutOfRangeError)
        ops.require_at_most(0, length, complaint)
        ops.require_at_most(length, most, complaint)
    return lengths.astype(dtypes.int64)


def require_at_least(operation: str, what: str, value: int, least: int) -> None:
    if value < least:
        raise ops.complain(operation, f"{what} to be at least {least}", value, kind=ArgumentError)


def static_int(tensor: Tensor, what: str) -> int:
    return static_ints(ops.reshape(tensor, ()), what)[0]


def one_size(tensor: Tensor, what: str) -> Size:
    _require_integers(tensor, what)
    return ops.as_size(tensor, what)


def named_type(code: int, attribute: str) -> DType:
    """The element type that an attribute of the current node names, which must be one that a Tensor can have."""
    if is_coded(dtype := any_named_type(code, attribute)):
        raise ops.complain("the operator", f"another type for {quoted(attribute)}", spelt(dtype), kind=UnsupportedError)
    return dtype


def any_named_type(code: int, attribute: str) -> DType:
    return element_type(code, f"the attribute {quoted(attribute)} {current_origin()}")


def rounding_once(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Runs a converter of several steps in the working type of its first operand."""

    @wraps(function)
    def converter(x: Tensor, *others: Tensor | None, **attrs: Any) -> Tensor:
        return ops.narrowed(function(ops.widened(x), *others, **attrs), x.dtype)

    return converter
