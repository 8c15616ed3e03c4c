"""Products, convolutions and activations that an optimiser has joined. plait fuses them again by itself."""

from collections.abc import Sequence
from typing import Any

from plait import ops
from plait.formats.onnx.operators.convolution import conv
from plait.formats.onnx.operators.linear import gemm
from plait.formats.onnx.operators.microsoft.domain import converts, plus, refuse
from plait.formats.source.arguments import chosen, require_length, require_rank, rounding_once
from plait.formats.source.converters import CONVERTERS
from plait.formats.source.signatures import with_attributes_of
from plait.ops import Tensor

# Each activation with its parameters, in the order in which FusedConv lists them.
_PARAMETERS = {
    **dict.fromkeys(("Relu", "Tanh", "Sigmoid", "Softsign", "Softplus", "HardSwish"), ()),
    **dict.fromkeys(("LeakyRelu", "ThresholdedRelu", "Elu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
    "Clip": ("min", "max"),
}


def _activated(operation: str, x: Tensor, activation: str, parameters: dict[str, float]) -> Tensor:
    if not activation:
        return x
    converter: Any = CONVERTERS["", chosen(operation, "activation", activation, _PARAMETERS)][1]
    result: Tensor = converter(x, **{name: parameters[name] for name in _PARAMETERS[activation] if name in parameters})
    return result


@converts("Gelu")
def gelu(x: Tensor) -> Tensor:
    return ops.gelu(x)


@converts("BiasGelu")
def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    return ops.gelu(plus(x, bias))


@converts("FastGelu")
def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return ops.gelu(plus(x, bias), approximate=True)


@converts("GemmFastGelu")
def gemm_fast_gelu(x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    return fast_gelu(x @ weights, bias)


@converts("QuickGelu")
@rounding_once
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return x * ops.sigmoid(x * alpha)


@converts("ScaledSiLU")
def scaled_silu(x: Tensor, scale: Tensor | None = None, *, alpha: float = 1.0) -> Tensor:
    scaled = (ops.widened(x) * (alpha if scale is None else ops.reshape(scale, ()))).astype(x.dtype)
    return scaled * ops.sigmoid(scaled)


@converts("GatedAdd")
def gated_add(x: Tensor, y: Tensor, gate: Tensor, gate_weight: Tensor | None = None) -> Tensor:
    refuse("GatedAdd", gate_weight=gate_weight)
    return plus(x, y * gate)


@converts("BiasSplitGelu")
def bias_split_gelu(x: Tensor, bias: Tensor) -> Tensor:
    require_rank("BiasSplitGelu", x, 1)
    value, gate = ops.split(plus(x, bias), [x.shape[-1] // 2] * 2, -1)
    return value * ops.gelu(gate)


@converts("FusedMatMul")
@converts("TransposeMatMul")
def fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    def arranged(x: Tensor, rows_first: int, transposed: int) -> Tensor:
        x = ops.moveaxis(x, 0, -2) if rows_first else x
        return x.mT if transposed and x.ndim > 1 else x

    product = arranged(a, transBatchA, transA) @ arranged(b, transBatchB, transB)
    return product if alpha == 1 else product * alpha


@converts("FusedGemm")
@with_attributes_of(gemm, without=["broadcast"])
def fused_gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **attrs: Any,
) -> Tensor:
    given = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    parameters = {name: value for name, value in given.items() if value is not None}
    return _activated("FusedGemm", gemm(a, b, c, **attrs), activation, parameters)


@converts("FusedConv")
@with_attributes_of(conv)
def fused_conv(
    x: Tensor,
    kernel: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **attrs: Any,
) -> Tensor:
    if names := _PARAMETERS.get(activation, ()):
        require_length("FusedConv", "activation_params", activation_params, len(names))
    parameters = dict(zip(names, activation_params, strict=False))
    return _activated("FusedConv", plus(conv(x, kernel, bias, **attrs), residual), activation, parameters)
