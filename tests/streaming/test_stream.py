"""The Stream object: its state, its errors, and the command."""

import copy
import inspect
import itertools
import json
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from onnx_helpers import from_text
from streams import assert_same, joined, noise, pushed, traced

import plait
from plait import nn
from plait.cli import main
from plait.formats import weights

KERNEL, X = noise(0, 2, 2, 3), noise(1, 1, 2, 40)
MODEL = traced(lambda x: plait.cumulative_sum(nn.conv1d(x, KERNEL, padding=1), axis=2), "B", 2, "T")
WANT = MODEL.interpret({"x": X})


@pytest.fixture(scope="module")
def compiled():
    return plait.stream(MODEL, "T", chunk=2)


@pytest.fixture
def stream(compiled):
    return compiled.copy()


def rest(stream, start):
    return [*(stream.push({"x": X[..., i : i + 2]}) for i in range(start, 40, 2)), stream.flush()]


def test_a_copy_goes_on_by_itself(stream):
    head = [stream.push({"x": X[..., i : i + 2]}) for i in range(0, 8, 2)]
    other = stream.copy()
    for each in (stream, other):
        assert_same(joined(MODEL, [*head, *rest(each, 8)]), WANT)


@pytest.mark.parametrize("copied", [copy.copy, copy.deepcopy])
def test_pythons_copies_share_no_state(copied):
    first, ones = plait.stream(traced(plait.cumulative_sum, "T"), "T"), {"x": np.float32([1, 1])}
    first.push(ones)
    assert copied(first).push(ones)["output"].tolist() == first.push(ones)["output"].tolist() == [3, 4]
    with pytest.raises(plait.UnsupportedError, match="save"):
        pickle.dumps(first)


def test_reset_forgets_the_signal_and_its_sizes(stream):
    stream.push({"x": noise(2, 3, 2, 7)})
    stream.reset()
    assert_same(joined(MODEL, rest(stream, 0)), WANT)
    assert stream.flush()["output"].shape == (0, 2, 0)


def test_copies_run_in_several_threads(stream):
    with ThreadPoolExecutor(8) as pool:
        for got in pool.map(lambda seed: pushed(stream.copy(), MODEL, {"x": X}, seed), range(32)):
            assert_same(got, WANT)


def test_the_caller_may_reuse_its_buffer(stream):
    buffer, parts = np.empty((1, 2, 1), np.float32), []
    for i in range(40):
        buffer[...] = X[..., i : i + 1]
        parts.append(stream.push({"x": buffer}))
    assert_same(joined(MODEL, [*parts, stream.flush()]), WANT)


@pytest.mark.parametrize("suffix", ["safetensors", "npz"])
def test_a_saved_state_goes_on_elsewhere(stream, compiled, tmp_path, suffix):
    head = stream.push({"x": X[..., :7]})
    stream.save(tmp_path / f"state.{suffix}")
    other = compiled.copy()
    other.restore(tmp_path / f"state.{suffix}")
    assert_same(joined(MODEL, [head, other.push({"x": X[..., 7:]}), other.flush()]), WANT)


def test_a_state_of_format_1_opens(stream, tmp_path):
    """Written out by hand, so that a change to what a step keeps cannot go unnoticed."""
    arrays = {"input.x": X[..., 6:7], "state.0": np.array(6), "state.1": np.array(6)}
    arrays |= {"state.2": X[..., 4:6].transpose(0, 2, 1), "state.3": WANT["output"][..., 4:5].astype(np.float64)}
    about = {"format": "plait stream", "version": "1", "chunk": "2", "delays": '{"output": 1}'}
    weights.write(tmp_path / "old.safetensors", arrays, about)
    stream.restore(tmp_path / "old.safetensors")
    assert_same(joined(MODEL, [stream.push({"x": X[..., 7:]}), stream.flush()]), {"output": WANT["output"][..., 5:]})


@pytest.mark.parametrize(
    ("arrays", "about", "message"),
    [
        ({}, {"format": "other"}, "does not hold the state"),
        ({}, {"version": "3"}, "format version '3'"),
        ({}, {"weights": ""}, "other weights"),
        ({}, {"chunk": "4"}, "another model or chunk"),
        ({"state.9": X}, {}, "other tensors"),
        ({"state.4": X}, {}, "other sizes"),
        ({"state.2": X}, {}, "other sizes"),
        ({"state.0": np.array(-2)}, {}, "other sizes"),
        ({"input.x": X[0]}, {}, "another model"),
    ],
)
def test_a_state_that_does_not_fit_is_refused(stream, tmp_path, arrays, about, message):
    head, path = stream.push({"x": X[..., :8]}), tmp_path / "state.npz"
    stream.save(path)
    saved = weights.read(path)
    weights.write(path, saved.arrays | arrays, saved.metadata | about)
    with pytest.raises(plait.FormatError, match=message):
        stream.restore(path)
    assert_same(joined(MODEL, [head, *rest(stream, 8)]), WANT)


