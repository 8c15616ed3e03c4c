"""Quantises real models, and measures the accuracy, size and speed of the saved files."""

import math
import multiprocessing
import re
import statistics
import time
from argparse import Namespace
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

import plait
from benchmarks.arguments import make_parser
from benchmarks.cases import MINILM, RACES, RESNET50
from benchmarks.engines import Runner, load_onnxruntime, load_plait
from benchmarks.inputs import Inputs
from benchmarks.report import table
from benchmarks.sources import WheelFile, cache_directory
from benchmarks.timing import times

#: scikit-image's photographs. Its README.txt and the docstrings of skimage.data credit each one.
PHOTOGRAPHS = [
    WheelFile(Path(name).stem, "scikit-image==0.26.0", f"skimage/data/{name}", suffix=Path(name).suffix)
    for name in (
        *("astronaut.png", "brick.png", "camera.png", "chelsea.png", "coffee.png", "coins.png", "grass.png"),
        *("gravel.png", "hubble_deep_field.jpg", "motorcycle_left.png", "retina.jpg", "rocket.jpg"),
    )
]
IMAGENET_MEAN, IMAGENET_DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
SAMPLES, TEST_SENTENCES, TEST_CROPS, CONFIDENT = 96, 400, 480, 0.5
ROUNDS, SECONDS = 2, 1.0


class Case(NamedTuple):
    path: Path
    #: All that `plait.quantize` sees.
    samples: list[Inputs]
    #: Judges a quantised model against the float one on other data.
    score: Callable[[Runner, Runner], str]
    timed: Inputs


def minilm() -> Case:
    """The sentences are those of Python's language reference, which comes with the interpreter."""
    from pydoc_data.topics import topics

    text = " ".join(" ".join(topics.values()).split())
    sentences = sorted(set(re.findall(r"(?<=\. )[A-Z][A-Za-z ,;()-]{30,300}\.(?= )", text)))
    np.random.default_rng(0).shuffle(sentences)
    tokenizer = plait.models.Tokenizer(MINILM.repository)
    rows = [np.array([tokenizer.encode(sentence)]) for sentence in sentences[: SAMPLES + TEST_SENTENCES]]
    feeds = [{"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": ids * 0} for ids in rows]

    def score(exact: Runner, small: Runner) -> str:
        a, b = (np.array([run(feed)[0][0].mean(0) for feed in feeds[SAMPLES:]]) for run in (exact, small))
        cosines = np.sum(a * b, 1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)
        return f"cosine of {len(cosines)} embeddings: mean {cosines.mean():.4f}, least {cosines.min():.4f}"

    return Case(MINILM.path(), feeds[:SAMPLES], score, _inputs_of("minilm-128"))


def resnet50() -> Case:
    from PIL import Image

    pictures = [Image.open(source.path()).convert("RGB") for source in PHOTOGRAPHS]
    generator = np.random.default_rng(0)

    def crop() -> Inputs:
        picture = pictures[generator.integers(len(pictures))]
        side = generator.uniform(0.4, 1) * min(picture.size)
        left, top = (generator.uniform(0, length - side) for length in picture.size)
        pixels = np.float32(picture.resize((224, 224), box=(left, top, left + side, top + side))) / 255
        return {"x": np.ascontiguousarray(((pixels - IMAGENET_MEAN) / IMAGENET_DEVIATION).transpose(2, 0, 1)[None])}

    def score(exact: Runner, small: Runner) -> str:
        a, b = np.array(
            [[run(x)[0][0] for run in (exact, small)] for x in (crop() for _ in range(TEST_CROPS))]
        ).swapaxes(0, 1)
        kept, sure = a.argmax(1) == b.argmax(1), 1 / np.exp(a - a.max(1, keepdims=True)).sum(1) >= CONFIDENT
        confident = f"{kept[sure].mean():.1%} of {sure.sum()} confident crops"
        return f"top class kept on {confident}, and on {kept.mean():.1%} of all {len(kept)}"

    return Case(RESNET50.path(), [crop() for _ in range(SAMPLES)], score, _inputs_of("resnet50"))


