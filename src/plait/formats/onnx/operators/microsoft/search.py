"""Generating text inside a model: greedy search, sampling and beam search, each as one loop around a decoder."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import plait.random as random
from plait import ops
from plait.array.joining import repeat
from plait.errors import ArgumentError, FormatError, UnsupportedError
from plait.formats.onnx.operators.microsoft import decoders
from plait.formats.onnx.operators.microsoft.decoders import Decoding, Tensors
from plait.formats.onnx.operators.microsoft.domain import converts, refuse
from plait.formats.onnx.operators.microsoft.logits import LOWEST, Processors, Sequences, Timestamps, require, scalar
from plait.formats.source.arguments import chosen, one_size, require_at_least, require_rank
from plait.formats.source.converters import Subgraph
from plait.formats.source.signatures import with_attributes_of
from plait.ir import dtypes
from plait.ir.sizes import Size
from plait.ops import Complaint, Padding, Tensor

_GPT2, _T5, _WHISPER = range(3)
# All beams start alike, so all but the first start far behind, or they would choose the same token.
_HANDICAP = -1e9


class _Choice(NamedTuple):
    """The outcome of one step of a search."""

    goes_on: Tensor
    tokens: Tensor
    #: The row that each token continues, or None for its own.
    parents: Tensor | None
    state: Tensors
    #: What is joined over all steps, along its first axis.
    records: Tensors = ()


#: From the processed scores, the sequences so far, and the search's own state.
_Choose = Callable[[Tensor, Sequences, Tensors], _Choice]


def _last_logits(operation: str, logits: Tensor, vocab_size: int) -> Tensor:
    """A `vocab_size` above 0 cuts off the columns with which an optimiser has padded the last product."""
    require_rank(operation, logits, 3, 3)
    ops.require_at_most(vocab_size, logits.shape[2], Complaint(operation, "logits for all vocab_size", (logits.type,)))
    return logits[:, -1, : vocab_size if vocab_size > 0 else None].astype(dtypes.float32)


def _generate(
    decoding: Decoding,
    processors: Processors,
    choose: _Choose,
    state: Tensors,
    *,
    beams: Size | None,
    max_length: Size,
    pad: int,
    vocab_size: int,
) -> tuple[Sequences, Tensors, Tensors]:
    """The sequences, the last state and the records. With `beams` a score is a log-probability, and else a logit."""
    name, prompt, axis = processors.operation, decoding.prompt, decoding.batch_axis
    copies = 1 if beams is None else beams
    tokens = ops.pad(prompt.astype(dtypes.int32), {1: Padding(high=max_length - prompt.shape[1])}, pad)
    start = Sequences(repeat(tokens, copies, axis=0), ops.asarray(prompt.shape[1]))

    def advance(
        logits: Tensor, cache: Tensors, sequences: Sequences, state: Tensors, *, is_first: bool
    ) -> tuple[Tensors, Tensors]:
        complaint = Complaint(name, "logits for each sequence", (logits.type,))
        logits = ops.conform(logits, (sequences.tokens.shape[0], logits.shape[1]), complaint)
        scores = logits if beams is None else ops.log_softmax(logits)
        choice = choose(processors(scores, sequences, copies, is_first=is_first), sequences, state)
        if choice.parents is not None:
            sequences = sequences._replace(tokens=ops.take(sequences.tokens, choice.parents))
            # The prompt's cache has one row for all the beams of a member.
            rows = choice.parents // copies if is_first else choice.parents
            cache = [ops.take(x, rows, axis) for x in cache]
        sequences = sequences.appended(choice.tokens.astype(dtypes.int32))
        goes_on = choice.goes_on & (sequences.length < max_length)
        return [goes_on, *sequences, *choice.state, *cache], choice.records

    def iteration(carry: Tensors) -> tuple[Tensors, Tensors]:
        _, tokens, length, *rest = carry
        sequences = Sequences(tokens, length)
        logits, *cache = decoding.step(sequences, _of_one_length(name, rest[len(state) :]))
        return advance(_last_logits(name, logits, vocab_size), cache, sequences, rest[: len(state)], is_first=False)

    logits = repeat(_last_logits(name, decoding.first[0], vocab_size), copies, axis=0)
    carry, first_records = advance(logits, decoding.first[1:], start, state, is_first=True)
    (_, tokens, length, *rest), later_records = ops.dynamic_while(iteration, carry)
    records = [ops.concat(parts) for parts in zip(first_records, later_records, strict=True)]
    return Sequences(tokens, length), rest[: len(state)], records


def _of_one_length(operation: str, cache: Tensors) -> Tensors:
    """The loop gives each tensor's length a symbol of its own, but one mask must fit all the layers."""
    for x in cache:
        require_rank(operation, x, 2)
    complaint = Complaint(operation, "a KV cache of one length in all layers", tuple(x.type for x in cache))
    return [ops.conform(x, (*x.shape[:-2], cache[0].shape[-2], x.shape[-1]), complaint) for x in cache]


