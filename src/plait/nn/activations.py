"""Activations, as functions and as layers."""

from typing import Any

from plait import ops
from plait.array.arguments import require_choice
from plait.nn.arguments import per_channel, strict
from plait.nn.containers import Applied
from plait.nn.init import constant
from plait.ops import Tensor
from plait.ops.elementwise import promoted
from plait.ops.sources import TensorLike, floating
from plait.settings import count
from plait.state.module import Module
from plait.state.variable import Parameter


@strict
def relu(input: TensorLike) -> Tensor:
    """`max(input, 0)`. Its derivative at 0 is 0."""
    return ops.relu(ops.asarray(input))


@strict
def leaky_relu(input: TensorLike, negative_slope: float = 0.01) -> Tensor:
    """`input` where it is positive, and `negative_slope` times it elsewhere."""
    x = floating(input)
    return ops.where(x > 0, x, x * negative_slope)


@strict
def prelu(input: TensorLike, weight: TensorLike) -> Tensor:
    """`leaky_relu` with one slope for all elements, or one for each channel."""
    x, slopes = promoted(floating(input), weight)
    return ops.where(
        x > 0, x, x * (ops.reshape(slopes, ()) if slopes.type.size == 1 else per_channel("prelu", slopes, x))
    )


@strict
def hardtanh(input: TensorLike, min_val: float = -1.0, max_val: float = 1.0) -> Tensor:
    """`input`, clipped. Its derivative at the bounds is 0."""
    x = floating(input)
    return ops.where(x <= min_val, min_val, ops.where(x >= max_val, max_val, x))


@strict
def relu6(input: TensorLike) -> Tensor:
    """`input`, clipped to lie from 0 to 6."""
    return hardtanh(input, 0, 6)


@strict
def hardsigmoid(input: TensorLike) -> Tensor:
    """`relu6(input + 3) / 6`."""
    return relu6(floating(input) + 3) / 6


@strict
def hardswish(input: TensorLike) -> Tensor:
    """`input * hardsigmoid(input)`."""
    x = floating(input)
    return x * hardsigmoid(x)


@strict
def elu(input: TensorLike, alpha: float = 1.0) -> Tensor:
    """`input` where it is positive, and `alpha * (exp(input) - 1)` elsewhere."""
    x = floating(input)
    # The branch that is not taken must not overflow, or its derivative would be infinity times 0.
    return ops.where(x > 0, x, alpha * ops.expm1(ops.where(x > 0, 0, x)))


@strict
def selu(input: TensorLike) -> Tensor:
    """`elu` with the constants of Klambauer et al., "Self-normalizing neural networks" (2017)."""
    return 1.0507009873554805 * elu(input, 1.6732632423543772)


def tanh(input: TensorLike) -> Tensor:
    return ops.tanh(floating(input))


@strict
def sigmoid(input: TensorLike) -> Tensor:
    """`1 / (1 + exp(-input))`."""
    return ops.sigmoid(floating(input))


@strict
def silu(input: TensorLike) -> Tensor:
    """`input * sigmoid(input)`."""
    x = floating(input)
    return x * ops.sigmoid(x)


@strict
def softplus(input: TensorLike, beta: float = 1.0) -> Tensor:
    """`log(1 + exp(beta * input)) / beta`. It cannot overflow, and so needs no threshold."""
    x = floating(input)
    return (ops.softplus(ops.widened(x) * beta) / beta).astype(x.dtype)


@strict
def mish(input: TensorLike) -> Tensor:
    """`input * tanh(softplus(input))`."""
    x = floating(input)
    return x * ops.tanh(ops.softplus(x))


@strict
def gelu(input: TensorLike, approximate: str = "none") -> Tensor:
    """`input` times the normal distribution function of it, which `approximate="tanh"` replaces by a formula."""
    require_choice("gelu", "approximate", approximate, ("none", "tanh"))
    return ops.gelu(floating(input), approximate=approximate == "tanh")


@strict
def softmax(input: TensorLike, dim: int = -1) -> Tensor:
    """`exp(input)`, scaled to sum to 1 along `dim`."""
    return ops.softmax(floating(input), dim)


@strict
def log_softmax(input: TensorLike, dim: int = -1) -> Tensor:
    """`log(softmax(input, dim))`, without overflow."""
    return ops.log_softmax(floating(input), dim)


class PReLU(Module):
    """`prelu` with learnt slopes, which start at `init`."""

    @strict
    def __init__(self, num_parameters: int = 1, init: float = 0.25, *, dtype: Any = None) -> None:
        self.num_parameters = count("num_parameters", num_parameters, least=0)
        self.weight = Parameter(constant((num_parameters,), init, dtype=dtype))

    def forward(self, input: TensorLike) -> Tensor:
        return prelu(input, self.weight)


class ELU(Applied, function=elu): ...


class GELU(Applied, function=gelu): ...


class Hardsigmoid(Applied, function=hardsigmoid): ...


class Hardswish(Applied, function=hardswish): ...


class Hardtanh(Applied, function=hardtanh): ...


class LeakyReLU(Applied, function=leaky_relu): ...


class LogSoftmax(Applied, function=log_softmax): ...


class Mish(Applied, function=mish): ...


class ReLU(Applied, function=relu): ...


class ReLU6(Applied, function=relu6): ...


class SELU(Applied, function=selu): ...


class SiLU(Applied, function=silu): ...


class Sigmoid(Applied, function=sigmoid): ...


class Softmax(Applied, function=softmax): ...


class Softplus(Applied, function=softplus): ...


class Tanh(Applied, function=tanh): ...
