"""Random ONNX graphs of loops, branches, sequences and sizes that come from data.

    python tests/support/control_flow.py [--seeds 0:20000] [--show]

Each graph is loaded and compiled once, between guard pages, and then run on several inputs. The native code, the
interpreter and onnxruntime must agree exactly: all numbers are small integers. No input may need another graph.
"""

import argparse
import random
import sys
from collections import ChainMap, Counter
from itertools import count

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

import plait
from plait.model.model import definition_of

# The kinds of values: a float vector, a matrix of three columns, scalars, and sequences of the first two.
VECTOR, MATRIX, FLOAT, COUNT, FLAG, VECTORS, MATRICES = KINDS = [
    "vector",
    "matrix",
    "float",
    "count",
    "flag",
    "vectors",
    "matrices",
]
ITEM = {VECTORS: VECTOR, MATRICES: MATRIX}
TYPES = {
    VECTOR: helper.make_tensor_type_proto(TensorProto.FLOAT, [None]),
    MATRIX: helper.make_tensor_type_proto(TensorProto.FLOAT, [None, 3]),
    FLOAT: helper.make_tensor_type_proto(TensorProto.FLOAT, []),
    COUNT: helper.make_tensor_type_proto(TensorProto.INT64, []),
    FLAG: helper.make_tensor_type_proto(TensorProto.BOOL, []),
}
TYPES |= {kind: helper.make_sequence_type_proto(TYPES[item]) for kind, item in ITEM.items()}
DEEPEST = 2


