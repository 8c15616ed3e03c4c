"""Mixtures of experts. A loop goes over the experts that any token chose, and each works on its own tokens only."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from plait import ops
from plait.errors import ArgumentError
from plait.formats.onnx.operators.microsoft.domain import converts, plus, refuse
from plait.formats.onnx.operators.microsoft.quantized import unpacked_codes
from plait.formats.source.arguments import chosen, require_at_least, require_rank
from plait.formats.source.signatures import with_attributes_of
from plait.formats.source.values import AnyTensor
from plait.ir import sizes
from plait.ir.sizes import Size
from plait.ops import Complaint, Span, Tensor

# A GEMV for each token reads the weights where they lie. On x86-64, packing them for a GEMM costs about two of those.
_FEW_TOKENS = 2
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": ops.relu,
    "gelu": partial(ops.gelu, approximate=True),
    "silu": lambda x: x * ops.sigmoid(x),
    "identity": lambda x: x,
}


class _Projection(NamedTuple):
    """One fully connected layer of every expert. With `scales`, the weights are codes of `bits` packed in bytes."""

    weights: Tensor
    bias: Tensor | None
    scales: Tensor | None = None
    zeros: Tensor | None = None
    bits: int = 8
    block_size: int = 0

    def __call__(self, operation: str, x: Tensor, expert: Size) -> Tensor:
        def own(stacked: Tensor) -> Tensor:
            return ops.squeeze(ops.strided_slice(stacked, {0: Span(expert, 1)}), 0)

        depth = x.shape[1]
        # Old files declare [input, output], yet their elements lie in the same order as in new ones.
        columns = self.weights.shape[1] * self.weights.shape[2] * (8 // self.bits) // sizes.maximum(depth, 1)
        weights = ops.reshape(own(self.weights), (columns, depth * self.bits // 8))
        if self.scales is not None:
            zeros = None if self.zeros is None else own(self.zeros)
            weights = self._decoded(operation, weights, own(self.scales).astype(x.dtype), zeros)
        return plus(x @ weights.astype(x.dtype).mT, None if self.bias is None else own(self.bias))

    def _decoded(self, operation: str, packed: Tensor, scales: Tensor, zeros: Tensor | None) -> Tensor:
        columns, depth = packed.shape[0], packed.shape[1] * (8 // self.bits)
        is_blockwise = self.block_size and scales.ndim == 2
        blocks, block_size = (depth // self.block_size, self.block_size) if is_blockwise else (1, depth)
        codes = unpacked_codes(operation, packed, self.bits, depth).astype(scales.dtype)
        if zeros is None:
            zeros = ops.full((columns, blocks), 2 ** (self.bits - 1))
        else:
            zeros = unpacked_codes(operation, zeros, self.bits, blocks if zeros.ndim == 2 else columns)
        scales, zeros = (ops.reshape(x, (columns, blocks, 1)).astype(codes.dtype) for x in (scales, zeros))
        return ops.reshape((ops.reshape(codes, (columns, blocks, block_size)) - zeros) * scales, codes.shape)


def _routed(x: Tensor, choices: Tensor, shares: Tensor, experts: Size, run: Callable[[Tensor, Size], Tensor]) -> Tensor:
    """The sum of what each token's experts make of it. `choices` and `shares` are [token, k]."""
    routes = ops.reshape(choices, (choices.size,))
    by_expert = ops.argsort(routes)
    counts = ops.sum(routes == ops.iota(experts)[:, None], 1)
    starts = ops.cumulative_sum(counts, 0) - counts
    (active,) = ops.nonzero(counts)

    def step(carry: Sequence[Tensor], work: Sequence[Tensor]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        expert, start, count = work
        own_routes = ops.take(by_expert, start + ops.iota(ops.as_size(count, "tokens")))
        tokens, number = own_routes // choices.shape[1], ops.as_size(expert, "expert")
        own = ops.take(x, tokens)

        def one_by_one() -> list[Tensor]:
            return ops.scan(lambda _, row: ([], [run(row[0][None], number)[0]]), [], [own], tokens.size)[1]

        (y,) = ops.cond(count <= _FEW_TOKENS, one_by_one, lambda: [run(own, number)])
        y = ops.conform(y, own.shape, Complaint("an expert", "to keep the width", (own.type, y.type)))
        share = ops.take(ops.reshape(shares, routes.shape), own_routes)
        return [ops.put_along_axis(carry[0], tokens[:, None], y * share[:, None], 0, "add")], []

    work = [active, ops.take(starts, active), ops.take(counts, active)]
    (total,), _ = ops.scan(step, [ops.full(x.shape, 0, x.dtype)], work, active.size)
    return total


def _mixture(
    name: str,
    x: Tensor,
    logits: Tensor,
    given_shares: Tensor | None,
    fc1: _Projection,
    fc2: _Projection,
    fc3: _Projection | None,
    *,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    activation_type: str = "relu",
    k: int = 1,
    normalize_routing_weights: int = 0,
    swiglu_fusion: int = 0,
    swiglu_limit: float = math.inf,
    swiglu_limit_after_activation: int = 0,
    use_sparse_mixer: int = 0,
) -> Tensor:
    refuse(name, use_sparse_mixer=use_sparse_mixer, swiglu_limit_after_activation=swiglu_limit_after_activation)
    chosen(name, "activation_type", activation_type, [*_ACTIVATIONS, "swiglu"])
    chosen(name, "swiglu_fusion", str(swiglu_fusion), ("0", "1", "2"))
    if activation_type == "swiglu" and bool(swiglu_fusion) == (fc3 is not None):
        raise ops.complain(name, "either swiglu_fusion or fc3 for swiglu", swiglu_fusion, kind=ArgumentError)
    require_rank(name, x, 2, 3)
    require_rank(name, logits, 2, 2)
    rows = ops.reshape(ops.widened(x), (sizes.product(x.shape[:-1]), x.shape[-1]))
    experts = logits.shape[1]
    require_at_least(name, "k", k, 1)
    ops.require_at_most(k, experts, Complaint(name, f"at least k = {k} experts", (logits.type,)))
    for projection in filter(None, (fc1, fc2, fc3)):
        require_rank(name, projection.weights, 3, 3)
        for stacked in (part for part in projection if isinstance(part, Tensor)):
            require_rank(name, stacked, 2, 3)
            complaint = Complaint(name, "weights for each expert", (stacked.type, logits.type))
            ops.require_equal(stacked.shape[0], experts, complaint)

    def by_token(scores: Tensor) -> Tensor:
        complaint = Complaint(name, "a row of the router's for each token", (scores.type, x.type))
        return ops.conform(scores.astype(rows.dtype), (rows.shape[0], experts), complaint)

    # Of equal experts, onnxruntime takes the last.
    choices = ops.flip(ops.argsort(by_token(logits), 1), 1)[:, :k]
    shares = ops.softmax(by_token(logits)) if given_shares is None else by_token(given_shares)
    shares = ops.take_along_axis(shares, choices, 1)
    if normalize_routing_weights:
        total = ops.sum(shares, 1, keepdims=True)
        shares = shares / ops.where(total == 0, 1, total)

    def feed_forward(tokens: Tensor, expert: Size) -> Tensor:
        gate = fc1(name, tokens, expert)
        linear = None if fc3 is None else fc3(name, tokens, expert)
        if activation_type != "swiglu":
            gate = _ACTIVATIONS[activation_type](gate)
            return fc2(name, gate if linear is None else gate * linear, expert)
        if linear is None:
            halves = ops.split(gate, [gate.shape[1] // 2] * 2, 1)
            gate, linear = (gate[:, ::2], gate[:, 1::2]) if swiglu_fusion == 1 else halves
        gate = ops.minimum(gate, swiglu_limit)
        linear = ops.clip(linear, -swiglu_limit, swiglu_limit) + activation_beta
        return fc2(name, gate * ops.sigmoid(gate * activation_alpha) * linear, expert)

    return ops.reshape(_routed(rows, choices, shares, experts, feed_forward), x.shape).astype(x.dtype)


@converts("MoE")
@with_attributes_of(_mixture)
def mixture_of_experts(
    x: Tensor,
    logits: Tensor,
    fc1: Tensor,
    fc1_bias: Tensor | None,
    fc2: Tensor,
    fc2_bias: Tensor | None = None,
    fc3: Tensor | None = None,
    fc3_bias: Tensor | None = None,
    **attrs: Any,
) -> Tensor:
    if fc3 is None:
        refuse("MoE without fc3", fc3_experts_bias=fc3_bias)
    third = None if fc3 is None else _Projection(fc3, fc3_bias)
    return _mixture("MoE", x, logits, None, _Projection(fc1, fc1_bias), _Projection(fc2, fc2_bias), third, **attrs)


@converts("QMoE")
@with_attributes_of(_mixture)
def quantized_mixture_of_experts(
    x: Tensor,
    logits: Tensor,
    fc1: AnyTensor,
    fc1_scales: AnyTensor | None,
    fc1_bias: Tensor | None,
    fc2: AnyTensor,
    fc2_scales: AnyTensor | None = None,
    fc2_bias: Tensor | None = None,
    fc3: AnyTensor | None = None,
    fc3_scales: AnyTensor | None = None,
    fc3_bias: Tensor | None = None,
    fc1_zeros: Tensor | None = None,
    fc2_zeros: Tensor | None = None,
    fc3_zeros: Tensor | None = None,
    shares: Tensor | None = None,
    *float_scales: AnyTensor | None,
    accuracy_level: int = 0,
    block_size: int = 0,
    expert_weight_bits: int = 4,
    fc1_expert_weight_bits: int = 0,
    fc2_expert_weight_bits: int = 0,
    fc3_expert_weight_bits: int = 0,
    quant_type: str = "int",
    weights_prepacked: int = -1,
    **attrs: Any,
) -> Tensor:
    """`accuracy_level` is the least accuracy that will do, and plait computes with the most."""
    name = "QMoE"
    refuse(name, quant_type=quant_type != "int", weights_prepacked=weights_prepacked > 0, global_scale=float_scales)
    require_at_least(name, "block_size", block_size, 0)

    def projection(
        packed: AnyTensor, bias: Tensor | None, scales: AnyTensor | None, zeros: Tensor | None, bits: int
    ) -> _Projection:
        bits = int(chosen(name, "expert_weight_bits", str(bits or expert_weight_bits), ("2", "4", "8")))
        if not isinstance(packed, Tensor) or not isinstance(scales, Tensor):
            raise ops.complain(name, "bytes and their scales for each layer", packed.type, kind=ArgumentError)
        return _Projection(packed, bias, scales, zeros, bits, block_size)

    first = projection(fc1, fc1_bias, fc1_scales, fc1_zeros, fc1_expert_weight_bits)
    second = projection(fc2, fc2_bias, fc2_scales, fc2_zeros, fc2_expert_weight_bits)
    third = None if fc3 is None else projection(fc3, fc3_bias, fc3_scales, fc3_zeros, fc3_expert_weight_bits)
    if fc3 is None:
        refuse("QMoE without fc3", fc3_experts_bias=fc3_bias, fc3_scales=fc3_scales, fc3_zero_points=fc3_zeros)
    if shares is None:
        # Unlike MoE's, onnxruntime's kernel takes the softmax over the chosen experts whatever the attribute says.
        attrs["normalize_routing_weights"] = 1
    return _mixture(name, x, logits, shares, first, second, third, **attrs)
