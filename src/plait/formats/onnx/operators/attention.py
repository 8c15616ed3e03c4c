"""Attention and its variants, rotary embedding, and the update of a KV cache."""

from functools import reduce

import numpy as np

from plait import ops
from plait.errors import ArgumentError, FormatError
from plait.formats.source.arguments import (
    checked_lengths,
    chosen,
    from_start,
    named_type,
    require_at_least,
    require_rank,
)
from plait.formats.source.converters import Subgraph, converts
from plait.ir import dtypes, sizes
from plait.ir.sizes import Shape, Size
from plait.layers.attention import biased_softmax
from plait.ops import Complaint, Padding, Tensor
from plait.ops.loops import Tensors
from plait.ops.shapes import along


def by_head(operation: str, x: Tensor, heads: int) -> Tensor:
    """`x` as [batch, head, position, feature]."""
    require_rank(operation, x, 3, 4)
    if x.ndim == 4:
        if heads:
            ops.require_equal(x.shape[1], heads, Complaint(operation, f"{heads} heads", (x.type,)))
        return x
    require_at_least(operation, "the number of heads", heads, 1)
    return ops.moveaxis(ops.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), 2, 1)


def heads_joined(x: Tensor) -> Tensor:
    batch, heads, length, features = x.shape
    return ops.reshape(ops.moveaxis(x, 1, 2), (batch, length, heads * features))


