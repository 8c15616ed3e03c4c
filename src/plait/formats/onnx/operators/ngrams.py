"""Counting n-grams of integers or strings, as native code: strings are only compared."""

from collections.abc import Sequence

import numpy as np

from plait import ops
from plait.array.searching import searchsorted
from plait.errors import DTypeError, FormatError
from plait.formats.source.arguments import chosen, require_at_least, require_length, require_rank
from plait.formats.source.converters import converts
from plait.formats.source.element_types import STRING
from plait.formats.source.values import AnyTensor, codes_of, encoded
from plait.ir import dtypes, sizes
from plait.ir.dtypes import Array
from plait.ops import Tensor

_NAME = "TfIdfVectorizer"


@converts(_NAME)
def count_ngrams(
    x: AnyTensor,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: str,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int] = (),
    pool_strings: Sequence[str] = (),
    weights: Sequence[float] = (),
) -> Tensor:
    chosen(_NAME, "mode", mode, ("TF", "IDF", "TFIDF"))
    require_rank(_NAME, codes_of(x), 1, 2)
    require_at_least(_NAME, "max_skip_count", max_skip_count, 0)
    require_at_least(_NAME, "ngram_indexes", min(ngram_indexes, default=-1), 0)
    if (pool_int64s if x.dtype == STRING else pool_strings) or not (x.dtype == STRING or dtypes.is_integer(x.dtype)):
        raise ops.complain(_NAME, "integers or strings, as in its pool", x.type, kind=DTypeError)
    pools = _by_length(encoded(np.array(pool_strings, STRING)) if pool_strings else np.array(pool_int64s), ngram_counts)
    require_length(_NAME, "ngram_indexes", ngram_indexes, sum(map(len, pools)))
    require_length(_NAME, "weights", weights or ngram_indexes, len(ngram_indexes))
    tokens = codes_of(x).astype(dtypes.int64)
    tokens = tokens[None] if x.ndim == 1 else tokens
    counts, first = ops.full((tokens.shape[0], max(ngram_indexes) + 1), 0.0), 0
    for length, grams in enumerate(pools, 1):
        if len(grams) and min_gram_length <= length <= max_gram_length:
            found = _found(tokens, grams, 0 if length == 1 else max_skip_count)
            columns = ops.lookup(ops.asarray(ngram_indexes), first + ops.maximum(found, 0), 0)
            counts = ops.scatter(counts, columns, (found >= 0).astype(counts.dtype), 1, "add")
        first += len(grams)
    counts = ops.minimum(counts, 1) if mode == "IDF" else counts
    if weights and mode != "TF":
        by_column = ops.scatter(ops.full(counts.shape[1:], 1.0), ops.asarray(ngram_indexes), ops.asarray(weights), 0)
        counts = counts * by_column
    return counts[0] if x.ndim == 1 else counts


def _by_length(pool: Array, starts: Sequence[int]) -> list[Array]:
    """A matrix of n-grams for each n."""
    spans = list(enumerate(zip(starts, [*starts[1:], len(pool)], strict=False), 1))
    if not all(0 <= start <= end <= len(pool) and (end - start) % n == 0 for n, (start, end) in spans):
        raise ops.complain(_NAME, "ngram_counts that cut the pool into n-grams", tuple(starts), kind=FormatError)
    return [pool[start:end].reshape(-1, n) for n, (start, end) in spans]


def _found(tokens: Tensor, grams: Array, most_skipped: int) -> Tensor:
    """For each row, and each place and skip in it, which of `grams` begins there, or -1."""
    rows, length = tokens.shape
    vocabulary, words = np.unique(grams, return_inverse=True)
    known = ops.pad(_position(vocabulary, tokens), {1: ops.Padding(high=1)}, -1)
    strides = ops.iota(sizes.minimum(most_skipped, length) + 1)[:, None] + 1
    # This walks a trie. A node is a rank among the distinct prefixes of its length.
    nodes, reached = np.zeros(len(grams), np.int64), ops.asarray(0)
    for depth, column in enumerate(words.reshape(grams.shape).T):
        edges, nodes = np.unique(nodes * len(vocabulary) + column, return_inverse=True)
        word = ops.lookup(known, ops.minimum(ops.iota(length) + depth * strides, length), 1)
        reached = _position(edges, ops.where((reached < 0) | (word < 0), -1, reached * len(vocabulary) + word))
    owners = np.unique(nodes, return_index=True)[1]
    found = ops.lookup(ops.constant(np.append(-1, owners)), reached + 1, 0)
    return ops.reshape(found, (rows, strides.size * length))


def _position(table: Array, sought: Tensor) -> Tensor:
    """Where each element is in a sorted vector, or -1."""
    entries = ops.constant(table)
    place = ops.minimum(searchsorted(entries, sought), len(table) - 1)
    return ops.where(ops.lookup(entries, place, 0) == sought, place, -1)