class Scope:
    """One graph being made. Each method `make_<kind>` adds nodes, and returns the name of a value of that kind."""

    def __init__(self, rng, parent=None):
        self.rng, self.nodes = rng, []
        self.depth = parent.depth + 1 if parent else 0
        self.numbers = parent.numbers if parent else count()
        self.kinds = parent.kinds.new_child() if parent else ChainMap()

    def name(self, kind=None):
        self.kinds[name := f"v{next(self.numbers)}"] = kind
        return name

    def op(self, op_type, *inputs, **attrs):
        self.nodes.append(helper.make_node(op_type, inputs, [name := self.name()], name, **attrs))
        return name

    def constant(self, value, dtype=np.int64):
        return self.op("Constant", value=numpy_helper.from_array(np.array(value, dtype)))

    def any(self, kind):
        """Mostly a recent value."""
        names = sorted((name for name, own in self.kinds.items() if own == kind), key=lambda name: int(name[1:]))
        if not names:
            return self.new(kind)
        return names[-1 - min(int(self.rng.expovariate(0.6)), len(names) - 1)]

    def new(self, kind):
        self.kinds[name := getattr(self, f"make_{(ITEM.get(kind) and 'sequence') or kind}")(kind)] = kind
        return name

    def one_of(self, *makers):
        return self.rng.choice(makers)()

    def small(self, x):
        return self.op("Mod", x, self.constant(7, np.float32), fmod=1)

    def as_shape(self, x):
        return self.op("Unsqueeze", x, self.constant([0]))

    def length(self, x):
        return self.op("Gather", self.op("Shape", x), self.constant(0))

    def flat(self, x):
        return self.op("Reshape", x, self.constant([-1]))

    def mask(self, x, kind):
        rows = x if kind == VECTOR else self.op("Gather", x, self.constant(0), axis=1)
        return self.op("Greater", rows, self.any(FLOAT))

    def rows(self, kind):
        """What vectors and matrices share."""
        x, zero = self.any(kind), self.constant([0])

        def selected(flags):
            return self.op("Compress", x, flags, axis=0)

        def one_row():
            """Of a length that comes from data, and is 1."""
            two = self.op("Pad", x, self.constant([0, 2] if kind == VECTOR else [0, 0, 2, 0]))
            start = self.as_shape(self.op("Min", self.any(COUNT), self.constant(1)))
            return self.op(
                "Compress",
                self.op("Slice", two, zero, self.constant([2])),
                self.op("Equal", self.constant([0, 1]), start),
                axis=0,
            )

        def joined():
            items = self.op("SequenceInsert", self.any(VECTORS if kind == VECTOR else MATRICES), x)
            return self.op("Slice", self.op("ConcatFromSequence", items, axis=0), zero, self.constant([40]))

        def item():
            items = self.op("SequenceInsert", self.any(VECTORS if kind == VECTOR else MATRICES), x)
            position = self.op("Mod", self.any(COUNT), self.op("SequenceLength", items))
            return self.op("SequenceAt", items, self.rng.choice([position, self.constant(0), self.constant(-1)]))

        return [
            lambda: self.op(self.rng.choice(["Neg", "Abs", "Relu"]), x),
            lambda: self.small(self.op(self.rng.choice(["Add", "Mul", "Max"]), x, self.any(FLOAT))),
            lambda: selected(self.mask(x, kind)),
            lambda: self.op("Sub", selected(flags := self.mask(x, kind)), self.op("Neg", selected(flags))),
            lambda: self.small(self.op("Add", *self.rng.sample([self.any(kind), one_row()], 2))),
            lambda: self.op("Slice", self.op("Concat", x, self.any(kind), axis=0), zero, self.constant([40])),
            lambda: self.op("Concat", x, one_row(), axis=0),
            lambda: self.op("Slice", x, self.as_shape(self.any(COUNT)), self.constant([99])),
            lambda: self.op("Slice", x, zero, self.as_shape(self.any(COUNT))),
            lambda: self.op("Gather", x, self.flat(self.op("NonZero", self.mask(x, kind)))),
            lambda: self.small(self.op("CumSum", x, self.constant(0))),
            joined,
            item,
        ]

    def make_vector(self, kind):
        def greatest():
            x = self.any(VECTOR)
            k = self.as_shape(self.op("Min", self.any(COUNT), self.length(x)))
            self.nodes.append(helper.make_node("TopK", [x, k], [name := self.name(), self.name()]))
            return name

        return self.one_of(
            *self.rows(kind),
            greatest,
            self.of_either_rank,
            lambda: self.flat(
                self.op(
                    "Abs", self.op("Squeeze", self.op("Compress", x := self.any(MATRIX), self.mask(x, MATRIX), axis=0))
                )
            ),
            lambda: self.op("Expand", self.any(FLOAT), self.as_shape(self.any(COUNT))),
            lambda: self.op("Cast", self.op("Range", self.constant(0), self.any(COUNT), self.constant(1)), to=1),
            lambda: self.op("Unique", self.op("Add", self.any(VECTOR), self.constant(9, np.float32))),
            lambda: self.small(self.op("ReduceSum", self.any(MATRIX), self.constant([1]), keepdims=0)),
        )

    def make_matrix(self, kind):
        def weights(*shape):
            return self.constant(
                np.reshape([self.rng.randint(-2, 2) for _ in range(np.prod(shape))], shape), np.float32
            )

        return self.one_of(
            *self.rows(kind),
            lambda: self.small(self.op("MatMul", self.any(MATRIX), weights(3, 3))),
            lambda: self.small(self.op("Mul", self.op("Unsqueeze", self.any(VECTOR), self.constant([1])), weights(3))),
        )

    def make_float(self, kind):
        return self.one_of(
            lambda: self.small(self.op("ReduceSum", self.any(self.rng.choice([VECTOR, MATRIX])), keepdims=0)),
            lambda: self.op("Cast", self.any(COUNT), to=1),
        )

    def make_count(self, kind):
        number = self.one_of(
            lambda: self.op("Cast", self.op("Abs", self.any(FLOAT)), to=7),
            lambda: self.length(self.any(self.rng.choice([VECTOR, MATRIX]))),
            lambda: self.op("SequenceLength", self.any(self.rng.choice(list(ITEM)))),
            lambda: self.op("Add", self.any(COUNT), self.constant(1)),
        )
        return self.op("Mod", number, self.constant(5))

    def make_flag(self, kind):
        return self.one_of(
            lambda: self.op("Greater", self.any(FLOAT), self.constant(self.rng.randint(-3, 3), np.float32)),
            lambda: self.op("Less", self.any(COUNT), self.constant(self.rng.randint(1, 4))),
            lambda: self.op("Less", self.length(self.any(VECTOR)), self.constant(self.rng.randint(1, 9))),
        )

    def make_sequence(self, kind):
        x = self.any(ITEM[kind])
        if kind not in self.kinds.values():
            return self.one_of(lambda: self.op("SequenceEmpty"), lambda: self.op("SequenceConstruct", x))

        def position(items):
            return self.op("Mod", self.any(COUNT), self.op("Add", self.op("SequenceLength", items), self.constant(1)))

        def split():
            cut = self.op("Min", self.any(COUNT), length := self.length(x))
            lengths = self.op("Concat", *map(self.as_shape, (cut, self.op("Sub", length, cut))), axis=0)
            zeros = self.op("Expand", self.constant(0), self.as_shape(self.any(COUNT)))
            return self.op("SplitToSequence", x, self.op("Concat", lengths, zeros, axis=0))

        return self.one_of(
            *[lambda: self.op("SequenceInsert", self.any(kind), x)] * 3,
            lambda: self.op("SequenceInsert", items := self.any(kind), x, position(items)),
            lambda: self.op("SequenceErase", self.op("SequenceInsert", items := self.any(kind), x), position(items)),
            lambda: self.op("SequenceConstruct", x, self.any(ITEM[kind])),
            split,
        )

    def of_either_rank(self):
        """A branch gives a matrix or a scalar. Some nodes later, that is a vector."""
        condition = self.op("Greater", self.op("ReduceSum", "v0", keepdims=0), self.any(FLOAT))
        graphs = []
        for kind in self.rng.sample([VECTOR, MATRIX, FLOAT], 2):
            inner = Scope(self.rng, self)
            graphs.append(inner.finish([], [inner.any(kind)]))
        x = self.op("If", condition, then_branch=graphs[0], else_branch=graphs[1])
        for _ in range(self.rng.randint(0, 2)):
            x = self.op("Sub", self.op("Abs", x), self.rng.choice([x, self.any(FLOAT)]))
        return self.op("Slice", self.flat(x), self.constant([0]), self.constant([40]))

    def branch(self):
        kinds, graphs = self.rng.choices(KINDS, k=self.rng.randint(1, 2)), []
        for _ in range(2):
            inner = Scope(self.rng, self)
            inner.grow(self.rng.randint(0, 2))
            graphs.append(inner.finish([], [self.rng.choice([inner.any, inner.new])(kind) for kind in kinds]))
        inputs = [self.any(FLAG)]
        outputs = list(map(self.name, kinds))
        self.nodes.append(helper.make_node("If", inputs, outputs, then_branch=graphs[0], else_branch=graphs[1]))

    def loop(self):
        kinds = self.rng.choices([VECTOR, VECTOR, MATRIX, FLOAT, VECTORS, MATRICES], k=self.rng.randint(1, 3))
        first = list(map(self.any, kinds))
        limit = self.rng.choice([self.any(COUNT), self.constant(self.rng.randint(0, 4))])
        inner, stops = Scope(self.rng, self), self.rng.random() < 0.5
        inputs = [inner.name(COUNT), inner.name(FLAG), *map(inner.name, kinds)]
        inner.grow(self.rng.randint(0, 2))
        carried = [inner.new(kind) for kind in kinds]
        collected = [inner.any(FLOAT) for _ in range(self.rng.randint(0, 1))]
        body = inner.finish(inputs, [inner.new(FLAG) if stops else inputs[1], *carried, *collected])
        operands = [limit, self.any(FLAG) if stops else self.constant(True, bool), *first]
        outputs = list(map(self.name, [*kinds, *[VECTOR] * len(collected)]))
        self.nodes.append(helper.make_node("Loop", operands, outputs, body=body))

    def grow(self, steps):
        for _ in range(steps):
            if self.depth < DEEPEST and self.rng.random() < 0.45 / (1 + self.depth):
                self.one_of(self.branch, self.loop, self.loop)
            else:
                self.new(self.rng.choice(KINDS))

    def finish(self, inputs, results):
        outputs = [helper.make_value_info(self.op("Identity", x), TYPES[self.kinds[x]]) for x in results]
        declared = [helper.make_value_info(name, TYPES[self.kinds[name]]) for name in inputs]
        needed, kept = {item.name for item in outputs}, []
        for node in reversed(self.nodes):
            if needed.intersection(node.output):
                kept.append(node)
                needed.update(names_read(node))
        return helper.make_graph(kept[::-1], f"g{next(self.numbers)}", declared, outputs)


