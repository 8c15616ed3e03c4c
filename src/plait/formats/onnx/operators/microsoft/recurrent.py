"""The layers of gated DeltaNet and Mamba models, which keep a recurrent state in the place of a KV cache."""

from plait import ops
from plait.array.joining import repeat
from plait.errors import ArgumentError
from plait.formats.onnx.operators.attention import by_head, heads_joined, linear_attention
from plait.formats.onnx.operators.convolution import causal_conv
from plait.formats.onnx.operators.microsoft.domain import converts, plus, refuse
from plait.formats.onnx.operators.normalization import rms_normalization
from plait.formats.source.arguments import chosen, require_at_least, require_rank, static_int
from plait.ir import sizes
from plait.ops import Complaint, Tensor


def _repeated(x: Tensor, heads: int, wanted: int) -> Tensor:
    """[batch, position, head * feature], with each head repeated to make `wanted`."""
    if heads < 1 or wanted % heads:
        raise ops.complain("LinearAttention", "heads in whole groups", heads, wanted, kind=ArgumentError)
    return heads_joined(repeat(by_head("LinearAttention", x, heads), wanted // heads, axis=1))


@converts("LinearAttention")
def grouped_linear_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    past: Tensor | None = None,
    decay: Tensor | None = None,
    beta: Tensor | None = None,
    *,
    kv_num_heads: int,
    q_num_heads: int,
    chunk_size: int = 64,
    scale: float = 0.0,
    state_window: int = 0,
    update_rule: str = "gated_delta",
) -> list[Tensor]:
    """Unlike the standard's, it may have fewer query heads or key heads than value heads. `chunk_size` is a hint."""
    name = "LinearAttention"
    refuse(name, state_window=state_window)
    require_at_least(name, "numbers of heads", min(q_num_heads, kv_num_heads), 1)
    for x in (queries, keys):
        require_rank(name, x, 3, 3)
    width = sizes.maximum(queries.shape[2] // q_num_heads, 1)
    key_heads = static_int(ops.asarray(keys.shape[2] // width), "a number of heads")
    query_heads = max(q_num_heads, kv_num_heads)
    queries = _repeated(queries, q_num_heads, query_heads)
    keys = _repeated(keys, key_heads, kv_num_heads)
    decay = decay if "gated" in update_rule else None
    beta = beta if "delta" in update_rule else None
    return linear_attention(
        *(queries, keys, values, past, decay, beta),
        kv_num_heads=kv_num_heads,
        q_num_heads=query_heads,
        scale=scale,
        update_rule=update_rule,
        outputs=2,
    )


@converts("LinearAttentionGate")
def linear_attention_gate(a: Tensor, bias: Tensor, decay_scale: Tensor, b: Tensor | None = None) -> list[Tensor]:
    decay = ops.broadcast_to(decay_scale, a.shape) * ops.softplus(plus(ops.widened(a), bias))
    return [decay.astype(a.dtype)] if b is None else [decay.astype(a.dtype), ops.sigmoid(b)]


@converts("GatedRMSNorm")
def gated_rms_normalization(
    x: Tensor, scale: Tensor, gate: Tensor, *, activation: str = "silu", epsilon: float = 1e-5
) -> Tensor:
    """Each run of as many features as `scale` has is normalised by itself."""
    name = "GatedRMSNorm"
    chosen(name, "activation", activation, ("silu", "swish", "sigmoid"))
    require_rank(name, x, 1)
    require_rank(name, scale, 1, 1)
    gate = ops.conform(ops.widened(gate), x.shape, Complaint(name, "a gate of the input's shape", (gate.type, x.type)))
    heads = ops.reshape(ops.widened(x), (*x.shape[:-1], x.shape[-1] // sizes.maximum(scale.size, 1), scale.size))
    normalized = ops.reshape(rms_normalization(heads, ops.widened(scale), epsilon=epsilon)[0], x.shape)
    factor = ops.sigmoid(gate) if activation == "sigmoid" else gate * ops.sigmoid(gate)
    return (normalized * factor).astype(x.dtype)


@converts("CausalConvWithState")
def causal_conv_with_state(
    x: Tensor,
    kernel: Tensor,
    bias: Tensor | None = None,
    past: Tensor | None = None,
    *,
    activation: str = "none",
    channels_last: int = 0,
    dilation: int = 1,
    ndim: int = 1,
    state_window: int = 0,
) -> list[Tensor]:
    name = "CausalConvWithState"
    refuse(name, ndim=ndim != 1, state_window=state_window)
    if not channels_last:
        return causal_conv(x, kernel, bias, past, activation=activation, dilation=dilation)

    def channels_first(sequence: Tensor) -> Tensor:
        require_rank(name, sequence, 3)
        return ops.reshape(sequence, (*sequence.shape[:2], sizes.product(sequence.shape[2:]))).mT

    past = None if past is None else channels_first(past)
    results = causal_conv(channels_first(x), kernel, bias, past, activation=activation, dilation=dilation)
    return [ops.reshape(y.mT, (y.shape[0], y.shape[2], *x.shape[2:])) for y in results]
