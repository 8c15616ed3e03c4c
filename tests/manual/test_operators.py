"""docs/operators.md says what the primitives say, of which ONNX's own examples of each operator are made."""

import runpy
import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.backend.test.case.node import collect_testcases
from onnx_import.node_sweep import as_value, has_only_tensors, variant_for
from onnxruntime.capi._pybind_state import get_all_opkernel_def

import plait
from plait.formats.source.converters import table
from plait.ir import dtypes
from plait.ir.graph import calls_python
from plait.ops.tracing import Trace
from plait.transforms import TRANSFORMS

TOOL = runpy.run_path(str(Path(__file__).parents[2] / "tools" / "list_operators.py"))
#: A tangent reaches their results, but is zero for every number.
FLAT = {"Sign", "TreeEnsemble"}


def test_the_page_is_current():
    assert TOOL["PAGE"].read_text(encoding="utf-8") == TOOL["page"](), "run python tools/list_operators.py"


def test_the_exceptions_are_operators():
    assert {*TOOL["IN_PYTHON"], *TOOL["WITHOUT_DERIVATIVE"]} <= {name for _, name in table()}


def test_every_cpu_kernel_of_onnxruntime_is_converted_or_named():
    if not onnxruntime.__version__.startswith(f"{TOOL['ONNXRUNTIME']}."):
        pytest.skip("the page speaks of another version")
    kernels = (kernel for kernel in get_all_opkernel_def() if kernel.provider == "CPUExecutionProvider")
    missing = {(kernel.domain, kernel.op_name) for kernel in kernels} - table().keys()
    functions = {(schema.domain, schema.name) for schema in onnx.defs.get_all_schemas() if schema.has_function}
    named = {(domain.removeprefix("ai.onnx"), name) for domain, _, names in TOOL["LEFT_OUT"] for name in names.split()}
    assert missing - functions == named


@pytest.fixture(scope="module")
def graphs():
    """For each operator, the graphs of its node tests: one for each set of element types and of attributes."""
    with warnings.catch_warnings(action="ignore"):
        cases = [case for case in collect_testcases() if len(case.model.graph.node) == 1]
    found = defaultdict(dict)
    for case in cases:
        graph = case.model.graph
        node, types = graph.node[0], (port.type.tensor_type.elem_type for port in (*graph.input, *graph.output))
        form = (*types, *(attribute.name for attribute in node.attribute))
        if (node.domain, node.op_type) in table() and form not in found[node.op_type]:
            found[node.op_type][form] = graph_of(case)
    return {name: list(filter(None, each.values())) for name, each in found.items()}


def graph_of(case):
    model = plait.load(case.model)
    if general := model._variants.general:
        return general.graph
    inputs = [np.asarray(as_value(x)) for x in case.data_sets[0][0]] if has_only_tensors(model) else None
    return inputs and variant_for(model, inputs).graph


def takes_floats(graph):
    return any(dtypes.is_float(type.dtype) for type in graph.input_types)


def has_derivative(graph):
    with Trace(nested=False) as trace:
        inputs = [trace.input(type) for type in graph.input_types]
        tangents = [trace.input(x.type) if dtypes.is_float(x.dtype) else None for x in inputs]
        return any(tangent is not None for tangent in TRANSFORMS.jvp(graph, inputs, tangents)[1])


@pytest.mark.slow
def test_what_runs_as_python_is_listed_so(graphs):
    seen = {name for name, each in graphs.items() if any(map(calls_python, each))}
    always = {name for name, how in TOOL["IN_PYTHON"].items() if how == "Python"}
    assert always & graphs.keys() <= seen <= TOOL["IN_PYTHON"].keys()


@pytest.mark.slow
def test_what_has_a_derivative_is_listed_so(graphs):
    tried = {name for name, each in graphs.items() if any(map(takes_floats, each))}
    seen = {name for name in tried if any(map(has_derivative, graphs[name]))}
    assert len(tried) > 150 and seen - FLAT == {name for name in tried if TOOL["differentiates"](name) != "no"}