def _max_length(operation: str, given: Tensor, decoding: Decoding) -> Size:
    most, prompt = one_size(given, "max_length"), decoding.prompt
    complaint = Complaint(operation, "a max_length above the length of the prompt", (most, prompt.type), ArgumentError)
    ops.require_at_most(prompt.shape[1] + 1, most, complaint)
    return most


def _single_sequences(
    name: str,
    pick: Callable[[Tensor, Tensor], Tensor],
    temperature: Tensor | None,
    ids: Tensor,
    max_length: Tensor,
    min_length: Tensor | None,
    repetition_penalty: Tensor | None,
    vocab_mask: Tensor | None,
    prefix_vocab_mask: Tensor | None,
    attention_mask: Tensor | None,
    *,
    decoder: Subgraph,
    eos_token_id: int,
    pad_token_id: int,
    decoder_start_token_id: int = -1,
    encoder: Subgraph | None = None,
    init_decoder: Subgraph | None = None,
    model_type: int = _GPT2,
    no_repeat_ngram_size: int = 0,
    vocab_size: int = -1,
) -> Tensor:
    """`pick` chooses tokens from their scores and the length so far. The end of a sequence is written as padding."""
    refuse(name, model_type=model_type != _GPT2, encoder=encoder)
    decoding = decoders.gpt2(name, ids, attention_mask, 1, pad_token_id, decoder, init_decoder)
    limits = (min_length, repetition_penalty, vocab_mask, prefix_vocab_mask, temperature)
    processors = Processors(name, eos_token_id, no_repeat_ngram_size, *limits)

    def choose(scores: Tensor, sequences: Sequences, state: Tensors) -> _Choice:
        tokens = pick(scores, sequences.length)
        has_ended = state[0] | (tokens == eos_token_id)
        return _Choice(ops.max(~has_ended), ops.where(has_ended, pad_token_id, tokens), None, [has_ended])

    most, state = _max_length(name, max_length, decoding), [ops.full(ids.shape[:1], False)]
    sequences, _, _ = _generate(
        decoding, processors, choose, state, beams=None, max_length=most, pad=pad_token_id, vocab_size=vocab_size
    )
    return sequences.tokens


@converts("GreedySearch")
@with_attributes_of(_single_sequences)
def greedy_search(
    ids: Tensor,
    max_length: Tensor,
    min_length: Tensor | None = None,
    repetition_penalty: Tensor | None = None,
    vocab_mask: Tensor | None = None,
    prefix_vocab_mask: Tensor | None = None,
    attention_mask: Tensor | None = None,
    **attrs: Any,
) -> Tensor:
    inputs = (ids, max_length, min_length, repetition_penalty, vocab_mask, prefix_vocab_mask, attention_mask)
    return _single_sequences("GreedySearch", lambda scores, _: ops.argmax(scores, 1), None, *inputs, **attrs)