def names_read(node):
    inner = (node for attr in node.attribute for node in attr.g.node)
    return [*node.input, *(name for node in inner for name in names_read(node))]


def random_model(seed):
    scope = Scope(random.Random(seed))
    inputs = [scope.name(kind) for kind in (VECTOR, MATRIX, FLOAT, COUNT, FLAG)]
    scope.grow(scope.rng.randint(1, 3))
    scope.one_of(scope.branch, scope.loop, scope.loop)
    last = scope.nodes[-1].output
    scope.grow(scope.rng.randint(0, 1))
    graph = scope.finish(inputs, [*last, scope.any(VECTOR)])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)


def random_feeds(seed):
    rng = np.random.default_rng(seed)
    for length, rows in ((5, 3), (1, 4), (0, 1), rng.integers(0, 7, 2)):
        arrays = [rng.integers(-4, 5, shape).astype(np.float32) for shape in ([length], [rows, 3], [])]
        arrays += [np.array(rng.integers(0, 5)), np.array(rng.random() < 0.7)]
        yield {f"v{i}": np.asarray(array) for i, array in enumerate(arrays)}


def is_same(a, b):
    if isinstance(a, list):
        return isinstance(b, list) and len(a) == len(b) and all(map(is_same, a, b))
    return a.dtype == b.dtype and a.shape == b.shape and np.array_equal(a, b)


