"""Attention. A query that may see no key gives zeros."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

from plait import ops
from plait.errors import DTypeError
from plait.ir import dtypes
from plait.ir.sizes import Size
from plait.layers.attention import biased_softmax
from plait.nn import init
from plait.nn.arguments import divisor, probability, strict
from plait.nn.dense import Linear, linear
from plait.nn.dropping import dropout as drop
from plait.ops import Tensor
from plait.ops.sources import TensorLike, floating
from plait.settings import count
from plait.state.module import Module
from plait.state.variable import Parameter


@strict
def scaled_dot_product_attention(
    query: TensorLike,
    key: TensorLike,
    value: TensorLike,
    attn_mask: TensorLike | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """For [..., queries, size] and [..., keys, size]. A mask of booleans is true where a query may look.

    A mask of floats is added to the scores. `is_causal` lets query i see only the keys up to i.
    """
    masks = [] if attn_mask is None else [_as_bias(attn_mask, allows=True)]
    dropout_p = probability("dropout_p", dropout_p)
    return _attend(floating(query), floating(key), floating(value), masks, dropout_p, is_causal, scale)[0]


def _attend(
    q: Tensor, k: Tensor, v: Tensor, biases: Sequence[Tensor], dropout: float, is_causal: bool, scale: float | None
) -> tuple[Tensor, Tensor]:
    """The result, and the weights."""
    if min(q.ndim, k.ndim, v.ndim) < 2:
        raise ops.complain("attention", "queries, keys and values of at least two axes", q.type, k.type, v.type)
    # In 16 bits the scores would overflow, or lose the digits that tell them apart.
    scores = ops.widened(q) @ ops.widened(k).mT
    scores = scores * (ops.asarray(q.type.shape[-1], scores.dtype) ** -0.5 if scale is None else scale)
    causal = [_as_bias(is_later(*scores.type.shape[-2:]), allows=False)] if is_causal else []

    def weigh(scores: Tensor) -> Tensor:
        return drop(ops.softmax(scores).astype(q.dtype), dropout)

    if not biases:
        weights = weigh(reduce(ops.add, causal, scores))
        return weights @ v, weights
    bias = reduce(ops.add, [*biases, *causal]).astype(scores.dtype)
    # Added by itself too, the causal mask lets the compiler skip the keys that it hides.
    weights, sees = biased_softmax(reduce(ops.add, causal, scores), bias, weigh)
    # Zeroing the result leaves the softmax between the products plain, so that they fuse.
    return ops.where(sees, weights @ v, 0), ops.where(sees, weights, 0)


def is_later(queries: Size, keys: Size) -> Tensor:
    return ops.iota(keys) > ops.iota(queries)[:, None]


def _as_bias(given: TensorLike, *, allows: bool) -> Tensor:
    mask = ops.asarray(given)
    if dtypes.is_integer(mask.dtype):
        raise ops.complain("attention", "a mask of booleans or floats", mask.type, kind=DTypeError)
    return mask if dtypes.is_float(mask.dtype) else ops.where(mask if allows else ~mask, 0.0, -math.inf)


class MultiheadAttention(Module):
    """Attention with several heads between projections. Keys and values may have sizes of their own."""

    @strict
    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        *,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        dtype: Any = None,
    ) -> None:
        self.embed_dim = embed_dim
        self.num_heads = divisor("MultiheadAttention", "num_heads", num_heads, embed_dim=embed_dim)
        self.dropout, self.batch_first = probability("dropout", dropout), batch_first

        def matrix(rows: int, columns: int) -> Parameter:
            return Parameter(init.xavier_uniform((rows, columns), dtype=dtype))

        widths = (
            embed_dim,
            *(embed_dim if n is None else count(name, n) for name, n in (("kdim", kdim), ("vdim", vdim))),
        )
        self.in_proj_weight = matrix(3 * embed_dim, embed_dim) if len(set(widths)) == 1 else None
        if self.in_proj_weight is None:
            self.q_proj_weight, self.k_proj_weight, self.v_proj_weight = (matrix(embed_dim, n) for n in widths)
        self.in_proj_bias = Parameter(init.zeros(3 * embed_dim, dtype=dtype)) if bias else None
        self.out_proj = Linear(embed_dim, embed_dim, bias=False, dtype=dtype)
        self.out_proj.bias = Parameter(init.zeros(embed_dim, dtype=dtype)) if bias else None

    def forward(
        self,
        query: TensorLike,
        key: TensorLike,
        value: TensorLike,
        key_padding_mask: TensorLike | None = None,
        need_weights: bool = True,
        attn_mask: TensorLike | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """The result and the weights, from inputs [length, batch, size], whose batch may be left out.

        The masks are [batch, keys], and [queries, keys] or [batch * heads, queries, keys]. Their booleans are true
        where a query may *not* look.
        """
        inputs = [floating(x) for x in (query, key, value)]
        if {x.ndim for x in inputs} not in ({2}, {3}):
            raise ops.complain("MultiheadAttention", "inputs all of rank 2 or all of rank 3", *(x.type for x in inputs))
        axis = 1 if self.batch_first and inputs[0].ndim == 3 else 0
        projected = self._projected(inputs, is_one=query is key is value)
        size = self.embed_dim // self.num_heads
        q, k, v = (
            ops.moveaxis(ops.reshape(x, (*x.type.shape[:-1], self.num_heads, size)), axis, -2) for x in projected
        )
        biases = self._biases(q, k, key_padding_mask, attn_mask)
        heads, weights = _attend(q, k, v, biases, self.dropout if self.training else 0, is_causal, None)
        heads = ops.moveaxis(heads, -2, axis)
        result = self.out_proj(ops.reshape(heads, (*heads.type.shape[:-2], self.embed_dim)))
        return result, (ops.mean(weights, -3) if average_attn_weights else weights) if need_weights else None

    def _projected(self, inputs: Sequence[Tensor], *, is_one: bool) -> list[Tensor]:
        thirds = [slice(i * self.embed_dim, (i + 1) * self.embed_dim) for i in range(3)]
        if self.in_proj_weight is None:
            weights: Sequence[TensorLike] = self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
        elif is_one:
            together = linear(inputs[0], self.in_proj_weight, self.in_proj_bias)
            return [together[..., third] for third in thirds]
        else:
            weights = [self.in_proj_weight[third] for third in thirds]
        biases = [None if self.in_proj_bias is None else self.in_proj_bias[third] for third in thirds]
        return list(map(linear, inputs, weights, biases))

    def _biases(self, q: Tensor, k: Tensor, padding: TensorLike | None, mask: TensorLike | None) -> list[Tensor]:
        def fitted(name: str, bias: Tensor, shape: Sequence[Size]) -> Tensor:
            return ops.conform(bias, shape, ops.Complaint("MultiheadAttention", f"{name} {list(shape)}", (bias.type,)))

        (*batch, heads, queries, _), keys, biases = q.type.shape, k.type.shape[-2], []
        if padding is not None:
            bias = fitted("a key_padding_mask", _as_bias(padding, allows=False), (*batch, keys))
            biases.append(bias[..., None, None, :])
        if mask is not None:
            bias = _as_bias(mask, allows=False)
            if bias.ndim == 2:
                biases.append(fitted("an attn_mask", bias, (queries, keys)))
            else:
                bias = fitted("an attn_mask", bias, (batch[0] * heads if batch else heads, queries, keys))
                biases.append(ops.reshape(bias, (*batch, heads, queries, keys)))
        return biases
