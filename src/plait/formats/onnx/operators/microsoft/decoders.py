"""How onnxruntime's searches feed their subgraphs. GPT-2, T5 and Whisper each have a convention of their own.

The prompt runs once for each member of the batch. Only what comes of it is repeated for the beams.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from plait import ops
from plait.array.joining import repeat
from plait.errors import FormatError
from plait.formats.onnx.operators.microsoft.domain import refuse
from plait.formats.onnx.operators.microsoft.logits import Sequences
from plait.formats.source.arguments import require_at_least, require_rank
from plait.formats.source.converters import Subgraph, tensors_from
from plait.formats.source.values import codes_of
from plait.ir import dtypes
from plait.ir.sizes import Size
from plait.ops import Complaint, Padding, Tensor

Tensors = Sequence[Tensor]


class Decoding(NamedTuple):
    """A decoder that has read its prompt."""

    #: [batch, position]
    prompt: Tensor
    #: The logits and then the KV cache, for each member of the batch.
    first: Tensors
    #: The same for each beam, from the sequences so far and the cache before their last tokens.
    step: Callable[[Sequences, Tensors], Tensors]
    #: The axis of the batch in each tensor of the cache.
    batch_axis: int


def _call(operation: str, graph: Subgraph, inputs: Tensors, outputs: int) -> list[Tensor]:
    # Only onnxruntime's GPU kernels keep such buffers right from step to step.
    is_shared = any(declared.name == "past_sequence_length" for declared in graph.source.inputs)
    refuse(operation, past_sequence_length=is_shared)
    if len(graph.source.outputs) != outputs:
        raise ops.complain(operation, f"a subgraph with {outputs} outputs", len(graph.source.outputs), kind=FormatError)
    return [codes_of(y) for y in tensors_from(operation, graph(*inputs))]


def _attention_mask(operation: str, given: Tensor | None, default: Tensor) -> Tensor:
    if given is None:
        return default.astype(dtypes.int32)
    return ops.conform(given, default.shape, Complaint(operation, "an attention_mask for each token", (given.type,)))


def gpt2(
    operation: str, ids: Tensor, mask: Tensor | None, beams: Size, pad: int, decoder: Subgraph, init: Subgraph | None
) -> Decoding:
    """Subgraphs take tokens, positions, a mask, and for each layer a past of [2, batch, head, position, feature]."""
    require_rank(operation, ids, 2, 2)
    is_word = (ids != pad).astype(dtypes.int32)
    mask = _attention_mask(operation, mask, is_word)
    positions = (ops.cumulative_sum(is_word, 1) - 1) * is_word
    pasts = []
    for declared in decoder.source.inputs[3 : 2 + len(decoder.source.outputs)]:
        match declared.shape:
            case (_, _, int(heads), _, int(width)):
                pasts.append(ops.full((2, ids.shape[0], heads, 0, width), 0, declared.dtype))
            case _:
                need = "a past of rank 5 that declares its heads and their size"
                raise ops.complain(operation, need, str(declared.shape), kind=FormatError)
    require_at_least(operation, "the decoder's layers", len(pasts), 1)
    first = _call(operation, init or decoder, [ids, positions, mask, *pasts], 1 + len(pasts))
    beam_mask = repeat(mask, beams, axis=0)
    padding = repeat(ops.sum(1 - is_word, 1, keepdims=True), beams, axis=0)

    def step(sequences: Sequences, cache: Tensors) -> Tensors:
        position = (sequences.length - 1 - padding).astype(dtypes.int32)
        grown = ops.pad(beam_mask, {1: Padding(high=cache[0].shape[3] + 1 - ids.shape[1])}, 1)
        return _call(operation, decoder, [sequences.from_end(1), position, grown, *cache], len(first))

    return Decoding(ids, first, step, 1)


def _start_tokens(operation: str, batch: Size, start: int) -> Tensor:
    require_at_least(operation, "decoder_start_token_id", start, 0)
    return ops.full((batch, 1), start, dtypes.int32)


def _layers(operation: str, decoder: Subgraph) -> int:
    layers = (len(decoder.source.outputs) - 1) // 2
    require_at_least(operation, "the decoder's layers", layers, 1)
    return layers


def _cross_attending(
    operation: str, decoder: Subgraph, offered: dict[str, Tensor], cross: Tensors, beams: Size
) -> Callable[[Sequences, Tensors], Tensors]:
    """The step of a decoder that takes tokens, any of `offered`, its own cache, and the encoder's keys and values."""
    tokens, *others = decoder.source.inputs
    context = [repeat(offered[declared.name], beams, axis=0) for declared in others if declared.name in offered]
    cross = [repeat(x, beams, axis=0) for x in cross]
    # Unless it declares a single token, a decoder is given the whole of each sequence.
    takes_last = tokens.shape is not None and tokens.shape[1:] == (1,)

    def step(sequences: Sequences, cache: Tensors) -> Tensors:
        ids = sequences.from_end(1) if takes_last else sequences.tokens[:, : ops.as_size(sequences.length, "length")]
        return _call(operation, decoder, [ids, *context, *cache, *cross], 1 + len(cache))

    return step


