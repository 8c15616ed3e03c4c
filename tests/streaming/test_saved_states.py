"""A saved state belongs to one model, and the files of every format version open.

If a traced one is refused for its graph, plait records other operators than it did: raise plait's version.
To write the files of a new version: PYTHONPATH=tests/support python tests/streaming/test_saved_states.py
"""

from pathlib import Path

import numpy as np
import pytest
from onnx_helpers import from_text
from streams import assert_same, attended, joined, noise, traced

import plait
from plait import nn
from plait.formats import weights

STATES = Path(__file__).parent / "states"
# NumPy does not promise the same random numbers for ever.
SIGNAL = (np.arange(2600, dtype=np.float32).reshape(-1, 2) * 37 % 101 - 50) / 64
KERNEL = SIGNAL[:6].reshape(2, 2, 3)


def loaded(weight="0.5, -0.25, 1", activation="Tanh", name="c"):
    stored = f"<float[1,1,3] w = {{{weight}}}, int64[3] rows = {{2,1,-1}}, int64[2] columns = {{2,-1}}>"
    body = f"t = Transpose(x) r = Reshape(t, rows) {name} = Conv(r, w) a = {activation}({name})"
    text = f"g (float[T,2] x) => (float[?,2] y) {stored} {{ {body} s = Reshape(a, columns) y = Transpose(s) }}"
    return plait.load(from_text(text))


def convolved(kernel=KERNEL, finish=plait.tanh):
    return traced(lambda x: finish(nn.conv1d(x.mT[None], kernel)[0].mT), "T", 2)


#: A model, and the frame at which its state was saved.
STORED = {
    "loaded": (loaded, 7),
    "traced": (convolved, 7),
    "finite_mask": (lambda: attended(lambda q, k: (k <= q) & (q - k < 4), -1e4), 7),
    "long_window": (lambda: attended(lambda q, k: (k <= q) & (q - k < 1100)), 1201),
}


@pytest.mark.parametrize("name", STORED)
def test_the_stored_states_of_each_version_open(name):
    make, stop = STORED[name]
    stream, x = plait.stream(model := make(), "T", chunk=2), SIGNAL[: stop + 20]
    head = stream.push({"x": x[:stop]})
    for version in (1, 2):
        stream.restore(STATES / f"{name}_{version}.safetensors")
        assert_same(joined(model, [head, stream.push({"x": x[stop:]}), stream.flush()]), model.interpret({"x": x}))


def moved(source, target, path):
    first = plait.stream(source, "T")
    first.push({"x": SIGNAL[:5]})
    first.save(path)
    (second := plait.stream(target, "T", threads=2)).restore(path)
    assert_same(second.push({"x": SIGNAL[5:9]}), first.push({"x": SIGNAL[5:9]}))


def twice(first, second):
    return convolved(first, lambda y: nn.conv1d(y.mT[None], second)[0].mT)


def looped(factor):
    return traced(lambda x: plait.scan(lambda h, row: (h * factor + row,) * 2, plait.zeros(2), x)[1], "T", 2)


@pytest.mark.parametrize(
    ("make", "same", "other", "difference"),
    [
        (loaded, [], ["0.5, -0.25, 1.0000001"], "other weights"),
        (loaded, [], ["0.5, -0.25, 1", "Sigmoid"], "another graph"),
        (convolved, [KERNEL], [-KERNEL], "other weights"),
        (convolved, [], [KERNEL, plait.sin], "another graph"),
        (twice, [KERNEL, -KERNEL], [-KERNEL, KERNEL], "another graph"),
        (looped, [0.5], [0.25], "another graph"),
    ],
)
def test_the_state_of_another_model_is_refused(make, same, other, difference, tmp_path):
    with pytest.raises(plait.FormatError, match=difference):
        moved(make(*same), make(*other), tmp_path / "state.npz")


def test_names_and_layouts_do_not_count(tmp_path):
    moved(loaded(), loaded(name="renamed"), tmp_path / "state.npz")
    moved(convolved(), convolved(np.asfortranarray(KERNEL)), tmp_path / "state.npz")


@pytest.mark.parametrize("make", [loaded, lambda: traced(nn.Linear(2, 2), "T", 2)])
def test_a_stream_belongs_to_the_weights_that_it_was_made_with(make, tmp_path):
    before = plait.stream(model := make(), "T")
    for weight in model.variables().values():
        weight.value = weight.value + 1
    before.push({"x": noise(0, 5, 2)})
    before.save(tmp_path / "state.npz")
    with pytest.raises(plait.FormatError, match="other weights"):
        plait.stream(model, "T").restore(tmp_path / "state.npz")


def test_another_release_may_have_traced_other_operators(tmp_path):
    arrays, about = weights.read(STATES / "traced_2.safetensors")
    weights.write(path := tmp_path / "state.npz", arrays, about | {"traced_by": "0.0", "graph": "other"})
    plait.stream(convolved(), "T", chunk=2).restore(path)
    with pytest.raises(plait.FormatError, match="other weights"):
        plait.stream(convolved(-KERNEL), "T", chunk=2).restore(path)


if __name__ == "__main__":
    for name, (make, stop) in STORED.items():
        stream = plait.stream(make(), "T", chunk=2)
        stream.push({"x": SIGNAL[:stop]})
        stream.save(path := STATES / f"{name}.safetensors")
        path.rename(path.with_stem(f"{name}_{weights.read(path).metadata['version']}"))