@converts("Sampling")
@with_attributes_of(_single_sequences)
def sampling(
    ids: Tensor,
    max_length: Tensor,
    min_length: Tensor | None = None,
    repetition_penalty: Tensor | None = None,
    vocab_mask: Tensor | None = None,
    prefix_vocab_mask: Tensor | None = None,
    attention_mask: Tensor | None = None,
    presence_mask: Tensor | None = None,
    seed: Tensor | None = None,
    *,
    custom: int = 0,
    filter_value: float = -1e20,
    min_tokens_to_keep: int = 0,
    presence_penalty: float = 0.0,
    temperature: float = 1.0,
    top_p: float = 0.0,
    **attrs: Any,
) -> Tensor:
    """Nucleus sampling. The draws follow from `seed`, but are not those of onnxruntime's generator."""
    refuse("Sampling", presence_penalty=presence_penalty and presence_mask is not None)
    key = random.key(0 if seed is None else ops.reshape(seed, ()))

    def draw(scores: Tensor, length: Tensor) -> Tensor:
        order = ops.argsort(scores, 1, descending=True)
        ranked = ops.take_along_axis(scores, order, 1)
        probabilities = ops.softmax(ranked)
        better = ops.cumulative_sum(probabilities, 1) - probabilities
        is_needed = ops.iota(scores.shape[1]) < max(min_tokens_to_keep, 1)
        is_kept = better <= top_p if custom else (better < top_p) | is_needed
        ranks = random.categorical(random.fold_in(key, length), ops.where(is_kept, ranked, filter_value))
        return ops.take_along_axis(order, ranks[:, None], 1)[:, 0]

    inputs = (ids, max_length, min_length, repetition_penalty, vocab_mask, prefix_vocab_mask, attention_mask)
    return _single_sequences("Sampling", draw, ops.asarray(temperature), *inputs, **attrs)


class _Hypotheses(NamedTuple):
    """The best finished sequences of each member of the batch, best first. An empty place scores minus infinity."""

    tokens: Tensor
    scores: Tensor

    def joined(self, tokens: Tensor, scores: Tensor, is_offered: Tensor) -> "_Hypotheses":
        offered = ops.where(is_offered, ops.maximum(scores, LOWEST), -np.inf)
        all_tokens, all_scores = ops.concat([self.tokens, tokens], 1), ops.concat([self.scores, offered], 1)
        best = ops.argsort(all_scores, 1, descending=True)[:, : self.scores.shape[1]]
        return _Hypotheses(
            ops.take_along_axis(all_tokens, best[..., None], 1), ops.take_along_axis(all_scores, best, 1)
        )


def _beam_step(
    scores: Tensor,
    sequences: Sequences,
    state: Tensors,
    *,
    eos: int,
    pad: int,
    length_penalty: Tensor,
    early_stopping: int,
    records_scores: bool,
) -> _Choice:
    """`state` is each beam's sum of log-probabilities, which members are done, and their hypotheses."""
    sums, is_done, finished_tokens, finished_scores = state
    (batch, beams), vocabulary = sums.shape, scores.shape[1]
    totals = ops.reshape(scores, (batch, beams, vocabulary)) + sums[..., None]
    flat = ops.reshape(totals, (batch, beams * vocabulary))
    # Each beam has one way to end, so twice as many candidates leave enough that go on.
    places = ops.take(ops.argsort(flat, 1, descending=True)[:, : 2 * beams], ops.iota(2 * beams), 1)
    candidates = ops.take_along_axis(flat, places, 1)
    tokens, parents = places % vocabulary, places // vocabulary + beams * ops.iota(batch)[:, None]
    ends = tokens == eos
    normalized = candidates / sequences.length.astype(dtypes.float32) ** length_penalty
    ended = ops.take(sequences.tokens, parents[:, :beams])
    finished = _Hypotheses(finished_tokens, finished_scores)
    finished = finished.joined(ended, normalized[:, :beams], ends[:, :beams] & ~is_done)

    going = ops.argsort(ends.astype(dtypes.int32), 1)[:, :beams]
    sums, tokens, parents = (
        ops.where(is_done, idle, ops.take_along_axis(x, going, 1))
        for x, idle in ((candidates, 0), (tokens, pad), (parents, 0))
    )
    worst = ops.min(finished.scores, 1, keepdims=True)
    is_settled = worst > -np.inf
    if early_stopping != 1:
        is_settled = is_settled & (worst >= ops.max(normalized, 1, keepdims=True))
    is_done = is_done | is_settled
    tokens, parents = (ops.reshape(x, (batch * beams,)) for x in (tokens, parents))
    return _Choice(ops.max(~is_done), tokens, parents, [sums, is_done, *finished], [totals[None]] * records_scores)


