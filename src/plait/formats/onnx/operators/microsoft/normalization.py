"""Layer normalisations that include the sum before them."""

from plait import ops
from plait.formats.onnx.operators.microsoft.domain import converts, plus, refuse
from plait.formats.onnx.operators.normalization import layer_normalization, rms_normalization
from plait.formats.onnx.operators.quantization import dequantize
from plait.formats.source.arguments import chosen, from_start, require_rank
from plait.ir import dtypes
from plait.ops import Tensor


@converts("SkipLayerNormalization")
def skip_layer_normalization(
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Tensor]:
    total = plus(plus(ops.widened(x), skip), bias)
    y, mean, inverse = layer_normalization(total, scale, shift, epsilon=epsilon, outputs=3)
    return [y.astype(x.dtype), mean, inverse, total.astype(x.dtype)]


@converts("SkipSimplifiedLayerNormalization")
def skip_rms_normalization(
    x: Tensor, skip: Tensor, scale: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> list[Tensor]:
    """The second output is the mean that was taken away, which is none."""
    total = plus(plus(ops.widened(x), skip), bias)
    y, inverse = rms_normalization(total, scale.astype(total.dtype), epsilon=epsilon)
    return [y.astype(x.dtype), ops.full(inverse.shape, 0, inverse.dtype), inverse, total.astype(x.dtype)]


def _embedded(table: Tensor, ids: Tensor) -> Tensor:
    require_rank("EmbedLayerNormalization", table, 2, 2)
    return ops.take(table, from_start(ids, table.shape[0]))


def _mask_lengths(ids: Tensor, mask: Tensor | None) -> Tensor:
    lengths = ops.full(ids.shape[:1], 0) if mask is None else ops.sum(ops.broadcast_to(mask, ids.shape) == 1, 1)
    return lengths.astype(dtypes.int32)


@converts("EmbedLayerNormalization")
def embed_layer_normalization(
    ids: Tensor,
    segment_ids: Tensor | None,
    word_table: Tensor,
    position_table: Tensor,
    segment_table: Tensor | None,
    scale: Tensor,
    shift: Tensor,
    mask: Tensor | None = None,
    positions: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Tensor]:
    """`mask_index_type` only says whether the second output is wanted."""
    name = "EmbedLayerNormalization"
    require_rank(name, ids, 2, 2)
    chosen(name, "mask_index_type", str(mask_index_type), ("0", "1"))
    total = ops.widened(_embedded(word_table, ids))
    total = plus(total, _embedded(position_table, ops.iota(ids.shape[1]) if positions is None else positions))
    if segment_ids is not None and segment_table is not None:
        total = plus(total, _embedded(segment_table, segment_ids))
    else:
        refuse(f"{name} with half of its segment inputs", segment_ids=segment_ids, segment_embedding=segment_table)
    (y,) = layer_normalization(total, scale, shift, epsilon=epsilon, outputs=1)
    return [y.astype(word_table.dtype), _mask_lengths(ids, mask), total.astype(word_table.dtype)]


@converts("QEmbedLayerNormalization")
def quantized_embed_layer_normalization(
    ids: Tensor,
    segment_ids: Tensor | None,
    word_table: Tensor,
    position_table: Tensor,
    segment_table: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor | None,
    word_scale: Tensor,
    position_scale: Tensor,
    segment_scale: Tensor | None,
    gamma_scale: Tensor,
    beta_scale: Tensor,
    word_zero: Tensor,
    position_zero: Tensor,
    segment_zero: Tensor | None,
    gamma_zero: Tensor,
    beta_zero: Tensor,
    *,
    epsilon: float = 1e-12,
) -> list[Tensor]:
    """Only the rows that are looked up are dequantised."""
    name = "QEmbedLayerNormalization"
    require_rank(name, ids, 2, 2)
    total = dequantize(_embedded(word_table, ids), word_scale, word_zero)
    total = plus(total, dequantize(_embedded(position_table, ops.iota(ids.shape[1])), position_scale, position_zero))
    if segment_ids is not None and segment_table is not None and segment_scale is not None:
        total = plus(total, dequantize(_embedded(segment_table, segment_ids), segment_scale, segment_zero))
    else:
        refuse(f"{name} with part of its segment inputs", segment_ids=segment_ids, segment_embedding=segment_table)
    scale = dequantize(gamma, gamma_scale, gamma_zero)
    shift = dequantize(beta, beta_scale, beta_zero)
    return [*layer_normalization(total, scale, shift, epsilon=epsilon, outputs=1), _mask_lengths(ids, mask)]
