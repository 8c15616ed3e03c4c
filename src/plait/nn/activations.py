"""Activations, and the layers that act on the last axes."""

from collections.abc import Sequence

from plait import ops
from plait.errors import ArgumentError
from plait.ops import Tensor
from plait.ops.shapes import as_shape
from plait.ops.sources import TensorLike, floating


def relu(input: TensorLike) -> Tensor:
    """`max(input, 0)`. Its derivative at 0 is 0."""
    return ops.relu(ops.asarray(input))


def leaky_relu(input: TensorLike, negative_slope: float = 0.01) -> Tensor:
    x = floating(input)
    return ops.where(x > 0, x, x * negative_slope)


def sigmoid(input: TensorLike) -> Tensor:
    return ops.sigmoid(floating(input))


def silu(input: TensorLike) -> Tensor:
    x = floating(input)
    return x * ops.sigmoid(x)


def softplus(input: TensorLike, beta: float = 1.0) -> Tensor:
    """`log(1 + exp(beta * input)) / beta`. It cannot overflow, and so needs no threshold."""
    return ops.softplus(floating(input) * beta) / beta


def gelu(input: TensorLike, approximate: str = "none") -> Tensor:
    if approximate not in ("none", "tanh"):
        raise ops.complain("gelu", 'approximate to be "none" or "tanh"', repr(approximate), kind=ArgumentError)
    return ops.gelu(floating(input), approximate=approximate == "tanh")


def softmax(input: TensorLike, dim: int = -1) -> Tensor:
    return ops.softmax(floating(input), dim)


def log_softmax(input: TensorLike, dim: int = -1) -> Tensor:
    return ops.log_softmax(floating(input), dim)


def linear(input: TensorLike, weight: TensorLike, bias: TensorLike | None = None) -> Tensor:
    """`input @ weight.T + bias`."""
    product = ops.matmul(input, ops.asarray(weight).T)
    return product if bias is None else product + bias


def layer_norm(
    input: TensorLike,
    normalized_shape: int | Sequence[int],
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Gives the last axes, which must have `normalized_shape`, mean 0 and variance 1; then scales and shifts."""
    x, last = floating(input), as_shape(normalized_shape)
    complaint = ops.Complaint("layer_norm", "an input that ends in normalized_shape", (x.type, last))
    x = ops.standardize(ops.conform(x, (*x.shape[: x.ndim - len(last)], *last), complaint), range(-len(last), 0), eps)
    x = x if weight is None else x * weight
    return x if bias is None else x + bias
