"""Streams: a causal stack against tract's pulsed model, and two real models against their offline selves.

python -m benchmarks.streaming [stack memory real]
"""

import gc
import json
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

import plait
from benchmarks.accuracy import TOLERANCE, relative_error
from benchmarks.arguments import make_parser
from benchmarks.cases import PIPER
from benchmarks.inputs import phonemes, voice
from benchmarks.sources import WheelFile
from benchmarks.timing import times

SILERO = WheelFile("silero-sequence", "silero-vad==6.3", "silero_vad/data/silero_vad_16k_sequence.onnx")
FEATURES, ROUNDS = 40, 3


def causal_stack() -> bytes:
    """A convolution to 64 channels, 12 residual blocks with dilations 1, 2, 4 and 8, and one to 12 channels."""
    import onnx
    from onnx import helper

    random, nodes, stored = np.random.default_rng(0), [], []

    def node(kind: str, *inputs: str, **attrs: object) -> str:
        nodes.append(helper.make_node(kind, inputs, [f"v{len(nodes)}"], **attrs))
        return nodes[-1].output[0]

    def conv(x: str, inputs: int, outputs: int, taps: int, dilation: int = 1) -> str:
        for shape in ((outputs, inputs, taps), (outputs,)):
            array = random.standard_normal(shape, np.float32) / (inputs * taps) ** 0.5
            stored.append(onnx.numpy_helper.from_array(array, f"w{len(stored)}"))
        return node("Conv", x, stored[-2].name, stored[-1].name, dilations=[dilation], pads=[(taps - 1) * dilation, 0])

    x = conv("x", FEATURES, 64, 3)
    for dilation in [1, 2, 4, 8] * 3:
        x = node("Add", x, conv(node("Tanh", conv(x, 64, 64, 3, dilation)), 64, 64, 1))
    sides = [("x", FEATURES), (conv(x, 64, 12, 1), 12)]
    first, last = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, n, "T"]) for name, n in sides)
    graph = helper.make_graph(nodes, "stack", [first], [last], stored)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8).SerializeToString()


def pusher(engine: str, frames: int) -> Callable[[np.ndarray], np.ndarray]:
    if engine == "plait":
        stream = plait.stream(model := plait.load(causal_stack()), "T", chunk=frames)
        (name,) = model.outputs
        return lambda x: stream.push({"x": x})[name]
    import tract

    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "stack.onnx")).write_bytes(causal_stack())
        pulsed = tract.onnx().load(path).into_model()
    pulsed.transform(tract.Pulse(frames, symbol="T"))
    state = pulsed.into_runnable().spawn_state()
    return lambda x: state.run([x])[0].to_numpy()


