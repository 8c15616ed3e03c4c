"""From a seed to a graph, the way to compile it, and its inputs."""

import math
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

import plait
from fuzzing.builder import DTYPES, MOST_ELEMENTS, Builder, Unsuitable
from fuzzing.openings import OPENINGS
from fuzzing.replacements import add_replacements
from plait import ops
from plait.backends.cpu.image import Options
from plait.ir import dtypes, sizes
from plait.ir.graph import Graph, subgraphs
from plait.ir.printer import show
from plait.kernel.target import runnable
from plait.ops.loops import WHILE
from plait.ops.tracing import Trace
from plait.ops.walking import inline


class Case(NamedTuple):
    graph: Graph
    constants: dict
    options: Options
    #: For each run, all the inputs, frozen ones included.
    runs: list

    def __str__(self):
        shapes = [[x.shape for x in arrays] for arrays in self.runs]
        target, threads, *_ = self.options
        machine = f"{target.cpu}, {target.level2} bytes of cache, {threads} threads"
        inputs = f"frozen {list(self.constants)}, updates {self.options.updates}"
        return f"{show(self.graph)}\n{machine}, {inputs}, shapes {shapes}"


def make_case(seed, *, may_call_python=False):
    with Trace(nested=False) as trace:
        b = Builder(seed, trace, may_call_python)
        graph = trace.finish(_outputs(b))
    graph, updates = _extended(b, graph)

    numbers, special = np.random.default_rng(seed), b.chance(0.2)
    constants = {i: _strided(b, _array(numbers, graph.input_types[i], {}, special)) for i in b.frozen}
    runs = [b.symbols, *({s: b.choice([n, n + 1, b.randint(0, n)]) for s, n in b.symbols.items()} for _ in "ab")]
    arrays = [
        [constants[i] if i in constants else _array(numbers, t, run, special) for i, t in enumerate(graph.input_types)]
        for run in runs[: 3 if b.symbols else 2]
    ]
    target = b.choice(list(runnable().values()))
    # With a small cache, even small products are cut into blocks.
    target = replace(target, level2=b.choice([8 << 10, 64 << 10, 1 << 20]))
    # Winograd's convolution is allowed to spread a NaN.
    return Case(graph, constants, Options(target, b.randint(1, 3), winograd=not special, updates=updates), arrays)


def operators_in(graph):
    return {node.op for node in graph.nodes}.union(*(operators_in(g) for n in graph.nodes for g in subgraphs(n)))


def _outputs(b):
    opened = b.chance(0.25)
    if opened:
        with suppress(Unsuitable):
            b.tensors.append(b.choice(OPENINGS)(b))
    while not b.tensors:
        shape = [b.length() for _ in range(b.choice([0, 1, 2, 2, 2, 3, 3, 3, 4, 4, 4, 5]))]
        if math.prod(n or 1 for n in shape) <= (MOST_ELEMENTS if b.large else 8000):
            b.tensors.append(b.first_input(shape, b.choice(DTYPES)))
    for _ in range(b.randint(0, 4) if opened else b.randint(1, b.choice([4, 8, 12]))):
        b.tensors += b.step(b.tensors[-1] if b.chance(0.8) else b.choice(b.tensors))
    return [b.tensors[-1], *b.choices(b.tensors, k=b.choice([0, 0, 1, 3]))]


def _extended(b, graph):
    """The graph, perhaps with derivatives and with outputs that replace inputs, and the positions of those."""
    with Trace(nested=False) as b.trace:
        inputs = [b.trace.input(type) for type in graph.input_types]
        try:
            outputs = inline(graph, inputs)
        except plait.ShapeError:
            # Built again, a size turns out to be known, and wrong. Every run of this graph has to fail.
            return graph, ()
        outputs = _derivatives(b, graph, inputs) if b.chance(0.35) and _has_floats(graph) else outputs
        live = [x for position, x in enumerate(inputs) if position not in b.frozen]
        updates = add_replacements(b, live, outputs) if b.chance(0.25) else ()
        return b.trace.finish(outputs), updates


def _has_floats(graph):
    return all(any(dtypes.is_float(type.dtype) for type in types) for types in (graph.input_types, graph.output_types))


def direction(x):
    """A tangent or cotangent that needs no input, since the shape may depend on data."""
    return (ops.reshape(ops.fmod(ops.iota(x.size) * 5, 13), x.shape) - 6).astype(x.dtype) / 4


def _derivatives(b, graph, inputs):
    """Forward or reverse derivatives of the whole graph, with or without its own outputs."""
    floats = [i for i, x in enumerate(inputs) if dtypes.is_float(x.dtype)]
    varied = b.sample(floats, min(len(floats), b.randint(1, 3)))

    def function(*given):
        outputs = inline(graph, [dict(zip(varied, given, strict=True)).get(i, x) for i, x in enumerate(inputs)])
        return [y for y in outputs if dtypes.is_float(y.dtype)]

    primals = [inputs[i] for i in varied]
    if WHILE in operators_in(graph) or b.chance(0.2):
        outputs, found = plait.jvp(function, primals, list(map(direction, primals)))
    else:
        outputs, pull = plait.vjp(function, *primals)
        found = pull(list(map(direction, outputs)))
    return [*found, *(outputs if b.chance(0.5) else ())]


def _strided(b, array):
    """The same values, lying in memory as a user's weights might."""
    if not array.ndim or b.chance(0.7):
        return array
    return b.choice([np.asfortranarray(array), array[::-1].copy()[::-1], np.repeat(array, 3, -1)[..., ::3]])


def _array(numbers, type, values, special):
    shape = [max(sizes.substitute(n, values), 0) for n in type.shape]
    if type.dtype == bool:
        return np.array(numbers.random(shape) < 0.5)
    if dtypes.is_integer(type.dtype):
        reach = 128 if type.dtype.itemsize == 1 else 40
        array, edges = np.array(numbers.integers(-reach, reach, shape)).astype(type.dtype), dtypes.limits(type.dtype)
    else:
        array, edges = np.array(numbers.normal(size=shape)).astype(type.dtype), [np.nan, np.inf, -np.inf, 0, -0.0]
    if special and array.size:
        array.flat[numbers.integers(array.size, size=2)] = numbers.choice(np.array(edges, type.dtype), 2)
    return array
