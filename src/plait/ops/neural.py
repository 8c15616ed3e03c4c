"""Activations and normalisations, as composites."""

import math

from plait.ops import reductions
from plait.ops.axes import normalize_axes
from plait.ops.composite import calling, composite
from plait.ops.elementwise import astype, erf, exp, log1p, maximum, sqrt, tanh, where, widened
from plait.ops.primitive import NUMBER, example
from plait.ops.reductions import AxisChoice
from plait.ops.tensor import Tensor


@composite("relu", example(calling("relu"), (3, 21)), kinds=NUMBER)
def relu(x: Tensor) -> Tensor:
    """`max(x, 0)`."""
    return maximum(x, 0)


@composite("sigmoid", example(calling("sigmoid"), (3, 21)))
def sigmoid(x: Tensor) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    return astype(1 / (1 + exp(-widened(x))), x.dtype)


@composite("softplus", example(calling("softplus"), (3, 21)))
def softplus(x: Tensor) -> Tensor:
    """`log(1 + exp(x))`, without overflow."""
    wide = widened(x)
    return astype(maximum(wide, 0) + log1p(exp(-abs(wide))), x.dtype)


@composite("gelu", example(calling("gelu"), (3, 21)), example(calling("gelu", approximate=True), (3, 21)))
def gelu(x: Tensor, *, approximate: bool = False) -> Tensor:
    """`x` times the normal distribution function of `x`, or times its approximation by `tanh`."""
    wide = widened(x)
    if approximate:
        curve = tanh(math.sqrt(2 / math.pi) * (wide + 0.044715 * (wide * wide * wide)))
    else:
        curve = erf(wide * math.sqrt(0.5))
    return astype(0.5 * wide * (1 + curve), x.dtype)


def _below_peak(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    wide = widened(x)
    return wide - reductions.max(wide, axes, keepdims=True)


@composite("softmax", example(lambda x: (softmax(x), softmax(x, 0)), (3, 37)))
def _softmax(x: Tensor, *, axes: tuple[int, ...]) -> Tensor:
    powers = exp(_below_peak(x, axes))
    return astype(powers * (1 / reductions.sum(powers, axes, keepdims=True)), x.dtype)


@composite("log_softmax", example(lambda x: log_softmax(x), (3, 37)))
def _log_softmax(x: Tensor, *, axes: tuple[int, ...]) -> Tensor:
    shifted = _below_peak(x, axes)
    # The peak's own 1 stays out of the sum, which would round away the little that the others add to it.
    peaks = astype(shifted == 0, shifted.dtype)
    ties = reductions.sum(peaks, axes, keepdims=True) - 1
    return astype(shifted - log1p(reductions.sum(exp(shifted) - peaks, axes, keepdims=True) + ties), x.dtype)


@composite("standardize", example(lambda x: standardize(x, (1, 2), 1e-5), (3, 2, 37)))
def _standardize(x: Tensor, *, axes: tuple[int, ...], epsilon: float) -> Tensor:
    wide = widened(x)
    # The variance is of the centred values: the mean square less the squared mean cancels badly.
    centred = wide - reductions.mean(wide, axes, keepdims=True)
    variance = reductions.mean(centred * centred, axes, keepdims=True)
    return astype(centred * (1 / sqrt(variance + epsilon)), x.dtype)


@relu.define_jvp
def _relu_jvp(tangent: Tensor, result: Tensor, x: Tensor) -> Tensor:
    return where(result > 0, tangent, 0)


@sigmoid.define_jvp
def _sigmoid_jvp(tangent: Tensor, result: Tensor, x: Tensor) -> Tensor:
    return tangent * (result * (1 - result))


@softplus.define_jvp
def _softplus_jvp(tangent: Tensor, result: Tensor, x: Tensor) -> Tensor:
    return tangent * sigmoid(x)


@_softmax.define_jvp
def _softmax_jvp(tangent: Tensor, result: Tensor, x: Tensor, *, axes: tuple[int, ...]) -> Tensor:
    weighted = tangent * result
    return weighted - result * reductions.sum(weighted, axes, keepdims=True)


@_log_softmax.define_jvp
def _log_softmax_jvp(tangent: Tensor, result: Tensor, x: Tensor, *, axes: tuple[int, ...]) -> Tensor:
    return tangent - reductions.sum(tangent * exp(result), axes, keepdims=True)


def softmax(x: Tensor, axis: AxisChoice = -1) -> Tensor:
    """`exp(x)`, scaled to sum to one along `axis`."""
    return _softmax(x, axes=normalize_axes("softmax", axis, x))


def log_softmax(x: Tensor, axis: AxisChoice = -1) -> Tensor:
    """The logarithm of `softmax`, without underflow."""
    return _log_softmax(x, axes=normalize_axes("log_softmax", axis, x))


def standardize(x: Tensor, axis: AxisChoice, epsilon: float) -> Tensor:
    """`x` with mean 0 and variance 1 along `axis`: the heart of layer, group and instance normalisation."""
    return _standardize(x, axes=normalize_axes("standardize", axis, x), epsilon=epsilon)
