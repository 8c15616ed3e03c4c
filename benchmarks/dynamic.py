"""Models whose shapes come from data, against onnxruntime: python -m benchmarks.dynamic FOLDER [NAME ...]

FOLDER is what `export_dynamic.py` has written. Each model is compiled once, and its results are held to onnxruntime's.
"""

import argparse
import time
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime

import plait
from benchmarks.timing import best_medians

THREADS = 2
DETECTORS = [name + suffix for name in ("mask-rcnn", "keypoint-rcnn", "ssd") for suffix in ("", "-none")]


def feeds_of(name: str) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    if name == "greedy":
        return {"tokens": np.arange(1, 6), "most": np.array(128)}
    if name == "repeat-interleave":
        return {"x": rng.random((100, 256), np.float32), "counts": rng.integers(0, 8, 100)}
    return {"image": rng.random((3, 320, 416), np.float32)}


def difference(ours: list[np.ndarray], theirs: list[np.ndarray]) -> float:
    """The greatest error, as a share of an output's largest element."""
    if [x.shape for x in ours] != [x.shape for x in theirs]:
        return np.inf
    errors = (
        np.abs(a.astype(float) - b).max() / max(np.abs(b).max(), 1e-30)
        for a, b in zip(ours, theirs, strict=True)
        if b.size
    )
    return max(errors, default=0.0)


def row(path: Path) -> str:
    feeds, options = feeds_of(path.stem), onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = THREADS, 3
    # Its idle threads would spin against plait's, in the same process.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    theirs = partial(onnxruntime.InferenceSession(path, options).run, None, feeds)
    started = time.perf_counter()
    ours = partial(plait.load(path).compile(threads=THREADS).run, feeds)
    compiling = time.perf_counter() - started
    results = list(ours().values())
    error = difference(results, theirs())
    own, peer = best_medians(ours, theirs, seconds=0.2)
    figures = f"{compiling:.1f} | {own * 1e3:.3g} | {peer * 1e3:.3g} | {peer / own:.2f} | {error:.0e}"
    return f"| {path.stem} | {len(results[0])} | {figures} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=[*DETECTORS, "greedy", "repeat-interleave"])
    arguments = parser.parse_args()
    print("| model | results | load and compile, s | plait, ms | onnxruntime, ms | speed-up | error |")
    print("|---|---|---|---|---|---|---|")
    for name in arguments.names:
        print(row(arguments.folder / f"{name}.onnx"), flush=True)


if __name__ == "__main__":
    main()
