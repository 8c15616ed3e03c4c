"""Embeds a few sentences with MiniLM, compiled by plait, and finds the two that are closest.

With no network, a small model built here stands in for MiniLM.
"""

import itertools
import json
import threading
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper
from tokenizers import Tokenizer

import plait

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
FILES = ["onnx/model.onnx", "tokenizer.json"]
PATIENCE_SECONDS = 5

SENTENCES = [
    "A kitten is napping on the sofa.",
    "The central bank raised interest rates again.",
    "My cat sleeps on the couch.",
    "The river bank flooded after the rain again.",
    "She plays the violin in an orchestra.",
]

# The sizes of the stand-in model.
VOCABULARY, WIDTH = 4096, 256

Inputs = dict[str, NDArray[Any]]
Tokenize = Callable[[list[str]], Inputs]


def main() -> None:
    source, tokenize = choose_model()
    inputs = tokenize(SENTENCES)

    start = time.perf_counter()
    model = plait.load(source).compile()
    print(f"Loaded and compiled in {time.perf_counter() - start:.2f} s.\n")

    model.run(inputs)  # The first run also starts the threads and touches the memory.
    start = time.perf_counter()
    tokens = model.run(inputs)["last_hidden_state"]
    milliseconds = (time.perf_counter() - start) * 1e3

    # A sentence's vector points along the mean of its tokens' vectors, without the padding.
    vectors = (tokens * inputs["attention_mask"][..., None]).sum(axis=1)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    similarity = vectors @ vectors.T
    a, b = max(itertools.combinations(range(len(SENTENCES)), 2), key=lambda pair: similarity[pair])

    print(f"Embedded {len(SENTENCES)} sentences in {milliseconds:.2f} ms:", *SENTENCES, sep="\n  ")
    print(f"\nThe closest pair, with cosine {similarity[a, b]:.3f}:", SENTENCES[a], SENTENCES[b], sep="\n  ")


def choose_model() -> tuple[str | onnx.ModelProto, Tokenize]:
    try:
        model_file, tokenizer_file = map(fetch, FILES)
    except Exception as error:  # The kinds depend on which HTTP library huggingface_hub uses.
        print(f"Cannot fetch {REPOSITORY}: {error}")
        print("Running a small model built here instead. It compares spelling, not meaning.")
        return small_model(), trigrams
    print(f"Running {REPOSITORY}.")
    return model_file, partial(word_pieces, tokenizer_file)


def fetch(file: str) -> str:
    if isinstance(cached := try_to_load_from_cache(REPOSITORY, file), str):
        return cached
    if not hub_answers(file):
        raise ConnectionError("there is no network, or Hugging Face does not answer.")
    print(f"Fetching {file} of {REPOSITORY}.")
    return hf_hub_download(REPOSITORY, file)


def hub_answers(file: str) -> bool:
    """A download would retry for minutes. This asks on a thread, since no timeout covers a name lookup."""
    answered = threading.Event()

    def ask() -> None:
        with suppress(Exception):
            get_hf_file_metadata(hf_hub_url(REPOSITORY, file))
            answered.set()

    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(PATIENCE_SECONDS)
    return answered.is_set()


def word_pieces(tokenizer_file: str, sentences: list[str]) -> Inputs:
    definition = json.loads(Path(tokenizer_file).read_bytes())
    definition["padding"]["strategy"] = "BatchLongest"  # The file asks for 128 tokens.
    tokenizer = Tokenizer.from_str(json.dumps(definition))
    if hasattr(tokenizer, "compile"):  # From version 1.0.
        tokenizer = tokenizer.compile()
    encodings = tokenizer.encode_batch(sentences)
    return {
        "input_ids": np.array([encoding.ids for encoding in encodings]),
        "attention_mask": np.array([encoding.attention_mask for encoding in encodings]),
        "token_type_ids": np.array([encoding.type_ids for encoding in encodings]),
    }


def trigrams(sentences: list[str]) -> Inputs:
    """A token for every three letters in a row. Token 0 is padding."""
    ids = np.zeros((len(sentences), max(map(len, sentences))), np.int64)
    for row, text in zip(ids, map(str.lower, sentences), strict=True):
        for i in range(len(text) - 2):
            row[i] = 1 + zlib.crc32(text[i : i + 3].encode()) % (VOCABULARY - 1)
    return {"input_ids": ids, "attention_mask": (ids != 0).astype(np.int64)}


def small_model() -> onnx.ModelProto:
    """Gives each token a random vector, so sentences that share tokens end up close."""
    generator = np.random.default_rng(0)
    weights = {
        "embedding": generator.standard_normal((VOCABULARY, WIDTH), np.float32),
        "projection": generator.standard_normal((WIDTH, WIDTH), np.float32) / WIDTH**0.5,
    }
    nodes = [
        helper.make_node("Gather", ["embedding", "input_ids"], ["embedded"]),
        helper.make_node("MatMul", ["embedded", "projection"], ["projected"]),
        helper.make_node("Tanh", ["projected"], ["last_hidden_state"]),
    ]
    inputs = [
        helper.make_tensor_value_info(name, TensorProto.INT64, ["batch", "length"])
        for name in ("input_ids", "attention_mask")
    ]
    output = helper.make_tensor_value_info("last_hidden_state", TensorProto.FLOAT, ["batch", "length", WIDTH])
    initializers = [numpy_helper.from_array(array, name) for name, array in weights.items()]
    graph = helper.make_graph(nodes, "trigrams", inputs, [output], initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])


if __name__ == "__main__":
    main()
