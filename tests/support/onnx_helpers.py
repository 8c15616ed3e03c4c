"""Builds small ONNX models, and runs them on each of plait's paths and on onnxruntime."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import plait

#: The ways to run a model. The `path` fixture of `onnx_import` goes through them.
PATHS = {
    "interpret": lambda model: model.interpret,
    "checked": lambda model: model.compile(checked=True).run,
    "run": lambda model: model.run,
}
OPSET = 21


def floats(*values):
    return np.array(values, np.float32)


def ints(*values):
    return np.array(values, np.int64)


def texts(*strings):
    return np.array(strings, object)


def noise(*shape, dtype=np.float32):
    """The same numbers for the same shape."""
    return np.asarray(np.random.default_rng([7, *shape]).standard_normal(shape)).astype(dtype)


class Stored:
    """Marks an operand as an initializer rather than an input."""

    def __init__(self, array):
        self.array = np.asarray(array)


class Free:
    """Marks an input whose given axes, by default all but those of length 1, are declared as free."""

    def __init__(self, array, *axes):
        self.array = array
        self.axes = axes or [axis for axis, size in enumerate(array.shape) if size != 1]


def info(name, shape=None, dtype=np.float32):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


def graph_of(nodes, inputs=(), outputs=("y",), stored=None):
    """`inputs` are ValueInfoProtos, `outputs` are names, and `stored` maps names to arrays."""
    initializers = [numpy_helper.from_array(np.asarray(array), name) for name, array in (stored or {}).items()]
    return helper.make_graph(nodes, "graph", inputs, [onnx.ValueInfoProto(name=n) for n in outputs], initializers)


def model_of(graph, opset=OPSET, functions=()):
    opsets = [helper.make_opsetid("", opset), *([helper.make_opsetid("local", 1)] if functions else [])]
    return helper.make_model(graph, opset_imports=opsets, functions=functions, ir_version=10)


def from_text(text, opset=OPSET):
    """A model from ONNX's textual syntax, which may use functions of the domain `local`."""
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]>\n{text}')


def one_node(op_type, *operands, opset=OPSET, outputs=1, **attrs):
    """A model of one node, and its feeds. An operand is an array, a `Free`, a `Stored` or None."""
    names = ["" if operand is None else f"x{i}" for i, operand in enumerate(operands)]
    inputs, stored, feeds = [], {}, {}
    for name, operand in zip(names, operands, strict=True):
        if isinstance(operand, Stored):
            stored[name] = operand.array
        elif operand is not None:
            array, free = (operand.array, operand.axes) if isinstance(operand, Free) else (operand, ())
            feeds[name] = array = np.asarray(array)
            shape = [f"{name}_{axis}" if axis in free else size for axis, size in enumerate(array.shape)]
            inputs.append(info(name, shape, array.dtype))
    results = [f"y{i}" for i in range(outputs)]
    node = helper.make_node(op_type, names, results, name="the node", **attrs)
    return model_of(graph_of([node], inputs, results, stored), opset), feeds


def run(path, proto, feeds):
    return list(PATHS[path](plait.load(proto))(feeds).values())


def run_node(path, op_type, *operands, **options):
    """The node's output, or a list if it has several."""
    results = run(path, *one_node(op_type, *operands, **options))
    return results[0] if len(results) == 1 else results


def run_onnxruntime(proto, feeds):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(proto.SerializeToString(), options).run(None, feeds)


def assert_close(got, expected, tolerance=2e-5):
    assert len(got) == len(expected)
    for a, b in zip(got, expected, strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        if a.dtype.kind == "f":
            np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance)
        else:
            np.testing.assert_array_equal(a, b)


def agrees(path, op_type, *operands, **options):
    """Asserts that plait and onnxruntime give the same outputs for one node."""
    proto, feeds = one_node(op_type, *operands, **options)
    assert_close(run(path, proto, feeds), run_onnxruntime(proto, feeds))


def general_graph(proto):
    """The one graph that serves all sizes."""
    return plait.load(proto)._variants.general.graph


def primitives(graph):
    return [node.op.name for node in graph.nodes]
