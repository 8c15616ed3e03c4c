"""Runs the node tests of the installed `onnx` package, with every input left as a run-time input.

    python tests/onnx_import/node_sweep.py [--path interpret] [--match resize] [--symbolic] [--list]

A wrong answer or a crash makes it exit non-zero. A case that plait refuses as unsupported does not.
"""

import argparse
import re
import sys
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.case.test_case import TestCase

import plait

PATHS: dict[str, Callable[[plait.Model], Callable[..., Any]]] = {
    "interpret": lambda model: model.interpret,
    "run": lambda model: model.run,
    "checked": lambda model: model.compile(checked=True).run,
}


def with_free_sizes(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy in which each size of each input is a symbol of its own."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    for info in copy.graph.input:
        for dim in info.type.tensor_type.shape.dim:
            dim.Clear()
    return copy


def as_array(value: Any) -> np.ndarray:
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def compare(got: np.ndarray, expected: np.ndarray, case: TestCase) -> None:
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape), (
        f"{got.dtype}{got.shape} instead of {expected.dtype}{expected.shape}"
    )
    if got.dtype.kind in "biu":
        np.testing.assert_array_equal(got, expected)
    else:
        # ONNX's own runner allows bfloat16 two units in the last place.
        rtol = max(case.rtol, 2**-6) if got.dtype.name == "bfloat16" else case.rtol
        np.testing.assert_allclose(got.astype(np.float64), expected.astype(np.float64), rtol, case.atol)


def outcome(case: TestCase, path: str, symbolic: bool) -> tuple[str, str]:
    """One of "pass", "unsupported", "wrong" and "crash", with the reason."""
    try:
        model = plait.load(with_free_sizes(case.model) if symbolic else case.model)
        run = PATHS[path](model)
        for inputs, outputs in case.data_sets:
            results = run(dict(zip(model.inputs, map(as_array, inputs), strict=True)))
            try:
                for got, expected in zip(results.values(), outputs, strict=True):
                    compare(got, as_array(expected), case)
            except AssertionError as error:
                return "wrong", str(error)
    except plait.UnsupportedError as error:
        return "unsupported", str(error)
    except Exception as error:
        return "crash", f"{type(error).__name__}: {error}"
    return "pass", ""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--path", choices=PATHS, action="append", help="default: interpret and run")
    parser.add_argument("--match", default="", help="a regular expression for the names of cases")
    parser.add_argument("--symbolic", action="store_true", help="make every size of every input free")
    parser.add_argument("--list", action="store_true", help="list the unsupported cases too")
    options = parser.parse_args()
    with warnings.catch_warnings(action="ignore"):
        cases = [case for case in collect_testcases() if re.search(options.match, case.name)]
    failed = False
    for path in options.path or ["interpret", "run"]:
        counts = Counter(dict.fromkeys(["pass", "unsupported", "wrong", "crash"], 0))
        for case in cases:
            verdict, reason = outcome(case, path, options.symbolic)
            counts[verdict] += 1
            if verdict in ("wrong", "crash") or (options.list and reason):
                print(f"{verdict} {case.name}: {' '.join(reason.split())[:300]}", flush=True)
        print(f"{path}: {len(cases)} cases, " + ", ".join(f"{n} {verdict}" for verdict, n in counts.items()))
        failed |= bool(counts["wrong"] or counts["crash"])
    return failed


if __name__ == "__main__":
    sys.exit(main())
