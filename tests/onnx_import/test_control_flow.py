"""Loops whose shapes change, branches of different ranks, and sizes from data: right, and compiled once."""

import control_flow
import numpy as np
import onnx
import pytest
from onnx_helpers import PATHS, assert_close, floats, from_text, ints, noise, run_onnxruntime

import plait
from plait.model.model import definition_of

GROWING = """g (float[n] x, int64 most) => (y) <bool go = {1}, float[1] one = {1}, int64 zero = {0}> {
    y = Loop("", go, x) <body = b (int64 i, bool c, float[?] v) => (bool d, float[?] w) {
        w = Concat<axis=0>(v, one) n = Size(w) d = Less(n, most) }> }"""
SQUARES = """g (float[n] x) => (y) <bool go = {1}, int64 three = {3}> {
    y = Loop(three, go, x) <body = b (int64 i, bool c, float[?] v) => (bool d, float[?] w) {
        d = Identity(c) s = Mul(v, v) w = Concat<axis=0>(v, s) }> }"""
HALVING = """g (float[n] x) => (y, all) <bool go = {1}, float half = {0.5}, float one = {1}> {
    y, all = Loop("", go, x) <body = b (int64 i, bool c, float[n] v) => (bool d, float[n] w, float[n] row) {
        w = Mul(v, half) row = Mul(w, w) peak = ReduceMax<keepdims=0>(w) d = Greater(peak, one) }> }"""
RANKS = """g (float[n] x) => (y) <int64[1] zero = {0}, float nought = {0}> {
    total = ReduceSum<keepdims=0>(x) up = Greater(total, nought)
    either = If(up) <then_branch = t () => (a) { a = Unsqueeze(x, zero) }, else_branch = e () => (b) { b = Neg(total) }>
    y = Relu(either) }"""


def served_once(path, text, *feeds):
    """The results for each of the feeds, which must be onnxruntime's, and come from the model's one graph."""
    model = plait.load(proto := from_text(text))
    run = PATHS[path](model)
    results = [list(run(each).values()) for each in feeds]
    for found, each in zip(results, feeds, strict=True):
        assert_close(found, run_onnxruntime(proto, each))
    assert not definition_of(model).variants._special
    return results


def test_a_carried_value_grows(path):
    feeds = [{"x": floats(7), "most": np.array(4)}, {"x": floats(), "most": np.array(300)}]
    assert served_once(path, GROWING, *feeds)[0][0].tolist() == [7, 1, 1, 1]


def test_a_size_from_data_may_turn_out_to_be_one(path):
    text = "g (float[3] x, bool[3] keep, float[3] z) => (y) { some = Compress<axis=0>(x, keep) y = Add(some, z) }"
    feeds = [
        {"x": floats(1, 2, 3), "keep": np.array(keep, bool), "z": floats(10, 20, 30)} for keep in ([0, 1, 0], [1] * 3)
    ]
    assert served_once(path, text, *feeds)[0][0].tolist() == [12, 22, 32]
    with pytest.raises(plait.ShapeError, match="equal or 1"):
        PATHS[path](plait.load(from_text(text)))(feeds[0] | {"keep": np.array([True, True, False])})


def test_a_counter_that_is_declared_as_a_vector(path):
    text = """g (int64 trips) => (y) <bool go = {1}> {
        y = Loop(trips, go) <body = b (int64[1] i, bool c) => (bool d, int64[1] j) {
            d = Identity(c) j = Identity(i) }> }"""
    assert served_once(path, text, {"trips": np.array(2)})[0][0].tolist() == [[0], [1]]


def test_a_carried_value_changes_rank_in_the_first_iteration(path):
    text = """g (int64 trips, float x, float[2] step) => (y) <bool go = {1}, int64[1] flat = {-1}> {
        last = Loop(trips, go, x) <body = b (int64 i, bool c, v) => (bool d, w) { d = Identity(c) w = Add(v, step) }>
        y = Reshape(last, flat) }"""
    model = plait.load(from_text(text))
    for trips, expected in ((0, [5]), (1, [6, 7]), (3, [8, 11])):
        assert PATHS[path](model)({"trips": trips, "x": 5.0, "step": floats(1, 2)})["y"].tolist() == expected
    assert not definition_of(model).variants._special