def measure(engine: str, frames: int) -> list[float]:
    """The median and the 99th percentile of a call, once its output has been checked."""
    push, model = pusher(engine, frames), plait.load(causal_stack())
    signal = np.random.default_rng(1).standard_normal((1, FEATURES, 160), np.float32)
    pieces = [piece.copy() for piece in np.split(signal, 160 // frames, 2)]
    got = np.concatenate([np.array(push(piece)) for piece in pieces], 2)
    assert relative_error([got], list(model.interpret({"x": signal}).values())) < TOLERANCE
    times(lambda: push(pieces[0]), 0.2)
    return list(np.percentile(times(lambda: push(pieces[0]), 1), [50, 99]) * 1e6)


def stack() -> None:
    print("| frames a call | plait µs | p99 | tract µs | p99 | speed-up |\n|---|---:|---:|---:|---:|---:|")
    for frames in (1, 8):
        code = "from benchmarks.streaming import *; print(json.dumps(measure({!r}, {})))"
        rounds = [
            [
                json.loads(subprocess.check_output([sys.executable, "-c", code.format(e, frames)]))
                for e in ("plait", "tract")
            ]
            for _ in range(ROUNDS)
        ]
        own, peer = map(min, zip(*rounds, strict=True))
        print(f"| {frames} | {own[0]:.1f} | {own[1]:.1f} | {peer[0]:.1f} | {peer[1]:.1f} | {peer[0] / own[0]:.2f} |")


def memory() -> None:
    push, frame, peaks = pusher("plait", 1), np.ones((1, FEATURES, 1), np.float32), []
    for count in (1000, 1_000_000):
        for _ in range(count):
            push(frame)
        gc.collect()
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
    print("Peak memory: {:.1f} MB after a thousand frames, {:.1f} MB after a million more.".format(*peaks))


def in_onnxruntime(stream: plait.Stream, name: str, axis: int, inputs: Mapping[str, np.ndarray]) -> list[dict]:
    """Drives the explicit model as docs/streaming.md says."""
    import onnxruntime

    model, signal = stream.model, inputs[name]
    with tempfile.TemporaryDirectory() as folder:
        model.save(path := Path(folder, "stream.onnx"))
        session = onnxruntime.InferenceSession(path)
    ports = {key: port for key, port in model.inputs.items() if key.startswith("stream_state")}
    state = {
        key: np.zeros([n if isinstance(n, int) else 1 for n in port.shape], port.dtype) for key, port in ports.items()
    }
    parts: list[dict] = []
    while not parts or not parts[-1]["stream_finished"]:
        places = len(parts) * stream.chunk + np.arange(stream.chunk)
        padding = np.array((places >= signal.shape[axis]).sum())
        feeds = {**inputs, name: signal.take(places, axis, mode="clip"), "stream_padding": padding, **state}
        parts.append(dict(zip(model.outputs, session.run(None, feeds), strict=True)))
        state = {key: parts[-1][key.replace("state", "next_state")] for key in state}
    return parts


def compare(title: str, model: plait.Model, name: str, axis: int, inputs: Mapping[str, np.ndarray], chunk: int) -> None:
    """The first output streams along its last axis."""
    offline, stream = model.compile(threads=1), plait.stream(model, {name: axis}, chunk=chunk)
    want, signal = offline.run(inputs), inputs[name]
    first, *others = want

    def error(parts: list[dict]) -> float:
        got = [np.concatenate([part[first] for part in parts], -1), *(parts[-1][key] for key in others)]
        return relative_error(got, list(want.values()))

    pieces = [piece.copy() for piece in np.split(signal, range(chunk, signal.shape[axis], chunk), axis)]
    waits = []
    for _ in range(ROUNDS):
        parts, start = [], time.perf_counter()
        for piece in pieces:
            parts.append(stream.push({**inputs, name: piece}))
            waits += [time.perf_counter() - start] * bool(parts[-1][first].size)
        parts.append(stream.flush())
    whole = min(times(lambda: offline.run(inputs), 0, ROUNDS))
    errors = error(parts), error(in_onnxruntime(stream, name, axis, inputs))
    assert max(errors) < TOLERANCE, errors
    cells = [signal.shape[axis], chunk, stream.delay, f"{min(waits) * 1e3:.2f}", f"{whole * 1e3:.2f}"]
    print(f"| {title} | {' | '.join(map(str, cells))} | {errors[0]:.0e} | {errors[1]:.0e} |")


def real() -> None:
    print("| model | frames | chunk | delay | first output ms | offline ms | error | in onnxruntime |")
    print("|---|---:|---:|---:|---:|---:|---:|---:|")
    cut = "/Mul_7_output_0"
    latent = plait.load(PIPER.path(), outputs=[cut]).run(phonemes(60))
    compare("piper's decoder", plait.load(PIPER.path(), inputs=[cut], outputs=["output"]), cut, 2, latent, 4)
    state = np.zeros((1, 1, 128), np.float32)
    inputs = {"input": voice(100, 576, 16000)["input"], "h": state, "c": state}
    compare("silero's sequence model", plait.load(SILERO.path()), "input", 0, inputs, 1)


if __name__ == "__main__":
    parts = {"stack": stack, "memory": memory, "real": real}
    for each in make_parser("benchmarks.streaming", __doc__.splitlines()[0], parts).parse_args().names:
        parts[each]()
