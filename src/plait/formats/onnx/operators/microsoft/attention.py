"""Attention over as many key heads as query heads, with onnxruntime's many forms of mask."""

from collections.abc import Sequence
from typing import Any

from plait import ops
from plait.errors import ArgumentError
from plait.formats.onnx.operators.attention import attention, by_head, heads_joined, rotary_embedding, update_cache
from plait.formats.onnx.operators.microsoft.domain import converts, plus, refuse
from plait.formats.onnx.operators.microsoft.quantized import integer_matmul_to_float
from plait.formats.source.arguments import checked_lengths, one_size, require_at_least, require_length, require_rank
from plait.formats.source.signatures import with_attributes_of
from plait.ir import sizes
from plait.ir.sizes import Size
from plait.ops import Complaint, Padding, Span, Tensor
from plait.ops.shapes import along

#: The standard's Attention, before short masks came to hide keys.
STANDARD_OPSET = 23
_MASKED = -10000.0
_ROTARY_BASE = 10000.0


def _unmasked(operation: str, mask: Tensor, batch: Size, length: Size, past: Size, total: Size) -> Tensor:
    """Which keys each query sees, shaped to broadcast against [batch, head, query, key]."""
    require_rank(operation, mask, 1, 4)
    if mask.ndim == 4:
        return ops.strided_slice(mask, {2: Span(past, length), 3: Span(0, total)}) > 0
    if mask.ndim > 1:
        return ops.expand_dims(mask, 1 if mask.ndim == 3 else (1, 2)) > 0
    count, keys = mask.size, ops.iota(total)
    if sizes.equal(count, batch):
        return keys < mask[:, None, None, None]
    complaint = Complaint(operation, "a mask with each sequence's end, and perhaps then its start", (mask.type,))
    ops.require_equal((count - batch) * (count - 2 * batch), 0, complaint)
    ends, starts = ops.reshape(ops.pad(mask, {0: Padding(high=2 * batch - count)}), (2, batch, 1, 1, 1))
    return (starts <= keys) & (keys < ends)