def digits() -> Case:
    from examples import digits

    training, (pictures, labels) = digits.load_digits()
    if not (path := cache_directory() / "digits.onnx").exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        digits.train(net := digits.network(), training, (pictures, labels))
        digits.as_model(net).save(path)

    def score(exact: Runner, small: Runner) -> str:
        before, after = (np.mean(run({"pictures": pictures})[0].argmax(1) == labels) for run in (exact, small))
        return f"right on {after:.1%} of {len(labels)} digits; float on {before:.1%}"

    return Case(path, [{"pictures": x[None]} for x in training[0][:SAMPLES]], score, {"pictures": pictures[:64]})


def _inputs_of(race: str) -> Inputs:
    return RACES[race].make_inputs(*RACES[race].arguments)


#: With the budget for each.
CASES = {"minilm": (minilm, 0.125), "resnet50": (resnet50, 0.05), "digits": (digits, 0.05)}


def quantized_path(name: str, method: str) -> Path:
    return cache_directory() / f"{name}-plait-{method}.onnx"


def accuracy(name: str, case: Case, options: Namespace) -> list[str]:
    started, path = time.perf_counter(), quantized_path(name, options.method)
    budget, threads = options.max_error or CASES[name][1], options.threads
    settings = {key: getattr(options, key) for key in ("max_changed", "method", "calibration", "threads")}
    small, report = plait.quantize(plait.load(case.path), case.samples, budget, **settings)
    seconds = time.perf_counter() - started
    small.save(path)
    counts = Counter(layer.choice for layer in report.layers if layer.nbytes)
    return [
        name,
        ", ".join(f"{count} {choice}" for choice, count in counts.most_common()),
        case.score(load_plait(case.path, threads), load_plait(path, threads)),
        *(f"{error:.3g}" for error in (budget, report.error)),
        "; ".join(f"{x.changes} of {x.count}, at most {x.bound:.1%}" for x in report.decisions),
        f"{path.stat().st_size / case.path.stat().st_size:.1%}",
        f"{seconds:.0f}",
    ]


def median_seconds(load: Callable[[Path, int], Runner], path: Path, threads: int, inputs: Inputs) -> float:
    run = partial(load(path, threads), inputs)
    times(run, SECONDS / 4)
    return statistics.median(times(run, SECONDS))


def speed(name: str, case: Case, method: str, threads: int) -> list[str]:
    """Each engine has a process of its own, since a spinning pool would slow the next."""
    path = quantized_path(name, method)
    engines = [(load_plait, path), (load_plait, case.path), (partial(load_onnxruntime, exact=True), path)]
    engines += [(load_onnxruntime, path), (load_onnxruntime, case.path)]
    best = [math.inf] * len(engines)
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for _ in range(ROUNDS):
            best = list(map(min, best, (pool.apply(median_seconds, (*x, threads, case.timed)) for x in engines)))
    return [name, *(f"{seconds * 1e3:.3g}" for seconds in best), f"{best[1] / best[0]:.2f}"]


def main() -> None:
    parser = make_parser("benchmarks.quantization", __doc__, CASES)
    parser.add_argument("--only", choices=["accuracy", "speed"], help="speed alone times the files of an earlier run")
    parser.add_argument("--method", default="auto")
    parser.add_argument("--calibration", default="least-error")
    parser.add_argument("--max-error", type=float, help="by default each model has its own")
    parser.add_argument("--max-changed", type=float, help="by default as in plait.quantize")
    options = parser.parse_args()
    cases = {name: CASES[name][0]() for name in options.names}
    if options.only != "speed":
        rows = [accuracy(name, case, options) for name, case in cases.items()]
        header = ["model", "layers", "on other data", "budget", "error", "changed", "file size", "search s"]
        print(table(header, rows, text_columns=3), end="\n\n")
    if options.only != "accuracy":
        header = ["ms", "plait", "plait float32", "onnxruntime exact", "onnxruntime default", "onnxruntime float32"]
        rows = [speed(name, case, options.method, options.threads) for name, case in cases.items()]
        print(table([*header, "gain"], rows))


if __name__ == "__main__":
    main()
