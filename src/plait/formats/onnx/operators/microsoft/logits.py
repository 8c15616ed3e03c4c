"""The logits processors of onnxruntime's searches: what changes the scores of the next token before one is chosen."""

from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np

from plait import ops
from plait.array.joining import repeat
from plait.errors import ArgumentError
from plait.formats.onnx.operators.microsoft.domain import converts
from plait.formats.source.arguments import checked_lengths, require_at_least, require_rank
from plait.ir import dtypes
from plait.ir.sizes import Size
from plait.ops import Complaint, Padding, Tensor

#: The score of a banned token.
LOWEST = float(np.finfo(np.float32).min)
# Whisper's first timestamp lies within a second, in steps of 20 ms.
_LATEST_FIRST_TIMESTAMP = 50


class Sequences(NamedTuple):
    """Rows of tokens, of which the first `length`, a scalar, are written."""

    tokens: Tensor
    length: Tensor

    @property
    def is_written(self) -> Tensor:
        return ops.iota(self.tokens.shape[1]) < self.length

    def from_end(self, distance: int) -> Tensor:
        """A column: the last tokens for a `distance` of 1. The first stand in for any before them."""
        return ops.take(self.tokens, ops.maximum(self.length - distance, 0)[None], 1)

    def appended(self, tokens: Tensor) -> "Sequences":
        is_next = ops.iota(self.tokens.shape[1]) == self.length
        return Sequences(ops.where(is_next, tokens[:, None], self.tokens), self.length + 1)


def _among(operation: str, tokens: Tensor, is_counted: Tensor, vocabulary: Size) -> Tensor:
    """[row, vocabulary]: whether a token stands in any place of its row that counts."""
    tokens = checked_lengths(operation, "tokens", ops.where(is_counted, tokens, 0), vocabulary - 1)
    absent = ops.full((tokens.shape[0], vocabulary), 0, dtypes.int32)
    return ops.put_along_axis(absent, tokens, is_counted.astype(dtypes.int32), 1, "maximum") > 0


def _repeats_ngram(operation: str, sequences: Sequences, size: int, vocabulary: Size) -> Tensor:
    """[row, vocabulary]: whether a token would end an n-gram that its row already has."""
    tokens, places = sequences.tokens, ops.iota(sequences.tokens.shape[1])
    back = ops.iota(size - 1) + 1
    padded = ops.pad(tokens, {1: Padding(low=size)})
    before_each = ops.take(padded, size + places[:, None] - back, 1)
    before_next = ops.take(padded, size + sequences.length - back[None], 1)
    follows_prefix = ops.sum(before_each != before_next, 2) == 0
    return _among(operation, tokens, follows_prefix & (places >= size - 1) & sequences.is_written, vocabulary)


@converts("NGramRepeatBlock")
def block_repeated_ngrams(tokens: Tensor, scores: Tensor, *, ngram_size: int) -> Tensor:
    name = "NGramRepeatBlock"
    require_at_least(name, "ngram_size", ngram_size, 1)
    for x in (tokens, scores):
        require_rank(name, x, 2, 2)
    complaint = Complaint(name, "scores for each sequence", (tokens.type, scores.type))
    tokens = ops.conform(tokens, (scores.shape[0], tokens.shape[1]), complaint)
    sequences = Sequences(tokens, ops.asarray(tokens.shape[1]))
    return ops.where(_repeats_ngram(name, sequences, ngram_size, scores.shape[1]), -np.inf, scores)


