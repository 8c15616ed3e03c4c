"""Drives streams, and compares them with their offline models."""

import numpy as np

import plait
from plait import ops


def noise(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def traced(function, *shape, **others):
    return plait.trace(function, x=plait.spec("float32", *shape), **others)


def attended(sees, fill=-np.inf):
    """Attention of [T, 2] to itself. `sees` makes the mask from the positions of the queries and the keys."""

    def function(x):
        positions = ops.iota(x.shape[0])
        return ops.softmax(x @ x.mT + ops.where(sees(positions[:, None], positions), 0.0, fill)) @ x

    return traced(function, "T", 2)


def time_axis(model, name):
    shape = {**model.outputs, **model.inputs}[name].shape
    return next((axis for axis, size in enumerate(shape) if "T" in str(size)), None)


def joined(model, parts):
    axes = {name: time_axis(model, name) for name in model.outputs}
    return {
        name: parts[-1][name] if axis is None else np.concatenate([part[name] for part in parts], axis)
        for name, axis in axes.items()
    }


def pushed(stream, model, inputs, seed):
    """Cuts each input at random places of its own."""
    random, pieces = np.random.default_rng(seed), {}
    count = int(random.integers(1, 30))
    for name, x in inputs.items():
        if (axis := time_axis(model, name)) is not None:
            pieces[name] = np.split(x, np.sort(random.integers(0, x.shape[axis] + 1, count - 1)), axis)
    first = {name: x for name, x in inputs.items() if name not in pieces}
    parts = [stream.push({name: each[i] for name, each in pieces.items()} | ({} if i else first)) for i in range(count)]
    return joined(model, [*parts, stream.flush()])


def driven(run, stream, model, x):
    """The explicit model on one input, as another runtime would drive it."""
    axis, chunk, ports = time_axis(model, "x"), stream.chunk, stream.model.inputs
    free = dict(zip(map(str, model.inputs["x"].shape), x.shape, strict=True))
    state = {
        name: np.zeros([n if isinstance(n, int) else free.get(str(n), 0) for n in port.shape], port.dtype)
        for name, port in ports.items()
        if name.startswith("stream_state")
    }
    parts, start = [], 0
    while not parts or not parts[-1]["stream_finished"]:
        piece = x.take(np.arange(start, min(start + chunk, x.shape[axis])), axis)
        missing, start = chunk - piece.shape[axis], start + chunk
        piece = np.pad(piece, [(0, missing * (i == axis)) for i in range(x.ndim)])
        parts.append(run({"x": piece, "stream_padding": np.array(missing), **state}))
        state = {name: parts[-1][name.replace("state", "next_state")] for name in state}
    return joined(model, parts)


def assert_same(got, want):
    assert list(got) == list(want)
    for name, array in want.items():
        assert got[name].shape == array.shape
        np.testing.assert_allclose(got[name], array, rtol=0, atol=2e-5 * np.abs(array).max(initial=1))


def check(model, lengths=(1, 2, 5, 23, 64), chunk=1, inputs=None):
    """Where the offline model refuses a length, the stream must too. Returns the stream."""
    stream, compared = plait.stream(model, "T", chunk=chunk), 0
    for length in lengths:
        shape = [{"T": length, "B": 2}.get(str(size), size) for size in model.inputs["x"].shape]
        given = inputs(length) if inputs else {"x": noise(length, *shape)}
        try:
            want = model.interpret(given)
        except plait.Error as error:
            with np.testing.assert_raises(type(error)):
                pushed(stream, model, given, length)
            stream.reset()
            continue
        assert_same(pushed(stream, model, given, length), want)
        compared += 1
    assert compared
    return stream
