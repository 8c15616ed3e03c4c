"""Attention over tensors of [batch, heads, tokens, head size]."""

import math
from typing import Any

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


def causal_attention(queries: Tensor, keys: Tensor, values: Tensor, window: int | None, dropout: nn.Dropout) -> Tensor:
    """The queries are those of the last tokens. Each sees the `window` of keys that ends at its own, or all to it.

    Where several heads of queries share one of keys, they become its rows, so the keys are never repeated.
    """
    batch, heads, count, size = queries.shape
    if window is not None:
        recent: Any = slice(-(window + count - 1), None)
        keys, values = keys[:, :, recent], values[:, :, recent]
    _, shared, length, _ = keys.shape
    group, visible = heads // shared, None
    if count != 1:
        distance = plait.tile(plait.arange(length - count, length), (group,))[:, None] - plait.arange(length)
        visible = distance >= 0 if window is None else (distance >= 0) & (distance < window)
    rows = queries.reshape(batch, shared, group * count, size)
    return attention(rows, keys, values, visible, dropout).reshape(queries.shape)
