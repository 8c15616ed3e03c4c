"""Layers that are one matrix: multiplied by, or looked up in."""

from collections.abc import Mapping
from typing import Any

from plait import ops
from plait.api.adapters import Adapter
from plait.errors import ArgumentError
from plait.nn import init
from plait.ops import Tensor
from plait.ops.sources import TensorLike
from plait.state.module import Module
from plait.state.variable import Parameter, Variable, setting


def linear(input: TensorLike, weight: TensorLike, bias: TensorLike | None = None) -> Tensor:
    """`input @ weight.T + bias`."""
    product = ops.matmul(input, ops.asarray(weight).T)
    return product if bias is None else product + bias


def embedding(input: TensorLike, weight: TensorLike, padding_idx: int | None = None) -> Tensor:
    """The rows of `weight` that `input` names. The row `padding_idx` gets no gradient."""
    indices, table = ops.asarray(input), ops.asarray(weight)
    rows = ops.take(table, indices)
    if padding_idx is None:
        return rows
    is_padding = ops.checked(indices, table.shape[0]) == padding_idx % table.shape[0]
    return ops.where(is_padding[..., None], ops.stop_gradient(rows), rows)


class Linear(Module):
    """`linear`, with a `weight` [out_features, in_features]."""

    lora: Adapter | None = None

    def __init__(self, in_features: int, out_features: int, bias: bool = True, *, dtype: Any = None) -> None:
        self.in_features, self.out_features = in_features, out_features
        self.weight = Parameter(init.by_fan((out_features, in_features), in_features, dtype))
        self.bias = Parameter(init.by_fan(out_features, in_features, dtype)) if bias else None

    def forward(self, input: TensorLike) -> Tensor:
        result, lora = linear(input, self.weight, self.bias), setting(self, "lora")
        return result if lora is None else (result + lora(input)).astype(result.dtype)

    @property
    def _adapters(self) -> Mapping[Variable, Adapter]:
        return {} if self.lora is None else {self.weight: self.lora}

    def _adapt(self, adapters: Mapping[Variable, Adapter]) -> None:
        self.lora = adapters.get(self.weight)


class Embedding(Module):
    """`embedding`, with a `weight` [num_embeddings, embedding_dim]. The row `padding_idx` starts as zeros."""

    def __init__(
        self, num_embeddings: int, embedding_dim: int, padding_idx: int | None = None, *, dtype: Any = None
    ) -> None:
        self.num_embeddings, self.embedding_dim, self.padding_idx = num_embeddings, embedding_dim, padding_idx
        table = init.normal((num_embeddings, embedding_dim), dtype=dtype)
        if padding_idx is not None:
            if padding_idx not in range(-num_embeddings, num_embeddings):
                need = f"padding_idx to be one of its {num_embeddings} rows"
                raise ops.complain("Embedding", need, padding_idx, kind=ArgumentError)
            table = ops.where(ops.iota(num_embeddings)[:, None] == padding_idx % num_embeddings, 0, table)
        self.weight = Parameter(table)

    def forward(self, input: TensorLike) -> Tensor:
        return embedding(input, self.weight, self.padding_idx)