def _beam_search(
    name: str,
    timestamps: Timestamps | None,
    temperature: Tensor | None,
    x: Tensor,
    max_length: Tensor,
    min_length: Tensor | None,
    num_beams: Tensor,
    num_return_sequences: Tensor,
    length_penalty: Tensor | None,
    repetition_penalty: Tensor | None,
    vocab_mask: Tensor | None,
    prefix_vocab_mask: Tensor | None,
    attention_mask: Tensor | None,
    decoder_ids: Tensor | None,
    *,
    decoder: Subgraph,
    eos_token_id: int,
    pad_token_id: int,
    decoder_start_token_id: int = -1,
    early_stopping: int = 0,
    encoder: Subgraph | None = None,
    init_decoder: Subgraph | None = None,
    model_type: int = _GPT2,
    no_repeat_ngram_size: int = 0,
    vocab_size: int = -1,
    outputs: int,
) -> tuple[list[Tensor], Tensor]:
    """The outputs that both operators have, and the logits that follow the prompt."""
    chosen(name, "model_type", str(model_type), ("0", "1", "2"))
    require_at_least(name, "eos_token_id and pad_token_id", min(eos_token_id, pad_token_id), 0)
    beams, returned = one_size(num_beams, "num_beams"), one_size(num_return_sequences, "num_return_sequences")
    complaint = Complaint(name, "num_return_sequences from 1 to num_beams", (returned, beams), ArgumentError)
    ops.require_at_most(1, returned, complaint)
    ops.require_at_most(returned, beams, complaint)
    refuse(f"{name} outside Whisper", decoder_input_ids=model_type != _WHISPER and decoder_ids is not None)
    pad, start = pad_token_id, decoder_start_token_id
    if model_type == _GPT2:
        decoding = decoders.gpt2(name, x, attention_mask, beams, pad, decoder, init_decoder)
    elif encoder is None:
        raise ops.complain(name, f"an encoder for model_type {model_type}", "none", kind=FormatError)
    elif model_type == _T5:
        decoding = decoders.t5(name, x, attention_mask, beams, pad, start, encoder, decoder)
    else:
        decoding = decoders.whisper(name, x, decoder_ids, beams, start, encoder, decoder)

    batch, most = x.shape[0], _max_length(name, max_length, decoding)
    state = [
        ops.broadcast_to(ops.where(ops.iota(beams) == 0, 0.0, _HANDICAP), (batch, beams)),
        ops.full((batch, 1), False),
        *_Hypotheses(ops.full((batch, beams, most), pad, dtypes.int32), ops.full((batch, beams), -np.inf)),
    ]
    limits = (min_length, repetition_penalty, vocab_mask, prefix_vocab_mask, temperature, timestamps)
    processors = Processors(name, eos_token_id, no_repeat_ngram_size, *limits)
    penalty = ops.asarray(1.0) if length_penalty is None else scalar(length_penalty)
    choose = partial(
        _beam_step,
        eos=eos_token_id,
        pad=pad,
        length_penalty=penalty,
        early_stopping=early_stopping,
        records_scores=outputs > 2,
    )
    sequences, (sums, is_done, tokens, scores), records = _generate(
        decoding, processors, choose, state, beams=beams, max_length=most, pad=pad, vocab_size=vocab_size
    )
    unfinished = ops.reshape(sequences.tokens, tokens.shape)
    normalized = sums / sequences.length.astype(sums.dtype) ** penalty
    best = _Hypotheses(tokens, scores).joined(unfinished, normalized, ~is_done)
    tokens, scores = (ops.strided_slice(y, {1: ops.Span(0, returned)}) for y in best)
    # The steps that were not needed have scores of 0.
    steps = most - decoding.prompt.shape[1]
    records = [ops.pad(y, {0: Padding(high=steps - y.shape[0])}) for y in records]
    logits = decoding.first[0]
    return [tokens, *(y.astype(logits.dtype) for y in (scores, *records))], _last_logits(name, logits, vocab_size)


