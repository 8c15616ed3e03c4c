"""Runs the node tests of the installed `onnx` package, with every input left as a run-time input.

    python tests/onnx_import/node_sweep.py [--path interpret] [--match resize] [--part 1/4] [--symbolic] [--list]

The paths:

    backend      native code, through plait.backend (the default)
    interpret    the NumPy interpreter
    checked      native code between guard pages
    export       saved, held to onnx.checker, loaded again and interpreted
    primitives   the same, but written from plait's graph, as a transformed model is
    derivative   reverse derivatives in float64 against central differences, for each input of floats

Each case gets one verdict, and the last two make the command exit non-zero:

    pass         within the case's own tolerance
    rounding     outside it, but by less than one rounding error of the output's largest element
    disputed     outside it, but onnxruntime gives plait's answer too
    random       outside it, but the case expects the draws of one particular generator
    skipped      no output varies smoothly with an input (derivative), or not all is plain tensors (primitives)
    unsupported  refused with an UnsupportedError
    wrong        any other answer
    crash        any other error
"""

import argparse
import re
import runpy
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any
from unittest import mock

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.case.test_case import TestCase

import plait
import plait.backend
from plait.formats.onnx.reading import read
from plait.formats.source.importer import every_graph
from plait.ir.graph import calls_python, type_of
from plait.model.inputs import is_plain
from plait.model.variants import Definition, Variant, Variants
from plait.ops.callbacks import Callback
from plait.ops.origins import current_origin

PATHS = ("backend", "interpret", "checked", "export", "primitives", "derivative")
VERDICTS = ("pass", "rounding", "disputed", "random", "skipped", "unsupported", "wrong", "crash")
STEP = 1e-7


@cache
def page() -> dict[str, Any]:
    """What docs/operators.md says of each operator."""
    return runpy.run_path(str(Path(__file__).parents[2] / "tools" / "list_operators.py"))


def has_only_tensors(model: plait.Model) -> bool:
    return all(map(is_plain, [*model.inputs.values(), *model.outputs.values()]))


def variant_for(model: plait.Model, inputs: Sequence[np.ndarray]) -> Variant:
    return model._variants.find([type_of(x) for x in inputs], [x.view for x in inputs])


def as_primitives(model: plait.Model, inputs: Sequence[np.ndarray]) -> plait.Model | None:
    """The graph that serves the inputs, as a model that has no file to go back to."""
    if not has_only_tensors(model) or calls_python((variant := variant_for(model, inputs)).graph):
        return None
    ports = dict(zip(model.inputs, variant.graph.input_types, strict=False))
    return plait.Model(Definition(ports, model.outputs, model.variables(), Variants(ports, variant, None)))


def runner(proto: onnx.ModelProto, path: str, example: list[Any]) -> Callable[[list[Any]], Sequence[Any]] | None:
    if path == "backend":
        return plait.backend.prepare(proto, threads=1).run
    model = plait.load(proto)
    if path == "primitives" and not (model := as_primitives(model, example)):
        return None
    if path in ("export", "primitives"):
        with tempfile.TemporaryDirectory() as folder:
            model.save(file := Path(folder, "saved.onnx"))
            onnx.checker.check_model(file, full_check=True)
            model = plait.load(file.read_bytes())
    run = model.compile(checked=True).run if path == "checked" else model.interpret
    return lambda inputs: list(run(dict(zip(model.inputs, inputs, strict=True))).values())


