"""Branches, loops and calls. What a graph has captured it simply uses by name."""

from collections.abc import Sequence
from functools import partial

from plait import ops
from plait.formats.onnx.export.rules.shapes import iota
from plait.formats.onnx.export.steps import Body, Wire
from plait.formats.onnx.export.table import write_as, write_graph, writes
from plait.formats.onnx.export.writer import Writer
from plait.formats.source.graph import FILE
from plait.ir import dtypes, sizes
from plait.ir.graph import Graph, Node, TensorType, bare_symbols
from plait.ops.dynamic_loops import DYNAMIC_WHILE

_COUNT, _FLAG = TensorType(dtypes.int64, ()), TensorType(dtypes.bool_, ())

writes("checkpoint", "custom_jvp")(lambda w, node, *operands: write_graph(w, node.attrs["body"], operands))


def _inputs(types: Sequence[TensorType]) -> dict[Wire, TensorType]:
    return {Wire(type.dtype): type for type in types}


def _dtypes(types: Sequence[TensorType]) -> list[dtypes.DType]:
    return [type.dtype for type in types]


def _subgraph(w: Writer, graph: Graph, inputs: dict[Wire, TensorType], operands: Sequence[Wire]) -> Body:
    inner = Writer(w)
    return inner.finish(inputs, write_graph(inner, graph, operands), graph.output_types)


@writes(FILE.name)
def file(w: Writer, node: Node, *operands: Wire) -> list[Wire]:
    """One step, until the assembler puts the file's nodes in its place."""
    results = w.step(FILE.name, operands, _dtypes(node.types), source=node.attrs["file"].graph)
    given = sizes.symbols_in(size for operand in node.operands for size in operand.type.shape)
    for symbol, (position, axis) in bare_symbols(node.types).items():
        if symbol not in given:
            w.bind(symbol, w.plain("Shape", results[position], dtype=dtypes.int64, start=axis, end=axis + 1))
    return results


@writes("cond")
def branch(w: Writer, node: Node, predicate: Wire, *operands: Wire) -> list[Wire]:
    first, second = (_subgraph(w, graph, {}, operands) for graph in node.attrs["branches"])
    results = w.step("If", [predicate], _dtypes(node.types), then_branch=first, else_branch=second)
    w.read_sizes(results, node.types)
    return results


@writes("while")
def while_loop(w: Writer, node: Node, *operands: Wire) -> list[Wire]:
    carried = node.attrs["carried"]
    inputs = _inputs([_COUNT, *node.types])
    body = _subgraph(w, node.attrs["body"], inputs, [*list(inputs)[1:], *operands[carried:]])
    last = w.step("Loop", [None, *operands[:carried]], _dtypes(node.types[1:]), body=body)
    return [w.wire(False, dtypes.bool_), *last]


@writes("dynamic_while")
def dynamic_loop(w: Writer, node: Node, *operands: Wire) -> list[Wire]:
    """The joined results are carried too, since what a Loop collects must keep its shape."""
    graph, count = node.attrs["body"], DYNAMIC_WHILE.own_operands(node.attrs)
    joined = node.types[count:]
    inner, inputs = Writer(w), _inputs([_COUNT, *graph.input_types[:count], *joined])
    state, earlier = list(inputs)[1 : 1 + count], list(inputs)[1 + count :]
    inner.read_sizes(state, graph.input_types[:count])
    results = write_graph(inner, graph, [*state, *operands[count:]])
    longer = [inner.op("Concat", *pair, axis=0) for pair in zip(earlier, results[count:], strict=True)]
    body = inner.finish(inputs, [*results[:count], *longer], node.types)
    empty = [write_as(w, partial(ops.full, (0, *y.shape[1:]), 0, y.dtype), []) for y in joined]
    last = w.step("Loop", [None, *operands[:count], *empty], _dtypes(node.types[1:]), body=body)
    w.read_sizes(last, node.types[1:])
    return [w.wire(False, dtypes.bool_), *last]


@writes("scan")
def scan(w: Writer, node: Node, *operands: Wire) -> list[Wire]:
    graph, carried, length = node.attrs["body"], node.attrs["carried"], node.attrs["length"]
    own = carried + node.attrs["mapped"]
    if not sizes.at_most(1, length):
        return _as_loop(w, node, operands[:carried], operands[carried:own], operands[own:])
    # Scan takes its length from its inputs, so it needs at least one.
    counter = [iota(w, length)] if own == carried else []
    inputs = _inputs([*graph.input_types[:own], *[_COUNT] * len(counter)])
    body = _subgraph(w, graph, inputs, [*list(inputs)[:own], *operands[own:]])
    counts = {"scan_input_directions": len(inputs) - carried, "scan_output_directions": len(node.types) - carried}
    directions = {name: (1,) * count for name, count in counts.items() if count and node.attrs["reverse"]}
    return w.step(
        "Scan",
        [*operands[:own], *counter],
        _dtypes(node.types),
        body=body,
        num_scan_inputs=len(inputs) - carried,
        **directions,
    )


def _as_loop(
    w: Writer, node: Node, carry: Sequence[Wire], mapped: Sequence[Wire], captured: Sequence[Wire]
) -> list[Wire]:
    """For a length that may be 0, which onnxruntime's Scan refuses."""
    graph, length, reverse = node.attrs["body"], node.attrs["length"], node.attrs["reverse"]
    inner, inputs = Writer(w), _inputs([_COUNT, _FLAG, *node.types[: len(carry)]])
    iteration, going, *state = inputs
    row = inner.plain("Sub", w.scalar(length - 1), iteration) if reverse else iteration
    results = write_graph(inner, graph, [*state, *(inner.plain("Gather", x, row) for x in mapped), *captured])
    body = inner.finish(inputs, [going, *results], [_FLAG, *graph.output_types])
    results = w.step("Loop", [w.scalar(length), w.wire(True, dtypes.bool_), *carry], _dtypes(node.types), body=body)
    for position, type in enumerate(node.types[len(carry) :], len(carry)):
        # Without an iteration, the runtime cannot know the other sizes of what is collected.
        stacked = w.reshape(results[position], type.shape)
        results[position] = write_as(w, lambda y: ops.flip(y, 0), [type], stacked) if reverse else stacked
    return results