def test_a_loop_whose_rank_keeps_growing_is_unrolled(path):
    text = """g (int64 trips, float[2] x) => (y) <bool go = {1}, int64[1] front = {0}> {
        y = Loop(trips, go, x) <body = b (int64 i, bool c, v) => (bool d, w) {
            d = Identity(c) w = Unsqueeze(v, front) }> }"""
    run = PATHS[path](plait.load(from_text(text)))
    assert [run({"trips": trips, "x": floats(1, 2)})["y"].shape for trips in (0, 3)] == [(2,), (1, 1, 1, 2)]


@pytest.mark.parametrize("axis", [0, 1])
def test_pieces_of_lengths_that_the_run_gives(path, axis):
    text = f"""g (float[a,b] x, int64[n] lengths) => (y) <bool go = {{1}}> {{
        pieces = SplitToSequence<axis={axis}>(x, lengths) count = SequenceLength(pieces) none = SequenceEmpty()
        all = Loop(count, go, none) <body = b (int64 i, bool c, seq(float) old) => (bool d, seq(float) new) {{
            d = Identity(c) piece = SequenceAt(pieces, i) twice = Concat<axis={axis}>(piece, piece)
            new = SequenceInsert(old, twice) }}>
        y = ConcatFromSequence<axis={axis}>(all) }}"""
    served_once(path, text, *({"x": noise(sum(n), sum(n)), "lengths": ints(*n)} for n in ([2, 0, 3], [1], [1, 2] * 20)))
    with pytest.raises(plait.ShapeError, match="add up"):
        PATHS[path](plait.load(from_text(text)))({"x": noise(4, 4), "lengths": ints(1, 2)})


def test_an_output_whose_rank_depends_on_data(path):
    results = served_once(path, RANKS, {"x": floats(1, -0.5)}, {"x": floats(-3, 1, 0)})
    assert [y.tolist() for (y,) in results] == [[[1, 0]], 2]
    assert plait.load(from_text(RANKS))(floats(1, -0.5)).tolist() == [[1, 0]]


def test_a_branch_that_makes_no_sense_fails_only_when_it_is_taken(path):
    text = """g (float[2] x, float[3] z, bool wrong) => (y) {
        y = If(wrong) <then_branch = t () => (a) { a = Add(x, z) }, else_branch = e () => (b) { b = Neg(x) }> }"""
    model, feeds = plait.load(from_text(text)), {"x": floats(1, 2), "z": floats(1, 2, 3)}
    assert PATHS[path](model)(feeds | {"wrong": False})["y"].tolist() == [-1, -2]
    assert not definition_of(model).variants._special
    with pytest.raises(plait.ShapeError, match=r"float32\[2\] and float32\[3\]"):
        PATHS[path](model)(feeds | {"wrong": True})


def test_the_gradient_of_a_loop_that_grows_a_known_number_of_times(run):
    model, x = plait.load(from_text(SQUARES)), floats(0.5, -1.5)
    # Each element comes out as itself, its square three times, its fourth power three times, and its eighth.
    expected = 1 + 6 * x + 12 * x**3 + 8 * x**7
    np.testing.assert_allclose(run(plait.grad(lambda x: model(x).sum()))(x), expected, rtol=1e-5)
    np.testing.assert_allclose(run(plait.vmap(model))(np.stack([x, -x]))[1], model(-x), rtol=1e-6)


def test_the_gradient_of_what_a_loop_collects_until_its_data_ends_it(run):
    model, x = plait.load(from_text(HALVING)), floats(7, 2)
    found = run(plait.grad(lambda x: model(x)[1].sum()))(x)
    np.testing.assert_allclose(found, 2 * x * (1 / 4 + 1 / 16 + 1 / 64), rtol=1e-6)


def test_no_gradient_where_both_the_sizes_and_the_iterations_are_free():
    model = plait.load(from_text(GROWING))
    with pytest.raises(plait.UnsupportedError, match="constant number of iterations"):
        plait.jit(plait.grad(lambda x, most: model(x, most).sum()))(floats(1), np.array(3))


@pytest.mark.parametrize("text", [SQUARES, HALVING])
def test_a_converted_model_saves_its_loop(text, tmp_path):
    model, feeds = plait.load(from_text(text)).astype("float64"), {"x": np.array([7, 0.5])}
    model.save(tmp_path / "model.onnx")
    saved = onnx.load(tmp_path / "model.onnx")
    assert_close(run_onnxruntime(saved, feeds), list(model.run(feeds).values()))


@pytest.mark.parametrize("seed", [*range(23), 445])
def test_random_graphs(seed):
    assert control_flow.check(seed, "cuda:simulated" if seed % 6 == 5 else "cpu")
