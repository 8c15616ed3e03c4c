"""A file in onnxruntime, before and after plait has changed its weights: the nodes that run, and their time."""

import tempfile
from collections import Counter
from pathlib import Path

import onnx
import onnxruntime

import plait
from benchmarks.arguments import make_parser
from benchmarks.cases import RACES
from benchmarks.report import table
from benchmarks.timing import best_medians

NAMES = ("minilm-128", "minilm-int8", "resnet50", "silero", "ocr-rec", "ocr-cls")
SECONDS = 0.15


def opened(path: Path, optimized: Path, threads: int) -> tuple[onnxruntime.InferenceSession, Counter[str]]:
    """A session, and the operators that are left after its fusions."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.optimized_model_filepath = threads, str(optimized)
    options.log_severity_level = 3
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(path, options)
    return session, Counter(node.op_type for node in onnx.load(optimized).graph.node)


def row(name: str, threads: int, folder: Path) -> list[str]:
    race = RACES[name]
    original, inputs = race.source.path(), race.make_inputs(*race.arguments)
    model = plait.load(original)
    for parameter in model.parameters().values():
        parameter *= 0.999
    model.save(folder / "saved.onnx")
    (old, before), (new, after) = (opened(x, folder / "fused.onnx", threads) for x in (original, folder / "saved.onnx"))
    seconds = best_medians(lambda: old.run(None, inputs), lambda: new.run(None, inputs), seconds=SECONDS)
    changes = ", ".join(f"{after[op] - before[op]:+} {op}" for op in before | after if after[op] != before[op])
    return [name, changes or "the same", *(f"{1000 * time:.3g}" for time in seconds)]


def main() -> None:
    options = make_parser("benchmarks.saving", __doc__, NAMES).parse_args()
    with tempfile.TemporaryDirectory() as folder:
        rows = [row(name, options.threads, Path(folder)) for name in options.names]
    print(table(["model", "nodes after fusion", "original, ms", "saved, ms"], rows, text_columns=2))


if __name__ == "__main__":
    main()
