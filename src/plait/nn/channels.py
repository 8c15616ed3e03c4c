"""The channels of a batch, which are its second axis."""

from plait import ops
from plait.ops import Tensor
from plait.ops.sources import TensorLike


def require_channels(operation: str, x: Tensor) -> None:
    if x.ndim < 2:
        raise ops.complain(operation, "an input with a batch and channels", x.type)


def per_channel(operation: str, values: TensorLike, x: Tensor) -> Tensor:
    """A vector, shaped to broadcast along the channels of `x`."""
    require_channels(operation, x)
    vector = ops.asarray(values)
    complaint = ops.Complaint(operation, "one value for each channel", (vector.type, x.type))
    return ops.expand_dims(ops.conform(vector, x.type.shape[1:2], complaint), range(1, x.ndim - 1))
