"""What `plait.load` costs: its time as graphs grow tenfold, and its peak memory against a file's size."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

import plait
from benchmarks.report import table

NODES, ROUNDS, WIDTH = (1_000, 10_000), 3, 8
LAYERS, LAYER_WIDTH = 64, 1024
Nodes = Iterator[onnx.NodeProto]


def node(op_type: str, inputs: str, output: str, **attrs: object) -> onnx.NodeProto:
    return helper.make_node(op_type, inputs.split(), [output], **attrs)


def constant(name: str, array: np.ndarray) -> onnx.NodeProto:
    return node("Constant", "", name, value=numpy_helper.from_array(array))


def layer(x: str, y: str, width: int = WIDTH) -> Nodes:
    yield constant(f"{y}w", np.eye(width, dtype=np.float32))
    yield node("MatMul", f"{x} {y}w", f"{y}p")
    yield node("Relu", f"{y}p", y)


def reshaping(x: str, y: str) -> Nodes:
    """Sizes that go through tensors, as PyTorch exports them."""
    yield constant(f"{y}rest", np.array([-1]))
    yield node("Shape", x, f"{y}rows", end=1)
    yield node("Concat", f"{y}rows {y}rest", f"{y}shape", axis=0)
    yield node("Reshape", f"{x} {y}shape", f"{y}r")
    yield node("Softmax", f"{y}r", y)


def branching(x: str, y: str) -> Nodes:
    yield node("ReduceSum", x, f"{y}s", keepdims=0)
    yield node("IsNaN", f"{y}s", f"{y}c")
    sides = {
        f"{side}_branch": helper.make_graph([node(op, x, y + op)], side, [], [onnx.ValueInfoProto(name=y + op)])
        for side, op in (("then", "Neg"), ("else", "Abs"))
    }
    yield node("If", f"{y}c", y, **sides)


def filtering(x: str, y: str) -> Nodes:
    """Each binds a new size from data."""
    yield node("ReduceSum", f"{x} one", f"{y}s", keepdims=0)
    yield node("IsNaN", f"{y}s", f"{y}c")
    yield node("Compress", f"{x} {y}c", y, axis=0)


def chain(block: Callable[[str, str], Nodes], blocks: int, width: int = WIDTH) -> bytes:
    nodes = [constant("one", np.array([1])), *(item for i in range(blocks) for item in block(f"t{i}", f"t{i + 1}"))]
    inputs = [helper.make_tensor_value_info("t0", onnx.TensorProto.FLOAT, ["rows", width])]
    graph = helper.make_graph(nodes, "chain", inputs, [onnx.ValueInfoProto(name=f"t{blocks}")])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)]).SerializeToString()


def seconds(model: bytes) -> float:
    start = time.process_time()
    plait.load(model)
    return time.process_time() - start


def growth() -> str:
    rows = []
    for block in (layer, reshaping, branching, filtering):
        models = [chain(block, count // len(list(block("x", "y")))) for count in NODES]
        small, large = (min(seconds(model) for _ in range(ROUNDS)) for model in models)
        rows.append([block.__name__, f"{small:.3f}", f"{large:.3f}", f"{large / small:.1f}"])
    return table(["graph", *(f"{count:,} nodes, s" for count in NODES), "ratio"], rows)


_PEAK = """
import re, sys, onnx, plait
def used(): return [int(n) << 10 for n in re.findall(r"(?:VmHWM|RssAnon):\\s*(\\d+)", open("/proc/self/status").read())]
plait.load(sys.argv[2])
before = used()
model = {call}
print(*(after - old for after, old in zip(used(), before)))
"""


def memory() -> str:
    """Each load is in a new process, which first loads a tiny model so that imports do not count."""
    with tempfile.TemporaryDirectory() as folder:
        large, tiny, cache = (Path(folder, name) for name in ("large.onnx", "tiny.onnx", "cache"))
        size = large.write_bytes(chain(lambda x, y: layer(x, y, LAYER_WIDTH), LAYERS, LAYER_WIDTH))
        tiny.write_bytes(chain(layer, 1))
        rows = []
        for title, call, place in (
            ("onnx.load", "onnx.load(sys.argv[1])", ""),
            ("plait.load, cache off", "plait.load(sys.argv[1])", ""),
            ("plait.load, cache off, mmap=True", "plait.load(sys.argv[1], mmap=True)", ""),
            ("plait.load, filling the cache", "plait.load(sys.argv[1])", cache),
            ("plait.load, from the cache", "plait.load(sys.argv[1])", cache),
        ):
            command = [sys.executable, "-c", _PEAK.format(call=call), large, tiny]
            rises = subprocess.check_output(command, env=os.environ | {"PLAIT_CACHE_DIR": str(place)}).split()
            rows.append([title, *(f"{int(rise) / size:.2f}" for rise in rises)])
    return table([f"as shares of a file of {size / 1e6:.0f} MB", "peak resident", "held, not backed by a file"], rows)


if __name__ == "__main__":
    print(growth(), memory(), sep="\n\n")
