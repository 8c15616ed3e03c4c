"""Checks the derivatives of a whole graph in the interpreter, in float64.

Native code and the interpreter run the same derived graph, so comparing those cannot show a wrong rule.
"""

import numpy as np

import plait
from fuzzing.cases import direction, operators_in
from plait import ops
from plait.ir import dtypes
from plait.ir.graph import Graph
from plait.ops.interpreter import interpret
from plait.ops.loops import WHILE
from plait.ops.tracing import record
from plait.ops.walking import inline
from plait.transforms.precision import with_floats

# The first may span several jumps, such as those of a remainder by a small number.
_STEPS = (1e-6, 1e-9)


def check_derivatives(case, seed):
    """Forward mode must match finite differences, and reverse mode be its transpose. Returns whether it could tell."""
    numbers = np.random.default_rng(seed)
    arrays = [numbers.normal(size=x.shape) if dtypes.is_float(x.dtype) else x for x in case.runs[0]]
    arrays, floats = list(map(np.asarray, arrays)), [i for i, x in enumerate(case.runs[0]) if dtypes.is_float(x.dtype)]
    try:
        graph = with_floats(case.graph, dtypes.float64)
        outputs, values = _with_every_value(graph, arrays)
    except plait.Error:
        return False
    results = _floats(outputs)
    # An infinity on the way makes a derivative NaN, even where the outputs do not show it.
    if not floats or not results or not all(np.isfinite(y).all() for y in _floats(values)):
        return False
    used, tangents = operators_in(graph), [np.asarray(numbers.normal(size=arrays[i].shape)) for i in floats]

    def derived(*given):
        inputs, tangents = given[: len(arrays)], given[len(arrays) :]

        def function(*varied):
            return _floats(
                inline(graph, [dict(zip(floats, varied, strict=True)).get(i, x) for i, x in enumerate(inputs)])
            )

        primals = [inputs[i] for i in floats]
        _, slopes = plait.jvp(function, primals, list(tangents))
        if WHILE in used:
            return slopes
        outputs, pull = plait.vjp(function, *primals)
        return [*slopes, *map(direction, slopes), *pull(list(map(direction, outputs)))]

    types = [*graph.input_types, *(graph.input_types[i] for i in floats)]
    found, on_the_way = _with_every_value(record(derived, types), [*arrays, *tangents])
    slopes, cotangents, pulled = (
        found[: len(results)],
        found[len(results) : 2 * len(results)],
        found[2 * len(results) :],
    )
    if pulled:
        forward, reverse = _products(slopes, cotangents), _products(tangents, pulled)
        room = 1e-9 * (1 + abs(forward).sum() + abs(reverse).sum())
        # Large terms that cancel, as near a pole, leave their rounding errors behind.
        room += 1e-14 * max(abs(y[np.isfinite(y)]).max(initial=0) for y in _floats(on_the_way))
        assert abs(forward.sum() - reverse.sum()) <= room, "reverse mode is not the transpose of forward mode"
    if ops.stop_gradient not in used:
        moves = dict(zip(floats, tangents, strict=True))
        matches = any(_match_differences(graph, arrays, moves, results, slopes, step) for step in _STEPS)
        assert matches, "the derivative is not the slope"
    return True


def _with_every_value(graph, arrays):
    every_value = (*graph.outputs, *(value for node in graph.nodes for value in node.results))
    values = interpret(Graph(graph.inputs, graph.nodes, every_value), *arrays)
    return values[: len(graph.outputs)], values


def _floats(values):
    return [y for y in values if dtypes.is_float(y.dtype)]


def _products(left, right):
    return np.concatenate([np.ravel(a * b) for a, b in zip(left, right, strict=True)])


def _match_differences(graph, arrays, moves, results, slopes, step):
    def moved(by):
        return _floats(
            interpret(graph, *(np.asarray(x + by * moves[i]) if i in moves else x for i, x in enumerate(arrays)))
        )

    for slope, before, here, after in zip(slopes, moved(-step), results, moved(step), strict=True):
        left, right = (here - before) / step, (after - here) / step
        # Where the differences on the two sides disagree, as at a kink or a jump, they leave that much room.
        room = abs(left - right) + 1e-6 * (1 + abs(here).max(initial=0) + abs(slope).max(initial=0))
        if not (abs(slope - (left + right) / 2) <= room).all():
            return False
    return True
