"""The blocks of Vaswani et al., "Attention is all you need" (2017). Masks are as for `MultiheadAttention`."""

import copy
import math
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

from plait import ops
from plait.array.arguments import float_type, one_size, require_choice
from plait.errors import DTypeError
from plait.ir.sizes import Size
from plait.nn import init
from plait.nn.activations import gelu, relu
from plait.nn.arguments import strict
from plait.nn.attention import MultiheadAttention, is_later
from plait.nn.dense import Linear
from plait.nn.dropping import dropout as drop
from plait.nn.normalization import LayerNorm
from plait.ops import Tensor
from plait.ops.sources import TensorLike
from plait.settings import count
from plait.state.module import Module

_Function = Callable[[Tensor], Tensor]
_Mask = TensorLike | None
_ACTIVATIONS: dict[str, _Function] = {"relu": relu, "gelu": gelu}


class _Block(Module):
    _decodes: ClassVar[bool]

    @strict
    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | _Function = "relu",
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        *,
        dtype: Any = None,
    ) -> None:
        if not callable(activation):
            require_choice(type(self).__name__, "activation", activation, list(_ACTIVATIONS))
        self.activation, self.dropout, self.norm_first = activation, dropout, norm_first
        attention = partial(MultiheadAttention, d_model, nhead, dropout, bias, batch_first=batch_first, dtype=dtype)
        norm = partial(LayerNorm, d_model, layer_norm_eps, bias=bias, dtype=dtype)
        self.self_attn = attention()
        if self._decodes:
            self.multihead_attn = attention()
        self.linear1 = Linear(d_model, dim_feedforward, bias, dtype=dtype)
        self.linear2 = Linear(dim_feedforward, d_model, bias, dtype=dtype)
        self.norm1, self.norm2 = norm(), norm()
        if self._decodes:
            self.norm3 = norm()

    def _residual(self, x: Tensor, norm: Module, branch: _Function) -> Any:
        change = drop(branch(norm(x) if self.norm_first else x), self.dropout, self.training)
        return x + change if self.norm_first else norm(x + change)

    def _feed_forward(self, x: Tensor) -> Any:
        activation = self.activation if callable(self.activation) else _ACTIVATIONS[self.activation]
        return self.linear2(drop(activation(self.linear1(x)), self.dropout, self.training))


def _attending(attention: Module, memory: TensorLike | None, mask: _Mask, padding: _Mask, is_causal: bool) -> _Function:
    """Attention to `memory`, or without one, of a sequence to itself."""

    def branch(x: Tensor) -> Any:
        seen = x if memory is None else memory
        return attention(x, seen, seen, padding, need_weights=False, attn_mask=mask, is_causal=is_causal)[0]

    return branch


class TransformerEncoderLayer(_Block):
    """Self-attention and a feed-forward network, each with a residual connection and a norm."""

    _decodes = False

    def forward(
        self, src: TensorLike, src_mask: _Mask = None, src_key_padding_mask: _Mask = None, is_causal: bool = False
    ) -> Any:
        to_itself = _attending(self.self_attn, None, src_mask, src_key_padding_mask, is_causal)
        return self._residual(self._residual(ops.asarray(src), self.norm1, to_itself), self.norm2, self._feed_forward)