def grouped_product(a: Tensor, b: Tensor) -> Tensor:
    """Each head of `b` serves several neighbours in `a`, which become more rows rather than copy `b`."""
    batch, heads, rows, inner = a.shape
    complaint = Complaint("Attention", "a whole number of query heads for each key head", (heads, b.shape[1]))
    ops.require_equal(heads // sizes.maximum(b.shape[1], 1) * b.shape[1], heads, complaint)
    product = ops.reshape(a, (batch, b.shape[1], heads // sizes.maximum(b.shape[1], 1) * rows, inner)) @ b
    return ops.reshape(product, (batch, heads, rows, b.shape[3]))


def _visible(shape: Shape, offset: Tensor, before: int, after: int) -> list[Tensor]:
    """Which keys lie close enough to each query. A bound of -1 is none."""
    distance = ops.positions(shape, 3) - (ops.positions(shape, 2) + offset)
    return [side <= bound for side, bound in ((-distance, before), (distance, after)) if bound >= 0]


def _bias(scores: Tensor, mask: Tensor | None, allowed: list[Tensor], opset: int) -> Tensor | None:
    bias = None
    if mask is not None:
        require_rank("Attention", mask, 1, 4)
        # From opset 24 a short mask hides the keys past its end. Before, it can only broadcast.
        missing = scores.shape[3] - mask.shape[-1] if opset >= 24 else 0
        ops.require_at_most(0, missing, Complaint("Attention", "a mask no longer than the keys", (mask.type,)))
        if mask.dtype == dtypes.bool_:
            mask = ops.where(mask, 0.0, -np.inf)
        bias = ops.pad(mask.astype(scores.dtype), {mask.ndim - 1: Padding(high=missing)}, -np.inf)
    if not allowed:
        return bias
    return ops.where(reduce(ops.bitwise_and, allowed), 0.0 if bias is None else bias, -np.inf).astype(scores.dtype)


@converts("Attention")
def attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None = None,
    past_keys: Tensor | None = None,
    past_values: Tensor | None = None,
    key_counts: Tensor | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
    opset: int,
) -> list[Tensor]:
    name = "Attention"
    chosen(name, "qk_matmul_output_mode", str(qk_matmul_output_mode), ("0", "1", "2", "3"))
    require_at_least(name, "window sizes", min(left_window_size, right_window_size), -1)
    q = ops.widened(by_head(name, queries, q_num_heads))
    keys, values = (by_head(name, x, kv_num_heads) for x in (keys, values))
    past: Size = 0
    if past_keys is not None and past_values is not None and key_counts is None:
        keys, values = ops.concat([past_keys, keys], 2), ops.concat([past_values, values], 2)
        past = past_keys.shape[2]
    elif past_keys is not None or past_values is not None:
        need = "past_key and past_value together, and without nonpad_kv_seqlen"
        raise ops.complain(name, need, "another combination", kind=ArgumentError)

    factor = 1 / ops.sqrt(ops.asarray(q.shape[3], q.dtype)) if scale is None else scale
    raw = grouped_product(q, keys.astype(q.dtype).mT) * factor
    capped = softcap * ops.tanh(raw / softcap) if softcap else raw
    allowed, offset = [], ops.asarray(past)
    if key_counts is not None:
        key_counts = checked_lengths(name, "nonpad_kv_seqlen", key_counts, keys.shape[2])
        offset = along(key_counts, 0, q) - q.shape[2]
        allowed.append(ops.positions(raw.shape, 3) < along(key_counts, 0, q))
    allowed += _visible(raw.shape, offset, left_window_size, 0 if is_causal else right_window_size)
    bias = _bias(raw, mask, allowed, opset)
    scores = capped if bias is None else capped + ops.broadcast_to(bias, raw.shape)
    precision = q.dtype if softmax_precision is None else named_type(softmax_precision, "softmax_precision")
    precision = dtypes.promote(precision, q.dtype)

    def weigh(scores: Tensor) -> Tensor:
        return ops.softmax(scores.astype(precision)).astype(q.dtype)

    # Where positions alone leave each query a key, their mask stands by itself, and the keys that it hides are skipped.
    leaves_a_key = key_counts is None and (left_window_size < 0 or sizes.at_most(q.shape[2] + past, keys.shape[2]))
    if leaves_a_key and allowed:
        banded = capped + ops.where(reduce(ops.bitwise_and, allowed), 0.0, -np.inf).astype(capped.dtype)
    else:
        banded = capped
    if bias is None or (leaves_a_key and mask is None):
        weights, sees = weigh(banded), None
    else:
        weights, sees = biased_softmax(banded, bias, weigh)
    y = grouped_product(weights, values.astype(q.dtype)).astype(queries.dtype)
    if sees is not None:
        # Zeroing the result leaves the softmax between the products plain.
        y, weights = ops.where(sees, y, 0), ops.where(sees, weights, 0)
    stage = (raw, capped, scores, weights)[qk_matmul_output_mode].astype(queries.dtype)
    return [y if queries.ndim == 4 else heads_joined(y), keys, values, stage]


@converts("RotaryEmbedding")
def rotary_embedding(
    x: Tensor,
    cosines: Tensor,
    sines: Tensor,
    positions: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    name = "RotaryEmbedding"
    require_at_least(name, "rotary_embedding_dim", rotary_embedding_dim, 0)
    require_rank(name, cosines, 1)
    heads = ops.widened(by_head(name, x, num_heads))
    width = rotary_embedding_dim or heads.shape[3]
    turned, rest = ops.split(heads, [width, heads.shape[3] - width], 3)
    if positions is not None:
        positions = from_start(positions, cosines.shape[0])
        cosines, sines = ops.take(cosines, positions), ops.take(sines, positions)
    cos, sin = (ops.broadcast_to(t, (heads.shape[0], heads.shape[2], width // 2))[:, None] for t in (cosines, sines))
    pair_axis = 4 if interleaved else 3
    pairs = ops.reshape(turned, (*heads.shape[:3], *((width // 2, 2) if interleaved else (2, width // 2))))
    a, b = (ops.take(pairs, i, pair_axis) for i in range(2))
    turned = ops.reshape(ops.stack([a * cos - b * sin, a * sin + b * cos], pair_axis), turned.shape)
    y = ops.concat([turned, rest], 3).astype(x.dtype)
    return y if x.ndim == 4 else heads_joined(y)


@converts("TensorScatter")
def update_cache(
    cache: Tensor, update: Tensor, starts: Tensor | None = None, *, axis: int = -2, mode: str = "linear"
) -> Tensor:
    name = "TensorScatter"
    axis = ops.normalize_axis(name, axis, cache)
    require_at_least(name, "an axis", axis, 1)
    require_rank(name, update, cache.ndim, cache.ndim)
    room, length = cache.shape[axis], update.shape[axis]
    complaint = Complaint(name, "an update that fits in the cache", (update.type, cache.type))
    ops.require_at_most(length, room, complaint)
    update = ops.conform(update, (*cache.shape[:axis], length, *cache.shape[axis + 1 :]), complaint)
    starts = ops.asarray(0) if starts is None else along(starts, 0, cache)
    if chosen(name, "mode", mode, ("linear", "circular")) == "circular":
        sources = (ops.positions(cache.shape, axis) - starts) % room
    else:
        sources = ops.positions(cache.shape, axis) - checked_lengths(name, "write_indices", starts, room - length)
    written = (sources >= 0) & (sources < length)
    # One element of padding gives the other places something to read, even from an empty update.
    padded = ops.pad(update, {axis: Padding(high=1)})
    return ops.where(written, ops.take_along_axis(padded, ops.where(written, sources, length), axis), cache)


@converts("LinearAttention")
def linear_attention(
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
    update_rule: str = "gated_delta",
    v_num_heads: int = 0,
    outputs: int,
) -> list[Tensor]:
    """`chunk_size` is a hint that changes no result."""
    name, heads = "LinearAttention", v_num_heads or kv_num_heads
    chosen(name, "update_rule", update_rule, ("linear", "gated", "delta", "gated_delta"))
    if ("gated" in update_rule, "delta" in update_rule) != (decay is not None, beta is not None):
        raise ops.complain(name, "decay only if gated, and beta only with delta", update_rule, kind=ArgumentError)
    require_at_least(name, "numbers of heads", min(q_num_heads, kv_num_heads, heads), 1)
    if q_num_heads % kv_num_heads or heads % kv_num_heads or (v_num_heads and q_num_heads != kv_num_heads):
        raise ops.complain(name, "heads in whole groups", q_num_heads, kv_num_heads, heads, kind=ArgumentError)

    def by_token(x: Tensor, own: int, wanted: int) -> Tensor:
        """`x` as [position, batch, head, row, feature]. Heads are repeated, or become rows, to make `wanted`."""
        require_rank(name, x, 3, 3)
        x = ops.moveaxis(by_head(name, x.astype(dtypes.float32), own), 2, 0)
        x = ops.broadcast_to(x[:, :, :, None], (*x.shape[:3], max(wanted // own, 1), x.shape[3]))
        return ops.reshape(x, (*x.shape[:2], wanted, max(own // wanted, 1), x.shape[4]))

    rows = {"q": by_token(queries, q_num_heads, heads), "k": by_token(keys, kv_num_heads, heads)}
    rows["v"] = by_token(values, heads, heads)
    if decay is not None:
        rows["decay"] = ops.exp(by_token(decay, heads, heads)).mT
    if beta is not None:
        rows["beta"] = ops.moveaxis(beta.astype(dtypes.float32), 1, 0)[..., None, None]
    length, batch, _, _, width = rows["k"].shape
    shape = (batch, heads, width, rows["v"].shape[4])
    if past is not None:
        past = ops.conform(past, shape, Complaint(name, "a state for each head", (past.type, keys.type, values.type)))

    def step(carry: Tensors, slices: Tensors) -> tuple[Tensors, Tensors]:
        token = dict(zip(rows, slices, strict=True))
        state = carry[0] * token["decay"] if "decay" in token else carry[0]
        update = token["beta"] * (token["v"] - token["k"] @ state) if "beta" in token else token["v"]
        state = state + token["k"].mT * update
        return [state], [token["q"] @ state, *[state] * (outputs > 2)]

    first = ops.full(shape, 0.0) if past is None else past.astype(dtypes.float32)
    (last,), (y, *states) = ops.scan(step, [first], list(rows.values()), length)
    y = ops.reshape(ops.moveaxis(y, 0, 1), (batch, length, y.shape[2] * y.shape[3] * y.shape[4]))
    y = y * (scale or 1 / ops.sqrt(ops.asarray(width, y.dtype)))
    kept = [last, *(ops.moveaxis(x, 0, 1) for x in states)]
    return [y.astype(queries.dtype), *(x.astype((queries if past is None else past).dtype) for x in kept)]


@converts("FlexAttention", domain="ai.onnx.preview")
def flex_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    *,
    prob_mod: Subgraph | None = None,
    scale: float | None = None,
    score_mod: Subgraph | None = None,
    softmax_precision: int | None = None,
) -> Tensor:
    for x in (queries, keys, values):
        require_rank("FlexAttention", x, 4, 4)
    q = ops.widened(queries)
    precision = q.dtype if softmax_precision is None else named_type(softmax_precision, "softmax_precision")
    factor = 1 / ops.sqrt(ops.asarray(q.shape[3], q.dtype)) if scale is None else scale
    scores = (grouped_product(q, keys.astype(q.dtype).mT) * factor).astype(precision)
    weights = _modified(ops.softmax(_modified(scores, score_mod)), prob_mod)
    return grouped_product(weights.astype(q.dtype), values.astype(q.dtype)).astype(queries.dtype)


def _modified(x: Tensor, modifier: Subgraph | None) -> Tensor:
    results = [x] if modifier is None else modifier(x)
    if len(results) != 1 or not isinstance(y := results[0], Tensor) or y.dtype != x.dtype:
        raise ops.complain("FlexAttention", f"a modifier that returns one {x.type}", "another", kind=FormatError)
    return ops.conform(y, x.shape, Complaint("FlexAttention", "a modifier that keeps the shape", (x.type, y.type)))
