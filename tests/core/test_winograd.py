import numpy as np
import pytest
from compiling import traced

import plait
from plait import ops
from plait.backends.cpu.building import lower
from plait.backends.cpu.executable import CheckedExecutable
from plait.backends.cpu.image import Options
from plait.ir.graph import TensorType
from plait.ir.sizes import Symbol
from plait.kernel.target import STANDARD, host, runnable
from plait.ops.interpreter import interpret
from plait.ops.tracing import record

RANDOM = np.random.default_rng(0)
KERNEL = RANDOM.standard_normal((70, 66, 3, 3), np.float32)
#: As a share of the largest result.
GREATEST_ERROR = 1e-5


def layer(x, kernel=KERNEL):
    return ops.relu(ops.conv(x, ops.asarray(kernel), [ops.Slide(low=1, high=1), ops.Slide(low=2)]) + 0.5)


def mixes(graph, target="x86-64-v4"):
    bodies = [node.attrs["body"] for node in lower(graph, {}, STANDARD[target]).nodes if "body" in node.attrs]
    return sorted({len(node.attrs["matrix"]) for body in bodies for node in body.nodes if node.op.name == "mix"})


def assert_close(graph, x, exact, target=None):
    executable = CheckedExecutable(graph, {}, Options(target or host(), 2))
    (found,) = executable.run(executable.prepare([x.shape]), [x])
    np.testing.assert_allclose(found, exact, rtol=0, atol=GREATEST_ERROR * abs(exact).max())


def in_float64(x):
    return np.asarray(layer(ops.asarray(x, "float64"), KERNEL.astype(np.float64)))


@pytest.mark.parametrize(("size", "rows"), [((24, 24), [4, 6]), ((23, 26), [4, 6]), ((13, 14), [2, 4]), ((7, 7), [])])
def test_is_used_where_it_pays_and_keeps_its_error_bound(size, rows):
    x = RANDOM.standard_normal((2, 66, *size), np.float32)
    graph = traced(layer, [x])
    assert mixes(graph) == rows
    assert_close(graph, x, in_float64(x))


@pytest.mark.parametrize(("inputs", "outputs", "size"), [(32, 32, 24), (66, 24, 24), (66, 70, 7)])
def test_narrower_vectors_make_it_pay_sooner(inputs, outputs, size):
    x, kernel = RANDOM.standard_normal((1, inputs, size, size), np.float32), KERNEL[:outputs, :inputs]
    graph = traced(lambda x: layer(x, kernel), [x])
    assert mixes(graph, "x86-64-v3") and not mixes(graph, "x86-64-v4")
    assert_close(graph, x, np.asarray(layer(ops.asarray(x, "float64"), kernel.astype(np.float64))))


@pytest.mark.parametrize("target", runnable())
def test_symbolic_sizes(target):
    graph = record(layer, [TensorType(KERNEL.dtype, (Symbol("n"), 66, Symbol("h"), Symbol("w")))])
    x = RANDOM.standard_normal((2, 66, 5, 9), np.float32)
    assert mixes(graph) == [4, 6]
    assert_close(graph, x, in_float64(x), runnable()[target])


def test_a_reader_that_cuts_across_the_squares():
    x = RANDOM.standard_normal((1, 66, 24, 24), np.float32)
    graph = traced(lambda x: layer(x)[:, :, 1:, ::-1], [x])
    assert_close(graph, x, *interpret(graph, x))


def test_can_be_switched_off():
    x = np.zeros((1, 66, 24, 24), np.float32)
    x[0, 0, 10, 10] = np.nan
    assert np.isnan(plait.jit(layer, winograd=False)(x)[0, 0]).sum() == 9
    model = plait.trace(layer, x=x)
    assert np.isnan(model.compile(winograd=False).run({"x": x})["output"][0, 0]).sum() == 9
    assert np.isnan(model.run({"x": x})["output"][0, 0]).sum() > 9
