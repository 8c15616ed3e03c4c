"""Matrices in 8 or 4 bits an element. Kernels decode them as they go, so less memory is read for each token."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

import plait
from plait import Tensor, nn
from plait.nn.weights import LazyArray

_Matrix: TypeAlias = NDArray[Any] | LazyArray
_BLOCK = 32
# Where the largest element of a block may land among the codes -8 to 7. Beyond -8 it is clipped, to spare the rest.
_PEAK_CODES = np.linspace(-9, -7, 8, dtype=np.float32)
_ELEMENTS_A_SLAB = 1 << 15


class Int8(nn.Module):
    """Signed bytes [out, in], with a scale for each row."""

    def __init__(self, matrix: _Matrix) -> None:
        self.codes, self.scales = _in_slabs(_to_int8, matrix)

    def forward(self, x: Tensor) -> Tensor:
        return x @ self.codes.astype(x.dtype).mT * self.scales

    def rows(self, ids: Any) -> Tensor:
        return self.codes[ids] * self.scales[ids][..., None]


class Int4(nn.Module):
    """Blocks of 32 elements with a scale. A block's first half is in the low bits of its 16 bytes, plus 8."""

    def __init__(self, matrix: _Matrix) -> None:
        self.codes, self.scales = _in_slabs(_to_int4, matrix)

    def forward(self, x: Tensor) -> Tensor:
        halves = (self.codes[..., None, :] >> plait.asarray([[0], [4]], plait.uint8)) & 15
        blocks = (halves.astype(x.dtype) - 8) * self.scales.astype(x.dtype)[..., None, None]
        return x @ blocks.reshape(blocks.shape[0], -1).mT


class CompressedLinear(nn.Module):
    def __init__(self, matrix: Int8 | Int4, bias: plait.Parameter | None) -> None:
        self.matrix, self.bias = matrix, bias

    def forward(self, x: Tensor) -> Tensor:
        return self.matrix(x) if self.bias is None else self.matrix(x) + self.bias


class CompressedEmbedding(nn.Module):
    def __init__(self, matrix: Int8) -> None:
        self.matrix = matrix

    def forward(self, ids: Any) -> Tensor:
        return self.matrix.rows(ids)


def compress(model: nn.Module, kind: type[Int8 | Int4], sources: Mapping[plait.Variable, _Matrix]) -> None:
    """Replaces the linear layers and embeddings, whose matrices are in `sources`.

    Tables and the layer that makes logits get 8 bits in any case.
    """
    layers = [(owner, *item) for owner in model.modules().values() for item in vars(owner).items()]
    tables = {x.weight: Int8(sources[x.weight]) for _, _, x in layers if isinstance(x, nn.Embedding)}
    for owner, name, layer in layers:
        if isinstance(layer, nn.Embedding):
            setattr(owner, name, CompressedEmbedding(tables[layer.weight]))
        elif isinstance(layer, nn.Linear):
            chosen = Int8 if name in ("lm_head", "classifier") else kind
            if chosen is Int4 and layer.in_features % _BLOCK:
                raise plait.UnsupportedError(
                    f"int4 needs blocks of {_BLOCK} inputs, but {name} has {layer.in_features}."
                )
            matrix = tables.get(layer.weight) or chosen(sources[layer.weight])
            setattr(owner, name, CompressedLinear(matrix, layer.bias))


_compiled = functools.partial(plait.jit, threads=1, dynamic=True)


@_compiled
def _to_int8(matrix: Tensor) -> tuple[Tensor, Tensor]:
    rows = matrix.astype(plait.float32)
    scales = plait.max(abs(rows), axis=-1) / 127
    return plait.round(rows * _reciprocal(scales)[:, None]).astype(plait.int8), scales


@_compiled
def _to_int4(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Tries several ways to round each block, and keeps the one whose least-squares scale leaves the least error."""
    blocks = matrix.astype(plait.float32).reshape(matrix.shape[0], matrix.shape[1] // _BLOCK, _BLOCK)
    low, high = plait.min(blocks, axis=-1), plait.max(blocks, axis=-1)
    per_peak = _reciprocal(plait.where(high > -low, high, low))
    scales = best = plait.zeros_like(low)
    for code in _PEAK_CODES:
        codes = _rounded(blocks, per_peak * code)
        overlap = plait.sum(blocks * codes, axis=-1)
        scale = overlap * _reciprocal(plait.sum(codes * codes, axis=-1))
        explained = overlap * scale
        scales, best = plait.where(explained > best, scale, scales), plait.maximum(explained, best)
    scales = scales.astype(plait.float16)
    codes = (_rounded(blocks, _reciprocal(scales.astype(plait.float32))) + 8).astype(plait.uint8)
    return codes[..., : _BLOCK // 2] | codes[..., _BLOCK // 2 :] << 4, scales


def _rounded(blocks: Tensor, factors: Tensor) -> Tensor:
    return plait.clip(plait.round(blocks * factors[..., None]), -8, 7)


def _reciprocal(x: Tensor) -> Tensor:
    return plait.where(x == 0, 0, 1 / x)


def _in_slabs(encode: Callable[..., tuple[Tensor, ...]], matrix: _Matrix) -> list[plait.Variable]:
    """Reads and encodes a few rows at a time, so that the matrix is never in memory as a whole."""
    if isinstance(matrix, LazyArray) and matrix.is_transposed:
        matrix = np.asarray(matrix)  # Each of its rows is spread over all its bytes.
    results: list[NDArray[Any]] = []
    height = matrix.shape[0]
    count = min(height, math.prod(matrix.shape) // _ELEMENTS_A_SLAB + 1)
    for slab in range(count):
        rows = slice(slab * height // count, (slab + 1) * height // count)
        parts = [np.asarray(part) for part in encode(np.asarray(matrix[rows]))]
        results = results or [np.empty((height, *part.shape[1:]), part.dtype) for part in parts]
        for result, part in zip(results, parts, strict=True):
            result[rows] = part
    return [plait.Variable(plait.asarray(result, copy=False)) for result in results]
