"""Whether any request waits for a compilation: python -m benchmarks.latency [NAME ...]

Each model is compiled, and given a series of requests twice. The first pass is held to the second, which is steady.
The merged decoders are those that `make packages` exports, and the QDQ model is from `benchmarks.quantization`.
"""

import logging
import sys
import time
from collections.abc import Iterator

import numpy as np

import plait
from benchmarks.sources import cache_directory

Feeds = dict[str, np.ndarray]
TOKENS, ENCODED = 16, 50


def generation(model: plait.Model) -> Iterator[Feeds]:
    """A prompt without a KV cache, and then one token at a time, as optimum sends them."""
    for step in range(TOKENS):
        sizes = {"batch_size": 1, "encoder_sequence_length": ENCODED, "decoder_sequence_length": 1 if step else 4}
        sizes |= {"past_decoder_sequence_length": step and 3 + step}
        feeds = {}
        for name, port in model.inputs.items():
            own = sizes | {"encoder_sequence_length": 0} if name.startswith("past") and not step else sizes
            feeds[name] = np.ones([own.get(str(size), size) for size in port.shape], port.dtype)
        feeds["use_cache_branch"][:] = step > 0
        if "cache_position" in feeds:
            feeds["cache_position"] = (
                np.arange(sizes["decoder_sequence_length"]) + sizes["past_decoder_sequence_length"]
            )
        yield feeds


def batches(model: plait.Model) -> Iterator[Feeds]:
    """Batches of 8 down to 1. Any other free size is 1 in the last, as in a decoder's later steps."""
    for batch in range(8, 0, -1):
        yield {
            name: np.ones(
                [batch, *(n if isinstance(n, int) else 1 if batch == 1 else 64 for n in port.shape[1:])], port.dtype
            )
            for name, port in model.inputs.items()
        }


def in_half_precision(path: object) -> plait.Model:
    return plait.load(path).astype("float16")


MODELS = {
    "whisper": (lambda: plait.load(cache_directory() / "packages/whisper/decoder_model_merged.onnx"), generation),
    "t5": (lambda: plait.load(cache_directory() / "packages/t5/decoder_model_merged.onnx"), generation),
    "t5-float16": (lambda: in_half_precision(cache_directory() / "packages/t5/decoder_model_merged.onnx"), generation),
    "minilm-qdq": (lambda: plait.load(cache_directory() / "minilm-plait-auto.onnx"), batches),
}


class Counting(logging.Handler):
    count = 0

    def emit(self, record: logging.LogRecord) -> None:
        self.count += record.getMessage().startswith("compiled ")


def seconds_of(compiled: object, feeds: Feeds) -> float:
    started = time.perf_counter()
    compiled.run(feeds)
    return time.perf_counter() - started


def main() -> None:
    log, compilations = logging.getLogger("plait.compile"), Counting()
    log.addHandler(compilations)
    log.setLevel(logging.INFO)
    print("| model | compilations in requests | steady request, ms | worst after the first, over its steady time |")
    print("|---|---|---|---|")
    for name in sys.argv[1:] or MODELS:
        load, series = MODELS[name]
        requests, compiled = list(series(model := load())), model.compile()
        compilations.count = 0
        first, *later = (np.array([seconds_of(compiled, feeds) for feeds in requests]) for _ in range(6))
        steady = np.median(later, axis=0)
        print(
            f"| {name} | {compilations.count} | {np.median(steady) * 1e3:.3g} | {max((first / steady)[1:]):.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
