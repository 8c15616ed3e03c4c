"""Activation functions, and the softmax family."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from plait import ops
from plait.formats.onnx.converters import Converter, along, chosen, converts
from plait.ir import sizes
from plait.ops import Tensor


def rounding_once(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Runs a function of several steps in the working type of its first operand."""

    @wraps(function)
    def converter(x: Tensor, *others: Tensor | None, **attrs: Any) -> Tensor:
        return function(ops.widened(x), *others, **attrs).astype(x.dtype)

    return converter


def _hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return ops.clip(x * alpha + beta, 0, 1)


def _elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return ops.where(x < 0, alpha * ops.expm1(ops.minimum(x, 0)), x)


def _selu(x: Tensor, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Tensor:
    return gamma * _elu(x, alpha=alpha)


_SEVERAL_STEPS: dict[str, Callable[..., Tensor]] = {
    "Celu": lambda x, *, alpha=1.0: ops.maximum(x, 0) + ops.minimum(alpha * ops.expm1(x / alpha), 0),
    "Elu": _elu,
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": lambda x: x * _hard_sigmoid(x, alpha=1 / 6),
    "LeakyRelu": lambda x, *, alpha=0.01: ops.where(x < 0, x * alpha, x),
    "Mish": lambda x: x * ops.tanh(ops.softplus(x)),
    "Selu": _selu,
    "Softsign": lambda x: x / (1 + abs(x)),
    "Swish": lambda x, *, alpha=1.0: x * ops.sigmoid(x if alpha == 1 else x * alpha),
    "ThresholdedRelu": lambda x, *, alpha=1.0: ops.where(x > alpha, x, 0),
}
for _name, _function in _SEVERAL_STEPS.items():
    converts(_name)(rounding_once(_function))

converts("Relu")(lambda x: ops.relu(x))
converts("Sigmoid")(lambda x: ops.sigmoid(x))
converts("Softplus")(lambda x: ops.softplus(x))


@converts("Gelu")
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    return ops.gelu(x, approximate=chosen("Gelu", "approximate", approximate, ("none", "tanh")) == "tanh")


@converts("PRelu")
def prelu(x: Tensor, slope: Tensor, *, opset: int) -> Tensor:
    if opset < 7 and slope.ndim == 1:
        slope = along(slope, 1, x)
    return ops.where(x < 0, x * slope, x)


@converts("Shrink")
@rounding_once
def shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    return ops.where(x < -lambd, x + bias, ops.where(x > lambd, x - bias, 0))


def _hardmax(x: Tensor, axis: int) -> Tensor:
    return (ops.positions(x.shape, axis) == ops.argmax(x, axis, keepdims=True)).astype(x.dtype)


def _along_axis(name: str, function: Callable[[Tensor, int], Tensor]) -> Converter:
    def converter(x: Tensor, *, axis: int | None = None, opset: int) -> Tensor:
        axis = ops.normalize_axis(name, (-1 if opset >= 13 else 1) if axis is None else axis, x)
        if opset >= 13:
            return function(x, axis)
        # Before opset 13, all the axes from `axis` on count as one.
        rows = ops.reshape(x, (*x.shape[:axis], sizes.product(x.shape[axis:])))
        return ops.reshape(function(rows, axis), x.shape)

    return converter


for _name, _function in {"Softmax": ops.softmax, "LogSoftmax": ops.log_softmax, "Hardmax": _hardmax}.items():
    converts(_name)(_along_axis(_name, _function))
