"""Keys, and the random bits that they stand for.

A key is a uint64[2]: where its counter starts, and the cipher's secret in the low half of the second word.
"""

from plait import ops
from plait.array.arguments import ShapeLike, new_shape
from plait.errors import DTypeError
from plait.ir import dtypes, sizes
from plait.ir.sizes import Shape
from plait.ops import Tensor
from plait.ops.sources import TensorLike
from plait.random.philox import philox

# Each use of a key changes the secret in its own way, so no draw reveals a derived key. Draws take 0 to 3.
_SEEDING, _SPLITTING, _FOLDING = 4, 6, 8


def key(seed: TensorLike) -> Tensor:
    """The key for an integer of up to 64 bits."""
    return _derived(ops.full((2,), 0, dtypes.uint64), _integer("key", seed), _SEEDING)


def split(key: TensorLike, num: ShapeLike = 2) -> Tensor:
    """`num` independent keys along the first axis, or along several if `num` is a shape."""
    return _derived(as_key("split", key), _counters(draw_shape("split", num)), _SPLITTING)


def fold_in(key: TensorLike, data: TensorLike) -> Tensor:
    """An independent key for each integer `data`, such as the number of a step."""
    return _derived(as_key("fold_in", key), _integer("fold_in", data), _FOLDING)


def bits(key: Tensor, shape: Shape, stream: int = 0) -> Tensor:
    """Random uint64s, all distinct. A draw that needs several for each element takes streams 0 to 3."""
    return philox(key[0] + _counters(shape), key[1] ^ stream)


def as_key(operation: str, given: TensorLike) -> Tensor:
    key = ops.asarray(given)
    need = "one key from plait.random.key, which is a uint64[2] (vmap takes many)"
    if key.dtype != dtypes.uint64:
        raise ops.complain(operation, need, key.type, kind=DTypeError)
    return ops.conform(key, (2,), ops.Complaint(operation, need, (key.type,)))


def draw_shape(operation: str, given: ShapeLike | None, *parameters: Tensor) -> Shape:
    """The shape that was asked for, to which the parameters must broadcast, or else their own."""
    types = tuple(x.type for x in parameters)
    if given is None:
        complaint = ops.Complaint(operation, "parameters whose sizes are equal or 1", types)
        return ops.broadcast_shapes([x.type.shape for x in parameters], complaint)
    shape = new_shape(operation, given)
    complaint = ops.Complaint(operation, "parameters that broadcast to the shape", (*types, shape))
    for x in parameters:
        if x.ndim > len(shape):
            raise complaint.error()
        for have, want in zip(x.type.shape[::-1], shape[::-1], strict=False):
            ops.require_equal(want if have == 1 else have, want, complaint)
    return shape


def _integer(operation: str, given: TensorLike) -> Tensor:
    number = ops.asarray(given)
    if not dtypes.is_integer(number.dtype) or number.ndim:
        raise ops.complain(operation, "one integer", number.type, kind=DTypeError)
    return number.astype(dtypes.uint64)


def _counters(shape: Shape) -> Tensor:
    return ops.reshape(ops.iota(sizes.product(shape)), shape).astype(dtypes.uint64)


def _derived(key: Tensor, numbers: Tensor, purpose: int) -> Tensor:
    return philox(key[0] + numbers[..., None], key[1] ^ (_counters((2,)) + purpose))
