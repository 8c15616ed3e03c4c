"""One step of an optimiser, from the domain `ai.onnx.preview.training`."""

from collections.abc import Callable, Sequence

from plait import ops
from plait.errors import FormatError
from plait.formats.source.arguments import chosen
from plait.formats.source.converters import converts
from plait.ops import Tensor

_DOMAIN = "ai.onnx.preview.training"


def _each(operation: str, step: Callable[..., Sequence[Tensor]], roles: int, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Inputs and outputs are grouped by role: all the weights, then all their gradients, and so on."""
    count, rest = divmod(len(tensors), roles)
    if rest:
        raise ops.complain(operation, f"{roles} tensors for each weight", len(tensors), kind=FormatError)
    by_role = zip(*(step(*tensors[i::count]) for i in range(count)), strict=True)
    return [y.astype(x.dtype) for role in by_role for x, y in zip(tensors, role, strict=False)]


@converts("Adagrad", domain=_DOMAIN)
def adagrad(
    rate: Tensor,
    turn: Tensor,
    *tensors: Tensor,
    decay_factor: float = 0.0,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
) -> list[Tensor]:
    rate = rate / (1 + turn.astype(rate.dtype) * decay_factor)

    def step(x: Tensor, gradient: Tensor, squares: Tensor) -> list[Tensor]:
        gradient = gradient + norm_coefficient * x
        squares = squares + gradient * gradient
        return [x - rate * gradient / (ops.sqrt(squares) + epsilon), squares]

    return _each("Adagrad", step, 3, tensors)


@converts("Adam", domain=_DOMAIN)
def adam(
    rate: Tensor,
    turn: Tensor,
    *tensors: Tensor,
    alpha: float = 0.9,
    beta: float = 0.999,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
    norm_coefficient_post: float = 0.0,
) -> list[Tensor]:
    turns = ops.maximum(turn, 1).astype(rate.dtype)
    rate = rate * ops.where(turn > 0, ops.sqrt(1 - beta**turns) / (1 - alpha**turns), 1)

    def step(x: Tensor, gradient: Tensor, mean: Tensor, squares: Tensor) -> list[Tensor]:
        gradient = gradient + norm_coefficient * x
        mean = alpha * mean + (1 - alpha) * gradient
        squares = beta * squares + (1 - beta) * gradient * gradient
        return [(1 - norm_coefficient_post) * (x - rate * mean / (ops.sqrt(squares) + epsilon)), mean, squares]

    return _each("Adam", step, 4, tensors)


@converts("Momentum", domain=_DOMAIN)
def momentum(
    rate: Tensor, turn: Tensor, *tensors: Tensor, alpha: float, beta: float, mode: str, norm_coefficient: float
) -> list[Tensor]:
    looks_ahead = chosen("Momentum", "mode", mode, ("standard", "nesterov")) == "nesterov"

    def step(x: Tensor, gradient: Tensor, velocity: Tensor) -> list[Tensor]:
        gradient = gradient + norm_coefficient * x
        velocity = alpha * velocity + ops.where(turn > 0, beta * gradient, gradient)
        return [x - rate * (gradient + alpha * velocity if looks_ahead else velocity), velocity]

    return _each("Momentum", step, 3, tensors)
