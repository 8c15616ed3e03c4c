"""Activation functions, and the softmax family."""

from collections.abc import Callable

from plait import ops
from plait.formats.source.arguments import chosen, require_one_type, rounding_once
from plait.formats.source.converters import Converter, converts
from plait.ir import sizes
from plait.ops import Tensor
from plait.ops.shapes import along


def _hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return ops.clip(x * alpha + beta, 0, 1)


def _elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return ops.where(x < 0, alpha * ops.expm1(ops.minimum(x, 0)), x)


def _selu(x: Tensor, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Tensor:
    return gamma * _elu(x, alpha=alpha)


def _celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return ops.where(x < 0, alpha * ops.expm1(ops.minimum(x, 0) / alpha), x)


def _leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return ops.where(x < 0, x * alpha, x)


def _swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return x * ops.sigmoid(x if alpha == 1 else x * alpha)


def _thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return ops.where(x > alpha, x, 0)


_SEVERAL_STEPS: dict[str, Callable[..., Tensor]] = {
    "Celu": _celu,
    "Elu": _elu,
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": lambda x: x * _hard_sigmoid(x, alpha=1 / 6),
    "LeakyRelu": _leaky_relu,
    "Mish": lambda x: x * ops.tanh(ops.softplus(x)),
    "Selu": _selu,
    "Softsign": lambda x: x / (1 + abs(x)),
    "Swish": _swish,
    "ThresholdedRelu": _thresholded_relu,
}
for _name, _function in _SEVERAL_STEPS.items():
    converts(_name)(rounding_once(_function))

converts("Relu")(lambda x: ops.relu(x))
converts("Sigmoid")(lambda x: ops.sigmoid(x))
converts("Softplus")(lambda x: ops.softplus(x))


@converts("Gelu")
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    return ops.gelu(x, approximate=chosen("Gelu", "approximate", approximate, ("none", "tanh")) == "tanh")


@converts("GeGLU")
@rounding_once
def gated_gelu(gate: Tensor, value: Tensor, *, approximate: str = "none") -> Tensor:
    complaint = ops.Complaint("GeGLU", "two inputs of one shape", (gate.shape, value.shape))
    return gelu(gate, approximate=approximate) * ops.conform(value, gate.shape, complaint)


@converts("PRelu")
def prelu(x: Tensor, slope: Tensor, *, opset: int) -> Tensor:
    require_one_type("PRelu", x, slope)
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
