"""Tokenising and feature hashing, as in scikit-learn's text vectorisers. What reads characters runs as Python."""

import struct
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np

from plait import ops
from plait.errors import ArgumentError, DTypeError, UnsupportedError
from plait.formats.onnx.operators.microsoft.domain import converts
from plait.formats.onnx.operators.strings import for_each
from plait.formats.source.arguments import require_at_least, require_rank
from plait.formats.source.element_types import STRING
from plait.formats.source.values import AnyTensor, Coded, in_python
from plait.ir import dtypes
from plait.ir.dtypes import Array
from plait.ir.graph import TensorType, quoted
from plait.ops import Tensor

_Tokenize = Callable[[str], list[str]]
_START_OF_TEXT, _END_OF_TEXT = "\x02", "\x03"
#: 32 bits in a Python integer or a uint64 Tensor, where a product of two cannot overflow.
_Word = TypeVar("_Word", int, Tensor)
_WORD_MASK = 0xFFFFFFFF


@converts("Tokenizer")
def tokenizer(
    x: Coded, *, mark: int, mincharnum: int, pad_value: str, separators: Sequence[str] = (), tokenexp: str = ""
) -> Coded:
    name = "Tokenizer"
    if x.dtype != STRING:
        raise ops.complain(name, "strings", x.type, kind=DTypeError)
    require_rank(name, x.codes, 1, 2)
    tokenize = _tokenizer_for(separators, tokenexp, mincharnum)
    if x.codes.size == 0:
        return x
    most = ops.maximum(ops.max(for_each(partial(_count, tokenize), dtypes.int64, x)), 0)
    # If there is no token at all, there are no marks either.
    width = ops.where(most > 0, most + 2 * bool(mark), 0)
    result = TensorType(STRING, (*x.shape, ops.as_size(width, "tokens")))
    tokens: Coded = in_python(partial(_padded, tokenize, bool(mark), pad_value), [result], [x, width])[0]
    return tokens


def _tokenizer_for(separators: Sequence[str], tokenexp: str, shortest: int) -> _Tokenize:
    require_at_least("Tokenizer", "mincharnum", shortest, 1)
    if bool(separators) == bool(tokenexp):
        given = "both" if tokenexp else "neither"
        raise ops.complain("Tokenizer", "either separators or tokenexp", given, kind=ArgumentError)
    if list(separators) == [""] or tokenexp == ".":
        if shortest > 1:
            raise ops.complain("Tokenizer", "a mincharnum of 1 for single characters", shortest, kind=ArgumentError)
        return list
    if separators:
        return partial(_separated, [_longest_matching(pattern) for pattern in separators], shortest)
    return partial(_matched, _longest_matching(tokenexp), shortest)


def _longest_matching(pattern: str) -> Any:
    """It searches UTF-8, since RE2 would encode a `str` again for each token."""
    try:
        import re2
    except ImportError:
        raise UnsupportedError("Tokenizer needs the package google-re2: pip install 'plait[operators]'.") from None
    options = re2.Options()
    options.log_errors = False
    options.longest_match = True
    try:
        return re2.compile(pattern.encode(), options)
    except re2.error:
        raise ops.complain("Tokenizer", "a pattern in RE2's syntax", quoted(pattern), kind=ArgumentError) from None


def _matches(pattern: Any, text: bytes, shortest: int) -> Iterator[tuple[int, int, int]]:
    """The start and end of each match, and where the search goes on: one character later if the match is too short."""
    position = 0
    while position <= len(text) and (match := pattern.search(text, position)):
        start, end = match.span()
        if len(text[start:end].decode()) >= shortest:
            position = end
        else:
            character = text[start : start + 4].decode(errors="ignore")[:1]
            position = start + max(len(character.encode()), 1)
        yield start, end, position


def _matched(pattern: Any, shortest: int, string: str) -> list[str]:
    text = string.encode()
    tokens = (text[start:end].decode() for start, end, _ in _matches(pattern, text, shortest))
    return [token for token in tokens if len(token) >= shortest]


def _between(separator: Any, string: str) -> Iterator[str]:
    text, position = string.encode(), 0
    for start, _, resumed in _matches(separator, text, 1):
        yield text[position:start].decode()
        position = resumed
    yield text[position:].decode()


def _separated(separators: Sequence[Any], shortest: int, string: str) -> list[str]:
    tokens = [string]
    for separator in separators:
        tokens = [piece for token in tokens for piece in _between(separator, token) if len(piece) >= shortest]
    return tokens


def _count(tokenize: _Tokenize, string: str) -> int:
    return len(tokenize(string))


def _padded(tokenize: _Tokenize, marks: bool, padding: str, texts: Array, width: Array) -> list[Array]:
    rows = np.full((texts.size, int(width)), padding, STRING)
    for row, tokens in zip(rows, map(tokenize, texts.flat), strict=True):
        marked = [_START_OF_TEXT, *tokens, _END_OF_TEXT] if marks and width else tokens
        row[: len(marked)] = marked
    return [rows.reshape(*texts.shape, int(width))]


def _rotated(word: _Word, bits: int) -> _Word:
    return (word << bits | word >> (32 - bits)) & _WORD_MASK


def _scrambled(word: _Word) -> _Word:
    word = _rotated(word * 0xCC9E2D51 & _WORD_MASK, 15)
    return word * 0x1B873593 & _WORD_MASK


def _murmur(seed: _Word, words: Sequence[_Word], tail: int, length: int) -> _Word:
    """Austin Appleby's MurmurHash3_x86_32 of `length` bytes: whole little-endian words, and the rest in `tail`."""
    state = seed
    for word in words:
        state = _rotated(state ^ _scrambled(word), 13)
        state = (state * 5 + 0xE6546B64) & _WORD_MASK
    state = state ^ (_scrambled(tail) ^ length)
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        state = (state ^ state >> shift) * factor & _WORD_MASK
    return state ^ state >> 16


def _murmur_of_string(seed: int, string: str) -> int:
    text = string.encode()
    count = len(text) // 4
    tail = int.from_bytes(text[4 * count :], "little")
    return _murmur(seed, struct.unpack_from(f"<{count}I", text), tail, len(text))


@converts("MurmurHash3")
def murmur_hash(x: AnyTensor, *, positive: int = 1, seed: int = 0) -> Tensor:
    seed &= _WORD_MASK
    if x.dtype == STRING:
        hashes: Tensor = for_each(partial(_murmur_of_string, seed), dtypes.uint32, x)
    elif isinstance(x, Tensor) and (length := x.dtype.itemsize) in (4, 8):
        bits = ops.bitcast(x, f"uint{8 * length}").astype(dtypes.uint64)
        words = [bits & _WORD_MASK, bits >> 32][: length // 4]
        hashes = _murmur(ops.asarray(seed, dtypes.uint64), words, 0, length).astype(dtypes.uint32)
    else:
        raise ops.complain("MurmurHash3", "strings, or numbers of 32 or 64 bits", x.type, kind=DTypeError)
    return hashes if positive == 1 else ops.bitcast(hashes, dtypes.int32)
