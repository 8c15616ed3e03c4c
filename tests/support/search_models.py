"""Tiny transformers with random weights, as the subgraphs that onnxruntime's search operators take."""

import numpy as np
import onnx
from microsoft_nodes import F32, node
from onnx import numpy_helper
from onnx_helpers import Free

VOCABULARY, PAD, EOS = 90, 1, 7
LAYERS = range(2)
_TABLES = {"words": (VOCABULARY, 8), "places": (40, 8), "head": (8, VOCABULARY), "mel": (3, 8), "zero": (24,)}
_MATRICES = {
    f"{name}{layer}": (8, 24 if name == "qkv" else 8)
    for name in ("qkv", "q", "k", "v", "cq", "ck", "cv")
    for layer in LAYERS
}


def _graph(inputs, outputs, lines):
    text = "\n".join(lines)
    graph = onnx.parser.parse_graph(f"body ({', '.join(inputs)}) => ({', '.join(outputs)}) {{ {text} }}")
    random = np.random.default_rng(3)
    weights = {name: random.standard_normal(shape).astype(F32) / 2 for name, shape in (_TABLES | _MATRICES).items()}
    weights["zero"] *= 0
    # Some sequences should end early, and others not.
    weights["lean"] = np.where(np.arange(VOCABULARY) == EOS, 2.5, 0).astype(F32)
    weights |= {"by_head": np.array([0, 0, 2, 4]), "one": np.array([1])}
    used = {name for step in graph.node for name in step.input}
    graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items() if name in used)
    return graph


def _logits(hidden):
    return [f"bounded = Tanh({hidden})", "raw = MatMul(bounded, head)", "logits = Add(raw, lean)"]


def gpt2():
    lines = ["word = Gather(words, input_ids)", "place = Gather(places, position_ids)", "h0 = Add(word, place)"]
    for i in LAYERS:
        attention = "com.microsoft.Attention<num_heads = 2, unidirectional = 1>"
        lines += [f"a{i}, present_{i} = {attention}(h{i}, qkv{i}, zero, attention_mask, past_{i})"]
        lines += [f"h{i + 1} = Add(h{i}, a{i})"]
    inputs = ["int32[b, s] input_ids", "int32[b, s] position_ids", "int32[b, t] attention_mask"]
    inputs += [f"float[2, b, 2, p, 4] past_{i}" for i in LAYERS]
    outputs = [f"float[b, s, {VOCABULARY}] logits", *(f"float[2, b, 2, t, 4] present_{i}" for i in LAYERS)]
    return _graph(inputs, outputs, [*lines, *_logits("h2")])


def _cache(tense, kind, length):
    return [f"float[b, 2, {length}, 4] {tense}_{part}_{kind}_{i}" for i in LAYERS for part in ("key", "value")]


def _by_head(result, x, matrix):
    return [
        f"{result}_flat = MatMul({x}, {matrix})",
        f"{result}_split = Reshape({result}_flat, by_head)",
        f"{result} = Transpose<perm = [0, 2, 1, 3]>({result}_split)",
    ]


def _decoding(embedded, cross, mask, has_past):
    attention, lines = "com.microsoft.MultiHeadAttention<num_heads = 2>", [f"h0 = Identity({embedded})"]
    for i in LAYERS:
        for part, matrix in (("key", "k"), ("value", "v")):
            lines += _by_head(f"new_{part}{i}", f"h{i}", f"{matrix}{i}")
            past = f"past_{part}_self_{i}, " if has_past else ""
            lines += [f"present_{part}_self_{i} = Concat<axis = 2>({past}new_{part}{i})"]
        lines += [
            f"query{i} = MatMul(h{i}, q{i})",
            f"own{i} = {attention}(query{i}, present_key_self_{i}, present_value_self_{i})",
            f"middle{i} = Add(h{i}, own{i})",
            f"asked{i} = MatMul(middle{i}, cq{i})",
            f"heard{i} = {attention}(asked{i}, {cross}_key_cross_{i}, {cross}_value_cross_{i}{mask})",
            f"h{i + 1} = Add(middle{i}, heard{i})",
        ]
    return [*lines, *_logits("h2")]


def encoder_and_decoder(family, *, first_step=True, whole_sequence=False, hidden_states=False):
    """`family` is "t5" or "whisper". With `first_step`, the encoder includes the decoder's."""
    mask = ', "", encoder_attention_mask' if family == "t5" else ""
    mask_input = ["int32[b, e] encoder_attention_mask"] if mask else []
    hidden, logits = "float[b, e, 8] encoder_hidden_states", f"float[b, n, {VOCABULARY}] logits"
    if family == "t5":
        inputs, lines = ["int32[b, e] encoder_input_ids"], ["encoder_hidden_states = Gather(words, encoder_input_ids)"]
    else:
        inputs = ["float[b, 3, e] encoder_input_ids"]
        lines = [
            "frames = Transpose<perm = [0, 2, 1]>(encoder_input_ids)",
            "encoder_hidden_states = MatMul(frames, mel)",
        ]
    for i in LAYERS:
        lines += _by_head(f"present_key_cross_{i}", "encoder_hidden_states", f"ck{i}")
        lines += _by_head(f"present_value_cross_{i}", "encoder_hidden_states", f"cv{i}")
    inputs, outputs = inputs + mask_input, _cache("present", "cross", "e")
    if first_step:
        inputs += ["int32[b, n] decoder_input_ids"]
        outputs = [logits, hidden, *_cache("present", "self", "n"), *outputs]
        lines += ["word = Gather(words, decoder_input_ids)", *_decoding("word", "present", mask, has_past=False)]
    encoder = _graph(inputs, outputs, lines)

    inputs = [f"int32[b, {'s' if whole_sequence else 1}] input_ids", *mask_input, *[hidden] * hidden_states]
    inputs += [*_cache("past", "self", "p"), *_cache("past", "cross", "e")]
    lines = ["each = Gather(words, input_ids)", "word = ReduceSum(each, one)"]
    lines += _decoding("word", "past", mask, has_past=True)
    return {"encoder": encoder, "decoder": _graph(inputs, [logits, *_cache("present", "self", "t")], lines)}


def search(op_type, x, *operands, **attrs):
    """The model and its feeds. The batch and the length of the input are free."""
    attrs = {"eos_token_id": EOS, "pad_token_id": PAD, **attrs}
    return node(op_type, Free(x, 0, x.ndim - 1), *operands, **attrs)
