"""Runs the node tests of the installed `onnx` package, with every input left as a run-time input.

    python tests/onnx_import/node_sweep.py [--path interpret] [--match resize] [--symbolic] [--list]

Each case gets one verdict, and the last two make the command exit non-zero:

    pass         within the case's own tolerance
    rounding     outside it, but by less than one rounding error of the output's largest element
    disputed     outside it, but onnxruntime gives plait's answer too
    random       outside it, but the case expects the draws of one particular generator
    unsupported  refused with an UnsupportedError
    wrong        any other answer
    crash        any other error
"""

import argparse
import re
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.case.test_case import TestCase

import plait

VERDICTS = ("pass", "rounding", "disputed", "random", "unsupported", "wrong", "crash")


def runner(model: plait.Model, path: str) -> Callable[..., Any]:
    return model.compile(checked=True).run if path == "checked" else getattr(model, path)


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


def difference(results: Sequence[np.ndarray], outputs: Sequence[Any], case: TestCase, slack: bool = False) -> str:
    """How the results differ from the expected outputs, or nothing if they do not."""
    for got, expected in zip(results, map(as_array, outputs), strict=True):
        if (got.dtype, got.shape) != (expected.dtype, expected.shape):
            return f"{got.dtype}{got.shape} instead of {expected.dtype}{expected.shape}"
        try:
            if got.dtype.kind in "biuO":
                np.testing.assert_array_equal(got, expected)
                continue
            # ONNX's own runner allows bfloat16 two units in the last place.
            rtol = max(case.rtol, 2**-6) if got.dtype.name == "bfloat16" else case.rtol
            wide = expected.astype(np.float64)
            rounding = float(ml_dtypes.finfo(got.dtype).eps) * np.abs(wide[np.isfinite(wide)]).max(initial=0)
            np.testing.assert_allclose(got.astype(np.float64), wide, rtol, case.atol + slack * rounding)
        except AssertionError as error:
            return str(error)
    return ""


def onnxruntime_agrees(case: TestCase, feeds: dict[str, np.ndarray], results: Sequence[np.ndarray]) -> bool:
    try:
        outputs = onnxruntime.InferenceSession(case.model.SerializeToString()).run(None, feeds)
    except Exception:
        return False
    return not difference(results, outputs, case)


def outcome(case: TestCase, path: str, symbolic: bool) -> tuple[str, str]:
    """The verdict, and the reason for it."""
    try:
        model = plait.load(with_free_sizes(case.model) if symbolic else case.model)
        run = runner(model, path)
        for inputs, outputs in case.data_sets:
            feeds = dict(zip(model.inputs, map(as_array, inputs), strict=True))
            results = list(run(feeds).values())
            if reason := difference(results, outputs, case):
                if not difference(results, outputs, case, slack=True):
                    return "rounding", reason
                if any(node.op_type.startswith(("Bernoulli", "Random")) for node in case.model.graph.node):
                    return "random", reason
                return "disputed" if onnxruntime_agrees(case, feeds, results) else "wrong", reason
    except plait.UnsupportedError as error:
        return "unsupported", str(error)
    except Exception as error:
        return "crash", f"{type(error).__name__}: {error}"
    return "pass", ""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--path", choices=("interpret", "run", "checked"), action="append", help="default: interpret and run"
    )
    parser.add_argument("--match", default="", help="a regular expression for the names of cases")
    parser.add_argument("--symbolic", action="store_true", help="make every size of every input free")
    parser.add_argument("--list", action="store_true", help="list every case that does not pass")
    options = parser.parse_args()
    with warnings.catch_warnings(action="ignore"):
        cases = [case for case in collect_testcases() if re.search(options.match, case.name)]
    failed = False
    for path in options.path or ["interpret", "run"]:
        counts = Counter(dict.fromkeys(VERDICTS, 0))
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