def check(seed, device="cpu"):
    """Raises if plait is wrong. Returns on how many inputs onnxruntime has run the graph too."""
    proto = random_model(seed)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    model, compared = plait.load(proto), 0
    compiled = model.compile(checked=True, device=device, threads=1 if device == "cpu" else None)
    for feeds in random_feeds(seed):
        interpreted, native = (list(run(feeds).values()) for run in (model.interpret, compiled.run))
        assert is_same(native, interpreted), f"native code gives {native}, the interpreter {interpreted}"
        try:
            expected = session.run(None, feeds)
        except onnxruntime.capi.onnxruntime_pybind11_state.Fail:
            continue
        assert is_same(native, expected), f"plait gives {native}, onnxruntime {expected}"
        compared += 1
    assert not definition_of(model).variants._special, "an input has needed another graph"
    return compared


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", default="0:20000")
    parser.add_argument("--show", action="store_true", help="print each graph, and stop at the first failure")
    arguments, counts = parser.parse_args(), Counter()
    for seed in range(*map(int, arguments.seeds.split(":"))):
        if arguments.show:
            print(onnx.printer.to_text(random_model(seed)))
        try:
            counts["runs compared with onnxruntime"] += check(seed)
            counts["graphs agreed"] += 1
        except Exception as error:
            if arguments.show:
                raise
            counts["failed"] += 1
            print(f"seed {seed}: {type(error).__name__}: {' '.join(str(error).split())[:300]}", flush=True)
    print(", ".join(f"{number} {what}" for what, number in counts.items()))
    return bool(counts["failed"])


if __name__ == "__main__":
    sys.exit(main())