class TransformerDecoderLayer(_Block):
    """An encoder layer that, between its two parts, also attends to the encoder's `memory`."""

    _decodes = True

    def forward(
        self,
        tgt: TensorLike,
        memory: TensorLike,
        tgt_mask: _Mask = None,
        memory_mask: _Mask = None,
        tgt_key_padding_mask: _Mask = None,
        memory_key_padding_mask: _Mask = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Any:
        to_itself = _attending(self.self_attn, None, tgt_mask, tgt_key_padding_mask, tgt_is_causal)
        to_memory = _attending(self.multihead_attn, memory, memory_mask, memory_key_padding_mask, memory_is_causal)
        x = self._residual(self._residual(ops.asarray(tgt), self.norm1, to_itself), self.norm2, to_memory)
        return self._residual(x, self.norm3, self._feed_forward)


class _Stack(Module):
    def __init__(self, layer: Module, num_layers: int, norm: Module | None) -> None:
        if not (callable(layer) and (norm is None or callable(norm))):
            got = f"a {type(layer).__name__}", f"a {type(norm).__name__}"
            raise ops.complain(type(self).__name__, "modules as its layer and its norm", *got, kind=DTypeError)
        self.layers, self.norm = [copy.deepcopy(layer) for _ in range(count("num_layers", num_layers, least=0))], norm

    def _through(self, x: TensorLike, *args: Any, **kwargs: Any) -> Any:
        for layer in self.layers:
            x = layer(x, *args, **kwargs)
        return x if self.norm is None else self.norm(x)


class TransformerEncoder(_Stack):
    """Copies of one layer, and perhaps a last norm."""

    @strict
    def __init__(self, encoder_layer: Module, num_layers: int, norm: Module | None = None) -> None:
        super().__init__(encoder_layer, num_layers, norm)

    def forward(
        self, src: TensorLike, mask: _Mask = None, src_key_padding_mask: _Mask = None, is_causal: bool = False
    ) -> Any:
        return self._through(src, mask, src_key_padding_mask, is_causal)


class TransformerDecoder(_Stack):
    """Copies of one layer, and perhaps a last norm. It is called with that layer's arguments."""

    @strict
    def __init__(self, decoder_layer: Module, num_layers: int, norm: Module | None = None) -> None:
        super().__init__(decoder_layer, num_layers, norm)

    def forward(self, tgt: TensorLike, memory: TensorLike, *args: Any, **kwargs: Any) -> Any:
        return self._through(tgt, memory, *args, **kwargs)


class Transformer(Module):
    """An encoder and a decoder, without embeddings. The matrices start by `xavier_uniform`."""

    @strict
    def __init__(
        self,
        d_model: int = 512,
        nhead: int = 8,
        num_encoder_layers: int = 6,
        num_decoder_layers: int = 6,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | _Function = "relu",
        *,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        dtype: Any = None,
    ) -> None:
        settings = d_model, nhead, dim_feedforward, dropout, activation, layer_norm_eps, batch_first, norm_first, bias
        norm = partial(LayerNorm, d_model, layer_norm_eps, bias=bias, dtype=dtype)
        self.encoder = TransformerEncoder(TransformerEncoderLayer(*settings, dtype=dtype), num_encoder_layers, norm())
        self.decoder = TransformerDecoder(TransformerDecoderLayer(*settings, dtype=dtype), num_decoder_layers, norm())
        for parameter in self.parameters().values():
            if parameter.ndim > 1:
                parameter.value = init.xavier_uniform(parameter.shape, dtype=dtype)

    def forward(
        self,
        src: TensorLike,
        tgt: TensorLike,
        src_mask: _Mask = None,
        tgt_mask: _Mask = None,
        memory_mask: _Mask = None,
        src_key_padding_mask: _Mask = None,
        tgt_key_padding_mask: _Mask = None,
        memory_key_padding_mask: _Mask = None,
        src_is_causal: bool = False,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Any:
        memory = self.encoder(src, src_mask, src_key_padding_mask, src_is_causal)
        masks = tgt_mask, memory_mask, tgt_key_padding_mask, memory_key_padding_mask
        return self.decoder(tgt, memory, *masks, tgt_is_causal, memory_is_causal)

    @staticmethod
    def generate_square_subsequent_mask(sz: Size, *, dtype: Any = None) -> Tensor:
        """The mask that `is_causal` stands for, as floats."""
        sz = one_size("a mask", sz)
        return ops.where(is_later(sz, sz), -math.inf, 0.0).astype(float_type("a mask", dtype))