def with_free_sizes(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy in which each size of each input is a symbol of its own."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    for info in copy.graph.input:
        for dim in info.type.tensor_type.shape.dim:
            dim.Clear()
    return copy


def as_value(value: Any) -> Any:
    if value is None or isinstance(value, list):
        return value
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def difference(got: Any, expected: Any, case: TestCase, slack: bool = False) -> str:
    """How a result, or a list of them, differs from what is expected. It is empty if it does not."""
    if isinstance(got, list) and isinstance(expected, list) and len(got) == len(expected):
        differences = (difference(a, as_value(b), case, slack) for a, b in zip(got, expected, strict=True))
        return next(filter(None, differences), "")
    if not (isinstance(got, np.ndarray) and isinstance(expected, np.ndarray)):
        return "" if got is expected else f"{got} instead of {expected}"
    if (got.dtype, got.shape) != (expected.dtype, expected.shape):
        return f"{got.dtype}{got.shape} instead of {expected.dtype}{expected.shape}"
    try:
        if "float" not in got.dtype.name:
            np.testing.assert_array_equal(got, expected)
            return ""
        # ONNX's own runner allows bfloat16 two units in the last place.
        rtol = max(case.rtol, 2**-6) if got.dtype.name == "bfloat16" else case.rtol
        wide = expected.astype(np.float64)
        rounding = float(ml_dtypes.finfo(got.dtype).eps) * np.abs(wide[np.isfinite(wide)]).max(initial=0)
        np.testing.assert_allclose(got.astype(np.float64), wide, rtol, case.atol + slack * rounding)
    except AssertionError as error:
        return str(error)
    return ""


def onnxruntime_agrees(case: TestCase, inputs: Sequence[Any], results: list[Any]) -> bool:
    try:
        session = onnxruntime.InferenceSession(case.model.SerializeToString())
        outputs = session.run(None, {item.name: x for item, x in zip(session.get_inputs(), inputs, strict=True)})
    except Exception:
        return False
    return not difference(results, outputs, case)


def draws(case: TestCase) -> bool:
    return any(node.op_type.startswith(("Bernoulli", "Random", "Dropout")) for node in case.model.graph.node)


def compare_values(case: TestCase, proto: onnx.ModelProto, path: str) -> tuple[str, str]:
    if not (run := runner(proto, path, list(map(as_value, case.data_sets[0][0])))):
        return "skipped", ""
    for given, outputs in case.data_sets:
        inputs = list(map(as_value, given))
        results = list(run(inputs))
        if reason := difference(results, list(outputs), case):
            if not difference(results, list(outputs), case, slack=True):
                return "rounding", reason
            if draws(case):
                return "random", reason
            return "disputed" if onnxruntime_agrees(case, inputs, results) else "wrong", reason
    return "pass", ""


def compare_derivatives(case: TestCase, proto: onnx.ModelProto) -> tuple[str, str]:
    model, inputs = plait.load(proto), list(map(as_value, case.data_sets[0][0]))
    if not has_only_tensors(model):
        return "skipped", ""
    floats = [i for i, x in enumerate(inputs) if "float" in x.dtype.name and x.size]
    # An input that decides the graph's structure, such as the scales of a Resize, has no derivative.
    pinned = variant_for(model, inputs).pinned
    varied = [i for i in floats if i not in pinned]
    if not varied or not any("float" in as_value(y).dtype.name for y in case.data_sets[0][1]):
        return "skipped", ""
    if any(node.op_type in ("BitCast", "Bernoulli", "RandomUniformLike") for node in proto.graph.node):
        return "skipped", ""
    wide, inputs = model.astype(np.float64), [x.astype(np.float64) if "float" in x.dtype.name else x for x in inputs]
    slopes = {i: pair for i in varied if (pair := both_slopes(wide, inputs, i))}
    if off := {i: pair for i, pair in slopes.items() if not agree(*pair)}:
        return "wrong", "; ".join(f"a slope of {a} instead of {b}" for a, b in off.values())
    if not any(exact for exact, _ in slopes.values()):
        return "skipped", ""
    if len(proto.graph.node) == 1 and page()["differentiates"](proto.graph.node[0].op_type) == "no":
        return "wrong", "a derivative, which docs/operators.md denies"
    return "pass", ""


def agree(exact: float, estimate: float) -> bool:
    return abs(exact - estimate) <= 1e-4 * abs(estimate) + 1e-6


def both_slopes(model: plait.Model, inputs: list[np.ndarray], position: int) -> tuple[float, float] | None:
    """The slope of a random sum of the outputs along a random change of one input, exact and estimated."""
    random = np.random.default_rng(0)
    direction = random.standard_normal(inputs[position].shape)
    # The case's own numbers often lie on a kink or at the edge of the domain.
    point = np.asarray(inputs[position] * random.uniform(0.998, 0.999, direction.shape) + 1e-4 * abs(direction))

    def outputs(x: Any) -> list[Any]:
        results = model(*inputs[:position], x, *inputs[position + 1 :])
        return [y for y in (results if isinstance(results, tuple) else [results]) if y.dtype == np.float64]

    before, after = ([np.asarray(y) for y in outputs(point + sign * STEP * direction)] for sign in (-1, 1))
    if [y.shape for y in before] != [y.shape for y in after]:
        return None
    with np.errstate(all="ignore"):
        changes = [(b - a) / (2 * STEP) for a, b in zip(before, after, strict=True)]
    if any(np.isnan(y).any() for y in before):
        return None
    weights = [random.standard_normal(y.shape) * np.isfinite(y) for y in changes]
    estimate = sum(np.sum(w * np.nan_to_num(y, posinf=0, neginf=0)) for w, y in zip(weights, changes, strict=True))
    (gradient,) = plait.vjp(outputs, point)[1](weights)
    return float(np.sum(np.asarray(gradient) * direction)), float(estimate)


def outcome(case: TestCase, path: str, symbolic: bool = False) -> tuple[str, str]:
    """The verdict, and the reason for it."""
    proto = with_free_sizes(case.model) if symbolic else case.model
    try:
        return compare_derivatives(case, proto) if path == "derivative" else compare_values(case, proto, path)
    except plait.UnsupportedError as error:
        return "unsupported", str(error)
    except Exception as error:
        return "crash", f"{type(error).__name__}: {error}"


@contextmanager
def noting_python(case: TestCase, operators: Counter[str]) -> Iterator[None]:
    """Counts the case for the operators in it that run as Python."""
    nodes, reference, listed = set(), Callback.reference, page()["IN_PYTHON"]

    def noted(*args: Any, **kwargs: Any) -> Any:
        nodes.add(current_origin().name)
        return reference(*args, **kwargs)

    with mock.patch.object(Callback, "reference", noted):
        yield
    if nodes:
        inside = (node for graph in every_graph(read(case.model).graph) for node in graph.nodes)
        called = {node.op_type for node in inside if node.name in nodes}
        assert called <= listed.keys(), f"docs/operators.md does not say that {called} run as Python"
        operators[" and ".join(sorted(called))] += 1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--path", choices=PATHS, action="append")
    parser.add_argument("--match", default="", help="a regular expression for the names of cases")
    parser.add_argument("--part", default="1/1", help="I/N: every Nth case, from the Ith")
    parser.add_argument("--symbolic", action="store_true", help="make every size of every input free")
    parser.add_argument("--list", action="store_true", help="list every case that does not pass, with the reason")
    options = parser.parse_args()
    first, parts = map(int, options.part.split("/"))
    with warnings.catch_warnings(action="ignore"):
        cases = [case for case in collect_testcases() if re.search(options.match, case.name)][first - 1 :: parts]
    failed = False
    for path in options.path or ["backend"]:
        counts, python = Counter(), Counter()
        for case in cases:
            with noting_python(case, python):
                verdict, reason = outcome(case, path, options.symbolic)
            counts[verdict] += 1
            if verdict in ("wrong", "crash") or (options.list and verdict != "pass"):
                print(f"{verdict} {case.name}: {' '.join(reason.split())[:300]}", flush=True)
        print(f"{path}: {len(cases)} cases, " + ", ".join(f"{counts[v]} {v}" for v in VERDICTS if counts[v]))
        print(f"  {python.total()} call Python" + "".join(f", {n} for {name}" for name, n in sorted(python.items())))
        failed |= bool(counts["wrong"] or counts["crash"])
    return failed


if __name__ == "__main__":
    sys.exit(main())
