"""Attention over tensors of [batch, heads, tokens, head size]."""

import math

import plait
from plait import Tensor, nn


def split_heads(x: Tensor, size: int) -> Tensor:
    batch, count, width = x.shape
    return plait.moveaxis(x.reshape(batch, count, width // size, size), 2, 1)


def join_heads(x: Tensor) -> Tensor:
    batch, heads, count, size = x.shape
    return plait.moveaxis(x, 1, 2).reshape(batch, count, heads * size)


def attention(queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor | None, dropout: nn.Dropout) -> Tensor:
    scores = queries @ keys.mT / math.sqrt(int(keys.shape[-1]))
    if visible is not None:
        # Minus infinity would make NaN of a row that is all padding.
        scores = plait.where(visible, scores, plait.finfo(scores.dtype).min)
    return dropout(nn.softmax(scores)) @ values