@dataclass(frozen=True)
class Timestamps:
    """Whisper's rules: timestamps come in pairs and never go back, and one comes if they outweigh every word."""

    is_wanted: Tensor
    #: The first timestamp. All later tokens are timestamps too.
    first: int
    end_of_text: int
    always_banned: tuple[int, ...]
    #: Those that may not follow a timestamp.
    task_tokens: tuple[int, ...]

    def __call__(self, scores: Tensor, sequences: Sequences) -> Tensor:
        return ops.cond(self.is_wanted, lambda: [self._applied(scores, sequences)], lambda: [scores])[0]

    def _applied(self, scores: Tensor, sequences: Sequences) -> Tensor:
        ids, places = ops.iota(scores.shape[1]), ops.iota(sequences.tokens.shape[1])
        is_timestamp = ids >= self.first
        stamped = (sequences.tokens >= self.first) & sequences.is_written
        has_begun = ops.max(stamped & (places < sequences.length - 1), 1, keepdims=True)
        ends_stamped = sequences.from_end(1) >= self.first
        awaits_pair = ends_stamped & has_begun & (sequences.from_end(2) < self.first)
        latest_place = ops.max(ops.where(stamped, places, -1), 1, keepdims=True)
        latest = ops.sum(ops.where(places == latest_place, sequences.tokens, 0), 1, keepdims=True)
        bans = [
            *(ids == token for token in self.always_banned),
            *((ids == token) & has_begun for token in self.task_tokens),
            ends_stamped & ~awaits_pair & is_timestamp,
            awaits_pair & (ids < self.end_of_text),
            is_timestamp & (ids < ops.where(awaits_pair, latest, latest + 1)),
            ~has_begun & (ids > self.first + _LATEST_FIRST_TIMESTAMP),
        ]
        scores = ops.where(reduce(ops.bitwise_or, bans), LOWEST, scores)
        any_timestamp = ops.logsumexp(scores[:, self.first :], 1, keepdims=True)
        best_word = ops.max(scores[:, : self.first], 1, keepdims=True)
        return ops.where((any_timestamp > best_word) & ~is_timestamp, LOWEST, scores)


@dataclass(frozen=True)
class Processors:
    """Those that a node asks for. They apply in onnxruntime's order."""

    operation: str
    eos_token_id: int
    no_repeat_ngram_size: int
    min_length: Tensor | None
    repetition_penalty: Tensor | None
    vocab_mask: Tensor | None
    prefix_vocab_mask: Tensor | None
    temperature: Tensor | None = None
    timestamps: Timestamps | None = None

    def __call__(self, scores: Tensor, sequences: Sequences, beams: Size, *, is_first: bool) -> Tensor:
        name, (rows, vocabulary) = self.operation, scores.shape
        if self.repetition_penalty is not None:
            penalty = scalar(self.repetition_penalty)
            require(name, penalty > 0, "a repetition_penalty above 0")
            is_repeat = _among(name, sequences.tokens, sequences.is_written, vocabulary)
            scores = ops.where(is_repeat, ops.where(scores < 0, scores * penalty, scores / penalty), scores)
        bans = []
        if self.no_repeat_ngram_size > 0:
            bans.append(_repeats_ngram(name, sequences, self.no_repeat_ngram_size, vocabulary))
        if (mask := self.vocab_mask) is not None:
            complaint = Complaint(name, "a vocab_mask as long as the vocabulary", (mask.type, vocabulary))
            bans.append(ops.conform(mask, (vocabulary,), complaint) == 0)
        if (mask := self.prefix_vocab_mask) is not None and is_first:
            complaint = Complaint(name, "a prefix_vocab_mask of [batch, vocabulary]", (mask.type,))
            require_rank(name, mask, 2, 2)
            bans.append(ops.conform(repeat(mask, beams, axis=0), (rows, vocabulary), complaint) == 0)
        if self.min_length is not None:
            is_early = sequences.length < ops.reshape(self.min_length, ())
            bans.append(is_early & (ops.iota(vocabulary) == self.eos_token_id))
        for is_banned in bans:
            scores = ops.where(is_banned, LOWEST, scores)
        if self.temperature is not None:
            temperature = scalar(self.temperature)
            scores = scores / ops.where(temperature > 0, temperature, 1)
        return scores if self.timestamps is None else self.timestamps(scores, sequences)


def scalar(x: Tensor) -> Tensor:
    return ops.reshape(x, ()).astype(dtypes.float32)


def require(operation: str, condition: Tensor, need: str) -> None:
    """Stops the run unless a boolean scalar is true."""
    complaint = Complaint(operation, need, ("another value",), ArgumentError)
    ops.require_equal(ops.as_size(condition.astype(dtypes.int64)), 1, complaint)
