"""`precision="bfloat16"`: products round their operands, and all else stays float32."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from compiling import assert_same, traced

import plait
from plait import nn, ops
from plait.backends.cpu.building import build, lower
from plait.backends.cpu.executable import CheckedExecutable
from plait.backends.cpu.fusion.joining import ATTENTION, PACKING
from plait.backends.cpu.image import Options
from plait.diagnostics import ASSEMBLY
from plait.kernel.target import STANDARD, host
from plait.lowering.fusion import FUSED
from plait.ops.interpreter import interpret

RANDOM = np.random.default_rng(0)
BFLOAT16 = STANDARD["x86-64-v4+bf16"]
needs_instructions = pytest.mark.skipif(not host().has_bfloat16_dots, reason="this processor has no fast bfloat16")


def normal(*shapes):
    return [RANDOM.standard_normal(shape, np.float32) for shape in shapes]


def rounded(x):
    return x.astype(ml_dtypes.bfloat16).astype(np.float32)


def compiled(function, arrays, *, symbolic=False, frozen=(), target=None):
    graph, constants = traced(function, arrays, symbolic=symbolic), {i: arrays[i] for i in frozen}
    executable = CheckedExecutable(graph, constants, Options(target or host(), 2, precision="bfloat16"))
    inputs = [x for i, x in enumerate(arrays) if i not in frozen]
    return executable.run(executable.prepare([x.shape for x in inputs]), inputs)


def convolution(*slide, groups=1):
    return lambda x, w: ops.conv(x, w, [ops.Slide(*slide)] * (x.ndim - 2), groups)


PRODUCTS = {
    "whole vectors": (ops.matmul, (13, 64), (64, 128)),
    "odd depth": (ops.matmul, (7, 77), (77, 21)),
    "deep": (ops.matmul, (29, 2501), (2501, 70)),
    "deep and narrow": (ops.matmul, (29, 1100), (1100, 9)),
    "batched, by rows": (lambda a, b: a @ b.mT, (2, 9, 35), (2, 19, 35)),
    "both transposed": (lambda a, b: a.mT @ b.mT, (40, 11), (23, 40)),
    "padded convolution": (convolution(1, 1, 1, 1), (2, 17, 6, 7), (20, 17, 3, 3)),
    "pairs of channels": (convolution(2, 1, 3, 3), (2, 34, 9, 8), (64, 34, 5, 5)),
    "pairs, in groups": (convolution(1, 2, 2, 0, groups=2), (2, 64, 30), (36, 32, 5)),
    "pairs, with a batch": (ops.matmul, (3, 5, 70), (70, 33)),
    "deep convolution": (convolution(2, 1, 1, 1), (1, 301, 6, 5), (64, 301, 3, 3)),
    "dilated, in groups": (convolution(1, 2, 2, 0, groups=2), (2, 34, 30), (36, 17, 5)),
}


@needs_instructions
@pytest.mark.parametrize("mode", ["frozen", "fixed", "symbolic"])
@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_is_that_of_its_rounded_operands(name, mode):
    function, *shapes = PRODUCTS[name]
    arrays = normal(*shapes)
    if mode == "symbolic" and len(shapes[1]) > 2 and "batched" not in name:
        function, arrays = (lambda x, function=function, w=arrays[1]: function(x, ops.asarray(rounded(w)))), arrays[:1]
    found = compiled(function, arrays, symbolic=mode == "symbolic", frozen=[1] * (mode == "frozen"))
    assert_same(found, interpret(traced(function, arrays), *map(rounded, arrays)), roundings=32)


@pytest.mark.parametrize("name", PRODUCTS)
def test_the_lowered_graph_means_the_same(name):
    function, *shapes = PRODUCTS[name]
    graph = traced(function, arrays := normal(*shapes))
    lowered = lower(graph, {}, BFLOAT16, precision="bfloat16")
    assert_same(interpret(lowered, *arrays), interpret(graph, *map(rounded, arrays)), roundings=32)


def test_rows_are_rounded_by_the_kernel_that_makes_them():
    arrays = normal((40, 64), (64, 128), (128, 64))
    graph = traced(lambda x, a, b: ops.tanh(x @ a) @ b, arrays)
    lowered = lower(graph, dict(list(enumerate(arrays))[1:]), BFLOAT16, precision="bfloat16")
    assert [node.result.type.dtype for node in lowered.nodes if node.op is FUSED] == [np.uint16, np.uint16, np.float32]


@needs_instructions
def test_a_panel_that_is_packed_by_its_own_task():
    target, arrays = replace(host(), level2=128 << 10), normal((9, 401), (401, 200))
    assert any(node.op is PACKING for node in lower(traced(ops.matmul, arrays), {}, target, precision="bfloat16").nodes)
    assert_same(compiled(ops.matmul, arrays, target=target), [rounded(arrays[0]) @ rounded(arrays[1])], roundings=32)


@needs_instructions
@pytest.mark.parametrize("symbolic", [False, True])
def test_attention_is_still_one_kernel(symbolic):
    def attention(q, k, v):
        return ops.softmax(q @ k.mT / 6) @ v

    arrays = normal((2, 29, 40), (2, 37, 40), (2, 37, 24))
    graph = traced(attention, arrays, symbolic=symbolic)
    assert [node.op for node in lower(graph, {}, host(), precision="bfloat16").nodes].count(ATTENTION) == 1
    (found,), (exact,) = compiled(attention, arrays, symbolic=symbolic), interpret(graph, *arrays)
    assert 1e-4 < np.abs(found - exact).max() < 2e-2


@needs_instructions
def test_what_is_not_finite_stays_in_its_row():
    a, b = normal((8, 33), (33, 16))
    a[3, 0], a[5, 32] = np.nan, np.inf
    (found,) = compiled(ops.matmul, [a, b], frozen=[1])
    assert np.isnan(found[3]).all() and np.isinf(found[5]).all() and np.isfinite(found[[0, 1, 2, 4, 6, 7]]).all()


@pytest.mark.parametrize(
    ("target", "precision", "is_used"),
    [(BFLOAT16, "bfloat16", True), (BFLOAT16, "float32", False), (STANDARD["x86-64-v4"], "bfloat16", False)],
)
def test_it_takes_both_the_option_and_the_instructions(target, precision, is_used, caplog):
    a, b = normal((40, 128), (128, 64))
    with caplog.at_level(ASSEMBLY, "plait.llvm"):
        build(traced(ops.matmul, [a, b]), {1: b}, Options(target, 1, precision=precision))
    assert ("vdpbf16ps" in caplog.text, "vfmadd" in caplog.text) == (is_used, not is_used)


@needs_instructions
def test_every_way_of_compiling_takes_the_option():
    layer, (x,) = nn.Linear(64, 32, bias=False), normal((8, 64))
    model, wanted = (
        plait.trace(layer, x=plait.spec("float32", "T", 64)),
        rounded(x) @ rounded(np.asarray(layer.weight)).T,
    )
    assert np.abs(model.run({"x": x})["output"] - wanted).max() > 1e-3
    for found in (
        model.compile(precision="bfloat16").run({"x": x})["output"],
        plait.jit(layer, precision="bfloat16")(x),
        plait.stream(model, "T", chunk=8, precision="bfloat16").push({"x": x})["output"],
    ):
        np.testing.assert_allclose(found, wanted, atol=1e-5)
    options = {"precision": "bfloat16", "progress": False}
    history = plait.fit(layer, lambda net, x: nn.l1_loss(net(x), wanted), plait.optim.SGD(0.0), [x], **options)
    assert history.steps["loss"][0] < 1e-6


def test_another_precision_is_refused():
    with pytest.raises(plait.ArgumentError, match='"float32" or "bfloat16"'):
        plait.jit(plait.sin, precision="float16")