def _attended(
    operation: str,
    heads: Sequence[Tensor],
    pasts: Sequence[Tensor | None],
    mask: Tensor | None,
    bias: Tensor | None,
    *,
    mask_filter_value: float = _MASKED,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> list[Tensor]:
    """The result, all the keys, all the values, and the scores. A `scale` of 0 means the usual one."""
    queries, keys, values = heads
    if mask is not None:
        past = 0 if pasts[0] is None else by_head(operation, pasts[0], 0).shape[2]
        seen = _unmasked(operation, mask, queries.shape[0], queries.shape[2], past, past + keys.shape[2])
        penalty = ops.where(seen, 0.0, mask_filter_value)
        bias = penalty if bias is None else bias + penalty
    y, *others = attention(
        *(queries, keys, values, bias, pasts[0], pasts[1]),
        is_causal=unidirectional,
        qk_matmul_output_mode=2,
        scale=scale or None,
        opset=STANDARD_OPSET,
    )
    return [heads_joined(y), *others]


def _turned(x: Tensor, start: Size, width: Size) -> Tensor:
    """Rotary embedding with the angles of the original paper."""
    rates = _ROTARY_BASE ** (-2.0 * ops.iota(width // 2) / ops.asarray(width, "float32"))
    angles = along(ops.iota(x.shape[2]) + start, 0, rates[None]) * rates
    turned, rest = ops.split(x, [width, x.shape[3] - width], 3)
    return ops.concat([rotary_embedding(turned, ops.cos(angles), ops.sin(angles)), rest], 3)


@with_attributes_of(_attended)
def _self_attention(
    projected: Tensor,
    mask: Tensor | None,
    past: Tensor | None,
    bias: Tensor | None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    rotary_embedding_dim: int = 0,
    **attrs: Any,
) -> list[Tensor]:
    name = "Attention"
    refuse(name, past_present_share_buffer=past_present_share_buffer)
    require_rank(name, projected, 3, 3)
    widths: Sequence[Size] = qkv_hidden_sizes or [projected.shape[2] // 3] * 3
    require_length(name, "qkv_hidden_sizes", widths, 3)
    heads = [by_head(name, x, num_heads) for x in ops.split(projected, widths, 2)]
    if past is not None:
        require_rank(name, past, 5, 5)
    if do_rotary:
        start = 0 if past is None else past.shape[3]
        heads[:2] = [_turned(x, start, rotary_embedding_dim or x.shape[3]) for x in heads[:2]]
    pasts = [None, None] if past is None else [past[0], past[1]]
    y, keys, values, _ = _attended(name, heads, pasts, mask, bias, **attrs)
    # Keys and values of different widths cannot be stacked, and such a node has no second output.
    return [y] if sizes.equal(keys.shape[3], values.shape[3]) is False else [y, ops.stack([keys, values])]


@converts("Attention")
@with_attributes_of(_self_attention)
def projecting_attention(
    x: Tensor,
    weights: Tensor,
    projection_bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    bias: Tensor | None = None,
    past_length: Tensor | None = None,
    **attrs: Any,
) -> list[Tensor]:
    refuse("Attention", past_sequence_length=past_length)
    return _self_attention(plus(x @ weights, projection_bias), mask, past, bias, **attrs)


@converts("QAttention")
@with_attributes_of(_self_attention, without=["qkv_hidden_sizes", "rotary_embedding_dim"])
def quantized_attention(
    x: Tensor,
    weights: Tensor,
    projection_bias: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    mask: Tensor | None = None,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    past: Tensor | None = None,
    **attrs: Any,
) -> list[Tensor]:
    projected = integer_matmul_to_float(x, weights, x_scale, weight_scale, x_zero, weight_zero, projection_bias)
    return _self_attention(projected, mask, past, None, **attrs)


def _unpacked(operation: str, packed: Tensor, count: int) -> list[Tensor]:
    """The parts of [batch, position, head, part, feature], each as [batch, position, head * feature]."""
    require_rank(operation, packed, 5, 5)
    ops.require_equal(packed.shape[3], count, Complaint(operation, f"{count} tensors packed in one", (packed.type,)))
    return [heads_joined(ops.moveaxis(ops.take(packed, i, 3), 2, 1)) for i in range(count)]


def _biased_heads(operation: str, parts: Sequence[Tensor], bias: Tensor | None, num_heads: int) -> list[Tensor]:
    """Queries, keys and values by head, each with its piece of the projection's bias."""
    heads = [by_head(operation, x, num_heads) for x in parts]
    if bias is None:
        return heads
    biases = ops.split(bias, [num_heads * x.shape[3] for x in heads])
    # Keys and values that come by head are from an earlier step, and have their biases already.
    return [
        plus(x, ops.reshape(own, (num_heads, 1, x.shape[3]))) if given.ndim == 3 else x
        for given, x, own in zip(parts, heads, biases, strict=True)
    ]


@converts("MultiHeadAttention")
@with_attributes_of(_attended)
def multi_head_attention(
    queries: Tensor,
    keys: Tensor | None = None,
    values: Tensor | None = None,
    projection_bias: Tensor | None = None,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    past_keys: Tensor | None = None,
    past_values: Tensor | None = None,
    past_length: Tensor | None = None,
    cache_indirection: Tensor | None = None,
    *,
    num_heads: int,
    **attrs: Any,
) -> list[Tensor]:
    name = "MultiHeadAttention"
    refuse(name, past_sequence_length=past_length, cache_indirection=cache_indirection)
    require_at_least(name, "num_heads", num_heads, 1)
    if keys is None:
        parts = _unpacked(name, queries, 3)
    else:
        parts = [queries, *(_unpacked(name, keys, 2) if values is None else (keys, values))]
    heads = _biased_heads(name, parts, projection_bias, num_heads)
    return _attended(name, heads, [past_keys, past_values], mask, bias, **attrs)


def _through_beams(operation: str, cache: Tensor, indirection: Tensor) -> Tensor:
    """Each beam's own history. `indirection` is [batch, beam, position], and names the beam that wrote each entry."""
    require_rank(operation, indirection, 3, 3)
    batch, beams, _ = indirection.shape
    writers = checked_lengths(operation, "cache_indirection", indirection[:, :, : cache.shape[2]], beams - 1)
    by_beam = ops.reshape(cache, (batch, beams, *cache.shape[1:]))
    return ops.reshape(ops.take_along_axis(by_beam, writers[:, :, None, :, None], 1), cache.shape)


@converts("DecoderMaskedMultiHeadAttention")
@with_attributes_of(_attended, without=["unidirectional"])
def decoder_masked_attention(
    queries: Tensor,
    keys: Tensor | None = None,
    values: Tensor | None = None,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    past_keys: Tensor | None = None,
    past_values: Tensor | None = None,
    past_length: Tensor | None = None,
    beam_width: Tensor | None = None,
    cache_indirection: Tensor | None = None,
    projection_bias: Tensor | None = None,
    *,
    num_heads: int,
    output_qk: int = 0,
    past_present_share_buffer: int = 0,
    **attrs: Any,
) -> list[Tensor]:
    """One step of decoding, over caches that keep their size. The shape of `cache_indirection` tells `beam_width`."""
    name = "DecoderMaskedMultiHeadAttention"
    require_at_least(name, "num_heads", num_heads, 1)
    require_rank(name, queries, 3, 3)
    ops.require_equal(queries.shape[1], 1, Complaint(name, "a single query", (queries.type,)))
    if keys is None or values is None:
        queries, keys, values = ops.split(queries, [queries.shape[2] // 3] * 3, 2)
    heads = _biased_heads(name, [queries, keys, values], projection_bias, num_heads)
    if past_keys is None:
        return _attended(name, heads, [None, past_values], mask, bias, **attrs)[: 4 if output_qk else 3]
    if past_values is None or past_length is None or not past_present_share_buffer:
        need = "past_value, past_sequence_length and past_present_share_buffer with past_key"
        raise ops.complain(name, need, "fewer", kind=ArgumentError)
    caches = [by_head(name, x, num_heads) for x in (past_keys, past_values)]
    start = ops.reshape(past_length, (1,))
    present = [update_cache(cache, new, start, axis=2) for cache, new in zip(caches, heads[1:], strict=True)]
    filled = one_size(past_length, "past_sequence_length")
    pasts = [cache[:, :, :filled] for cache in caches]
    if cache_indirection is not None:
        pasts = [_through_beams(name, past, cache_indirection) for past in pasts]
    elif beam_width is not None:
        complaint = Complaint(name, "cache_indirection for several beams", ("none",), ArgumentError)
        ops.require_at_most(one_size(beam_width, "beam_width"), 1, complaint)
    y, _, _, scores = _attended(name, heads, pasts, mask, bias, **attrs)
    return [y, *present, scores] if output_qk else [y, *present]
