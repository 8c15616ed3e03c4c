"""Walks the registry, and tries every rule of every primitive on its own examples."""

import numpy as np
import pytest
from compiling import assert_same, run_compiled, traced

from plait import ops
from plait.ir import dtypes, sizes
from plait.ir.graph import TensorType, bare_symbols, subgraphs, type_of, with_sizes
from plait.kernel.target import runnable
from plait.ops.composite import cost_of
from plait.ops.interpreter import interpret
from plait.ops.primitive import REGISTRY, Accuracy

DTYPES = {"b": ["bool"], "i": ["int8", "int64"], "u": ["uint32"], "f": ["float32", "float64", "float16", "bfloat16"]}
EXAMPLES = [(op, number) for op in REGISTRY.values() for number in range(len(op.examples()))]
every_example = pytest.mark.parametrize(("op", "number"), EXAMPLES, ids=lambda item: str(item))


def main_dtype(op):
    return "float32" if "f" in op.kinds else "int32"


def operands(example, dtype):
    random = np.random.default_rng(0)
    arrays = []
    for sample in example.operands:
        wanted = dtypes.as_dtype(sample.dtype or dtype)
        numbers = random.uniform(sample.low, sample.high, sample.shape)
        if wanted == bool:
            numbers = numbers > (sample.low + sample.high) / 2
        elif dtypes.is_integer(wanted):
            numbers = np.floor(numbers).astype(np.int64)
        arrays.append(np.array(numbers).astype(wanted))
    return arrays


def operators_in(graph):
    return {node.op for node in graph.nodes}.union(*(operators_in(g) for n in graph.nodes for g in subgraphs(n)))


def assert_lowers(op, graph, arrays, **options):
    got = run_compiled(graph, arrays, **options)
    assert_same(got, interpret(graph, *arrays), exact=op.accuracy is Accuracy.EXACT)


@pytest.mark.parametrize("op", REGISTRY.values(), ids=str)
def test_examples_use_the_primitive(op):
    assert op.examples()
    for example in op.examples():
        assert op in operators_in(traced(example.function, operands(example, main_dtype(op))))


@every_example
@pytest.mark.parametrize("symbolic", [False, True], ids=["fixed", "symbolic"])
def test_type_rule_agrees_with_reference(op, number, symbolic):
    example = op.examples()[number]
    arrays = operands(example, main_dtype(op))
    graph = traced(example.function, arrays, symbolic=symbolic)
    results = interpret(graph, *arrays)
    values = {}
    for types, found in ((graph.output_types, results), (graph.input_types, arrays)):
        values |= {symbol: found[i].shape[axis] for symbol, (i, axis) in bare_symbols(types).items()}
    assert with_sizes(graph.output_types, values) == tuple(map(type_of, results))
    assert sizes.never_negative(sizes.substitute(cost_of(graph), values))


@every_example
def test_lazy_tensors_agree_with_the_graph(op, number):
    example = op.examples()[number]
    arrays = operands(example, main_dtype(op))
    lazy = example.function(*map(ops.asarray, arrays))
    lazy = [np.asarray(x) for x in ([lazy] if isinstance(lazy, ops.Tensor) else lazy)]
    assert_same(lazy, interpret(traced(example.function, arrays), *arrays), exact=True)


@every_example
def test_lowers_with_each_dtype(op, number):
    example = op.examples()[number]
    varied = any(sample.dtype is None for sample in example.operands)
    for dtype in [name for kind in op.kinds for name in DTYPES[kind]] if varied else [None]:
        arrays = operands(example, dtype)
        assert_lowers(op, traced(example.function, arrays), arrays)


@every_example
def test_lowers_with_symbolic_sizes_for_each_instruction_set(op, number):
    example = op.examples()[number]
    arrays = operands(example, main_dtype(op))
    graph = traced(example.function, arrays, symbolic=True)
    for target in runnable().values():
        assert_lowers(op, graph, arrays, target=target)


@every_example
def test_axis_map_lets_a_transpose_through(op, number):
    """The operands arrive with their axes reversed, so the rewrites have transposes to move."""
    example = op.examples()[number]
    arrays = [np.ascontiguousarray(x.T).reshape(x.shape[::-1]) for x in operands(example, main_dtype(op))]

    def turned(*tensors):
        return example.function(*(ops.permute_dims(x, reversed(range(x.ndim))) for x in tensors))

    assert_lowers(op, traced(turned, arrays), arrays)