@converts("BeamSearch")
@with_attributes_of(_beam_search)
def beam_search(
    x: Tensor,
    max_length: Tensor,
    min_length: Tensor | None,
    num_beams: Tensor,
    num_return_sequences: Tensor,
    length_penalty: Tensor | None = None,
    repetition_penalty: Tensor | None = None,
    vocab_mask: Tensor | None = None,
    prefix_vocab_mask: Tensor | None = None,
    attention_mask: Tensor | None = None,
    decoder_ids: Tensor | None = None,
    logits_processor: Tensor | None = None,
    **attrs: Any,
) -> list[Tensor]:
    name = "BeamSearch"
    if logits_processor is not None and attrs.get("model_type") == _WHISPER:
        need = "a logits_processor of 0, since only WhisperBeamSearch names the tokens for timestamps"
        require(name, ops.reshape(logits_processor, ()) != 1, need)
    lengths = (max_length, min_length, num_beams, num_return_sequences, length_penalty)
    limits = (repetition_penalty, vocab_mask, prefix_vocab_mask, attention_mask, decoder_ids)
    return _beam_search(name, None, None, x, *lengths, *limits, **attrs)[0]


@converts("WhisperBeamSearch")
@with_attributes_of(_beam_search)
def whisper_beam_search(
    features: Tensor,
    max_length: Tensor,
    min_length: Tensor | None,
    num_beams: Tensor,
    num_return_sequences: Tensor,
    length_penalty: Tensor | None = None,
    repetition_penalty: Tensor | None = None,
    vocab_mask: Tensor | None = None,
    prefix_vocab_mask: Tensor | None = None,
    attention_mask: Tensor | None = None,
    decoder_ids: Tensor | None = None,
    logits_processor: Tensor | None = None,
    cross_qk_layer_head: Tensor | None = None,
    extra_decoding_ids: Tensor | None = None,
    temperature: Tensor | None = None,
    *,
    beginning_timestamp_token_id: int = -1,
    decoder_output_cross_qk: int = 0,
    model_type: int = _WHISPER,
    no_speech_token_id: int = -1,
    no_timestamps_token_id: int = -1,
    start_of_lm_token_id: int = -1,
    transcribe_token_id: int = -1,
    translate_token_id: int = -1,
    outputs: int,
    **attrs: Any,
) -> list[Tensor]:
    """Whisper's subgraphs take no `attention_mask`, and `cross_qk_layer_head` bears only on `cross_qk`."""
    name = "WhisperBeamSearch"
    refuse(name, model_type=model_type != _WHISPER)
    refuse(name, decoder_output_cross_qk=decoder_output_cross_qk, cross_qk=outputs == 4)
    if extra_decoding_ids is not None:
        complaint = Complaint(name, "no extra_decoding_ids", (extra_decoding_ids.type,), UnsupportedError)
        ops.require_equal(extra_decoding_ids.size, 0, complaint)
    timestamps = None
    if logits_processor is not None:
        is_wanted = ops.reshape(logits_processor, ()) == 1
        if beginning_timestamp_token_id > 0:
            banned = (no_timestamps_token_id, start_of_lm_token_id)
            tasks = (attrs.get("decoder_start_token_id", -1), translate_token_id, transcribe_token_id)
            timestamps = Timestamps(is_wanted, beginning_timestamp_token_id, attrs["eos_token_id"], banned, tasks)
        else:
            require(name, ~is_wanted, "a logits_processor of 0, or else beginning_timestamp_token_id")
    lengths = (max_length, min_length, num_beams, num_return_sequences, length_penalty)
    limits = (repetition_penalty, vocab_mask, prefix_vocab_mask, attention_mask, decoder_ids)
    results, logits = _beam_search(
        name, timestamps, temperature, features, *lengths, *limits, model_type=model_type, outputs=outputs, **attrs
    )
    if outputs < 5:
        return results
    require_at_least(name, "no_speech_token_id", no_speech_token_id, 0)
    no_speech = ops.take(ops.softmax(logits), no_speech_token_id, 1).astype(results[1].dtype)
    # The decoder gives no scores of cross-attention, so `cross_qk` has no heads.
    return [*results, ops.full((*results[1].shape, 0, 0, 0), 0.0), no_speech]
