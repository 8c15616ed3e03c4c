"""Attention with a recurrent state, and attention whose scores the model changes itself."""

from plait import ops
from plait.errors import ArgumentError, FormatError
from plait.formats.onnx.operators.attention import by_head, grouped_product
from plait.formats.source.arguments import chosen, named_type, require_at_least, require_rank
from plait.formats.source.converters import Subgraph, converts
from plait.ir import dtypes
from plait.ops import Complaint, Tensor
from plait.ops.loops import Tensors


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