@pytest.mark.parametrize(
    ("inputs", "kind"),
    [
        ({"x": X[:, :1, :2]}, plait.ShapeError),
        ({"x": X[0]}, plait.ShapeError),
        ({"x": noise(0, 2, 2, 2)}, plait.ShapeError),
        ({"x": np.ones((1, 2, 2), int)}, plait.DTypeError),
        ({"y": X[..., :2]}, plait.ArgumentError),
        (X, plait.DTypeError),
    ],
)
def test_a_wrong_push_leaves_the_state_as_it_was(stream, inputs, kind):
    head = [stream.push({"x": X[..., i : i + 2]}) for i in range(0, 8, 2)]
    with pytest.raises(kind):
        stream.push(inputs)
    assert_same(joined(MODEL, [*head, *rest(stream, 8)]), WANT)


def interrupted(call, line):
    """Raises KeyboardInterrupt as the call comes to that many lines of the Stream's code. Returns whether it did."""
    lines = itertools.count()

    def trace(frame, event, _):
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return trace if frame.f_code.co_filename == inspect.getfile(plait.Stream) else None

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(previous)
    return False


@pytest.mark.parametrize("frames", [2, 3, 1, None], ids=["repeated", "buffered", "only buffered", "flush"])
def test_an_interrupted_call_has_not_happened_or_stops_the_stream(compiled, frames):
    outcomes = []
    for line in itertools.count():
        stream = compiled.copy()
        head = [stream.push({"x": X[..., i : i + 2]}) for i in range(0, 8, 2)]
        if not interrupted(partial(stream.push, {"x": X[..., 8 : 8 + frames]}) if frames else stream.flush, line):
            break
        try:
            outcomes.append(joined(MODEL, [*head, *rest(stream, 8)]))
        except plait.Error as error:
            assert "interrupted" in str(error)
            for call in (stream.flush, stream.copy):
                with pytest.raises(plait.Error, match="interrupted"):
                    call()
            stream.reset()
            outcomes.append(joined(MODEL, rest(stream, 0)))
    # The last is at `return`, where Python runs no signal handler.
    assert len(outcomes) > 10
    for outcome in outcomes[:-1]:
        assert_same(outcome, WANT)


def test_a_bad_index_leaves_the_state_as_it_was():
    model = plait.trace(lambda x: plait.cumulative_sum(plait.asarray(X[0, 0])[x]), x=plait.spec("int64", "T"))
    stream = plait.stream(model, "T")
    parts = [stream.push({"x": np.array([i])}) for i in range(3)]
    with pytest.raises(IndexError):
        stream.push({"x": np.array([40])})
    assert_same(joined(model, [*parts, stream.push({"x": [3]}), stream.flush()]), model.interpret({"x": range(4)}))


@pytest.mark.parametrize(
    ("axis", "chunk", "message"),
    [
        ("t", 1, "no input has a free size"),
        ({"x": 3}, 1, "no axis 3"),
        ({"y": 0}, 1, '"y"'),
        (2, 1, "dict"),
        ("T", 0, "chunk"),
    ],
)
def test_wrong_arguments(axis, chunk, message):
    with pytest.raises(plait.ArgumentError, match=message):
        plait.stream(MODEL, axis, chunk=chunk)


def test_a_file_that_was_exported_at_one_length():
    proto = from_text("g (float[1,2,8] x) => (float[1,2,7] y) { y = MaxPool<kernel_shape=[2]>(x) }")
    stream = plait.stream(plait.load(proto), {"x": 2})
    np.testing.assert_array_equal(stream.push({"x": X})["y"], np.maximum(X[..., 1:], X[..., :-1]))


def test_the_command(tmp_path, capsys):
    MODEL.save(tmp_path / "m.onnx")
    common = ["stream", str(tmp_path / "m.onnx"), "-o", str(tmp_path / "s.onnx")]
    assert main([*common, "--axis", "x=2", "--chunk", "8", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == {"chunk": 8, "delay": 1, "states": 4}
    assert plait.load(tmp_path / "s.onnx").inputs["x"].shape[1:] == (2, 8)
    assert main([*common, "--axis", "x=z"]) == 1
    assert "INPUT=NUMBER" in capsys.readouterr().err
