"""The verifier, the printer, dead code, long graphs and the budget of folding."""

import gc
import tracemalloc
import weakref
from dataclasses import replace

import numpy as np
import pytest

import plait
from plait import ops
from plait.ir import dtypes
from plait.ir.graph import Graph, Origin, Payload, TensorType, input_value
from plait.ir.printer import show
from plait.ir.sizes import Symbol
from plait.ir.verifier import InvalidGraphError, verify
from plait.ops.interpreter import interpret
from plait.ops.origins import originating
from plait.ops.tracing import record
from plait.passes import simplify

n, m = Symbol("n"), Symbol("m")


def floats(*shape):
    return TensorType(dtypes.float32, shape)


def names(graph):
    return [node.op.name for node in graph.nodes]


def broken_graphs():
    good = record(lambda x: ops.exp(-x), [floats(n)])
    first, second = good.nodes
    mistyped = replace(first, types=(floats(3),))
    yield "distinct input", replace(good, inputs=good.inputs * 2)
    yield "distinct input", replace(good, inputs=(*good.inputs, first.result))
    yield "no input gives", Graph((input_value(floats(2 * n)),), (), ())
    yield "before its definition", replace(good, nodes=(second, first))
    yield "listed twice", replace(good, nodes=(first, first, second))
    yield "should have the types", Graph(good.inputs, (mistyped,), mistyped.results)
    yield "before it is bound", record(lambda x: ops.iota(m), [floats(n)])
    yield "output is not defined", replace(good, nodes=(first,))
    flag = TensorType(dtypes.bool_, ())
    yield ("before it is bound", record(lambda p: ops.cond(p, lambda: [ops.iota(m)], lambda: [ops.iota(2)]), [flag]))


@pytest.mark.parametrize(("message", "graph"), list(broken_graphs()))
def test_verifier_rejects(message, graph):
    with pytest.raises(InvalidGraphError, match=message):
        verify(graph)


def test_printer():
    def function(flag, x):
        with originating(Origin("pick")):
            return ops.cond(flag, lambda: [-x], lambda: [x])

    graph = record(function, [TensorType(dtypes.bool_, ()), floats(n, 2)])
    assert show(graph).splitlines() == [
        "graph(%0: bool[], %1: float32[n, 2]):",
        "  %2: float32[n, 2] = cond(%0, %1, branches=(..., ...), types=(float32[n, 2],))",
        "    graph(%3: float32[n, 2]):",
        "      %4: float32[n, 2] = negative(%3)",
        "      return %4",
        "    graph(%5: float32[n, 2]):",
        "      return %5",
        "  return %2",
    ]
    assert 'negative(%3)  # in node "pick"' in show(graph, origins=True)


def test_dead_code_goes_but_its_checks_stay():
    graph = simplify(record(lambda x, y: (ops.exp(x + y), x)[1], [floats(n), floats(m)]))
    assert names(graph) == ["check"]
    with pytest.raises(plait.ShapeError, match=r"float32\[2\] and float32\[3\]"):
        interpret(graph, np.zeros(2, np.float32), np.zeros(3, np.float32))


def test_a_size_keeps_the_node_that_binds_it():
    graph = simplify(record(lambda count: ops.iota(ops.as_size(count)), [TensorType(dtypes.int64, ())]))
    assert names(graph) == ["bind_size", "iota"]


def test_a_long_chain_needs_no_recursion():
    def chain(x):
        for _ in range(20_000):
            x = -x
        return x

    one = np.ones(1, np.float32)
    start = ops.asarray(one)
    assert np.asarray(chain(start)) == 1
    unforced, watch = chain(start), weakref.ref(start)
    graph = simplify(record(chain, [floats(n)]))
    verify(graph)
    assert len(show(graph).splitlines()) == len(graph.nodes) + 2
    assert interpret(graph, one) == (1,)
    del graph, unforced, start
    gc.collect()
    assert watch() is None


@pytest.mark.parametrize(
    "huge",
    [
        lambda: ops.exp(ops.full((1 << 14, 1 << 14), 1.0)),
        lambda: ops.iota(1 << 28),
        lambda: ops.iota(1 << 14)[:, None] + ops.iota(1 << 14),
        lambda: ops.pad(ops.asarray([1.0]), {0: ops.Padding(0, 1 << 28)}),
        lambda: ops.reshape(ops.broadcast_to(ops.asarray([1.0, 2.0]), (1 << 27, 2)), -1),
    ],
)
def test_a_huge_constant_is_not_made(huge):
    tracemalloc.start()
    try:
        graph = simplify(record(huge, []))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert graph.output_types[0].size >= 1 << 28
    assert peak < 8 << 20


def test_small_payloads_compare_by_their_bits():
    assert Payload(np.array([np.nan])) == Payload(np.array([np.nan]))
    assert Payload(np.array(0.0)) != Payload(np.array(-0.0))


@pytest.mark.parametrize("side", [1 << 22, 1 << 32])
def test_the_interpreter_reports_a_tensor_that_cannot_fit(side):
    with pytest.raises(plait.OutOfMemoryError, match="more memory than there is"):
        np.asarray(ops.full((side, side), 1.0) * 2)