def _after_encoder(
    operation: str,
    prompt: Tensor,
    inputs: Tensors,
    offered: dict[str, Tensor],
    beams: Size,
    encoder: Subgraph,
    decoder: Subgraph,
) -> Decoding:
    """For an encoder that includes the decoder's first step."""
    count = 2 * _layers(operation, decoder)
    logits, hidden, *cache = _call(operation, encoder, [*inputs, prompt], 2 + 2 * count)
    offered = {**offered, "encoder_hidden_states": hidden}
    step = _cross_attending(operation, decoder, offered, cache[count:], beams)
    return Decoding(prompt, [logits, *cache[:count]], step, 0)


def t5(
    operation: str,
    ids: Tensor,
    mask: Tensor | None,
    beams: Size,
    pad: int,
    start: int,
    encoder: Subgraph,
    decoder: Subgraph,
) -> Decoding:
    require_rank(operation, ids, 2, 2)
    # Only padding at the start is masked, since a model may end its input with the same token.
    mask = _attention_mask(operation, mask, ops.cumulative_sum((ids != pad).astype(dtypes.int32), 1) > 0)
    prompt = _start_tokens(operation, ids.shape[0], start)
    offered = {"encoder_input_ids": ids, "encoder_attention_mask": mask}
    if len(encoder.source.inputs) != 2:
        return _after_encoder(operation, prompt, [ids, mask], offered, beams, encoder, decoder)
    # A newer encoder gives only the keys and values for cross-attention.
    cross = _call(operation, encoder, [ids, mask], 2 * _layers(operation, decoder))
    for x in cross:
        require_rank(operation, x, 4, 4)
    first_step = _cross_attending(operation, decoder, offered, cross, 1)
    first = first_step(Sequences(prompt, ops.asarray(1)), [x[:, :, :0] for x in cross])
    return Decoding(prompt, first, _cross_attending(operation, decoder, offered, cross, beams), 0)


def whisper(
    operation: str,
    features: Tensor,
    prompt: Tensor | None,
    beams: Size,
    start: int,
    encoder: Subgraph,
    decoder: Subgraph,
) -> Decoding:
    require_rank(operation, features, 3, 3)
    prompt = _start_tokens(operation, features.shape[0], start) if prompt is None else prompt
    require_rank(operation, prompt, 2, 2)
    complaint = Complaint(operation, "decoder_input_ids for each member of the batch", (prompt.type, features.type))
    prompt = ops.conform(prompt, (features.shape[0], prompt.shape[1]), complaint)
    return _after_encoder(operation, prompt, [features], {}, beams, encoder, decoder)
