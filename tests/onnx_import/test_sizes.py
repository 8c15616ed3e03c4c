"""What is settled when a model is imported, and what is left to each run."""

import numpy as np
import pytest
from onnx_helpers import (
    PATHS,
    Free,
    Stored,
    assert_close,
    floats,
    from_text,
    general_graph,
    noise,
    one_node,
    primitives,
    run,
    run_onnxruntime,
)

import plait


def test_shape_arithmetic_leaves_no_trace():
    graph = general_graph(
        from_text("""g (float[B, T, 8] x) => (y) <int64[1] two = {2}, int64[1] rest = {-1}, int64 one = {1}> {
            shape = Shape(x)
            length = Gather(shape, one)
            zero = Constant<value_ints = [0]>()
            vector = Unsqueeze(length, zero)
            doubled = Mul(vector, two)
            wanted = Concat<axis = 0>(zero, doubled, rest)
            y = Reshape(x, wanted)
        }""")
    )
    assert primitives(graph) == ["reshape"]
    assert str(graph.output_types[0]) == "float32[B, 2*T, 4]"


@pytest.mark.parametrize(
    "attrs", [{}, {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}], ids=str
)
def test_nearest_by_a_whole_factor_is_one_lookup_an_axis(attrs):
    proto, _ = one_node("Resize", Free(noise(1, 3, 4, 5), 2, 3), None, Stored(floats(1, 1, 2, 3)), **attrs)
    graph = general_graph(proto)
    assert str(graph.output_types[0]) == "float32[1, 3, 2*x0_2, 3*x0_3]"
    assert primitives(graph).count("take") == 2
    assert set(primitives(graph)) <= {"take", "iota", "constant", "truncate_divide", "reshape", "broadcast"}


def test_an_awkward_scale_gives_the_length_of_the_float32_product(path):
    proto, _ = one_node("Resize", Free(noise(900)), None, Stored(floats(1 / 300)), mode="linear")
    model = PATHS[path](plait.load(proto))
    for length in (600, 899, 900, 2100):
        assert model({"x0": noise(length)})["y0"].shape == (int(np.float32(length) * np.float32(1 / 300)),)


def test_a_size_from_data_does_not_hide_the_one_beside_it(path):
    model = from_text("""g (float[N] x, int64[1] n, float[1, 3] row) => (y) <int64[1] one = {1}> {
        shape = Concat<axis = 0>(n, one)
        column = Reshape(x, shape)
        y = Add(column, row)
    }""")
    feeds = {"x": floats(10, 20), "n": np.array([-1]), "row": floats([1, 2, 3])}
    assert_close(run(path, model, feeds), [floats([11, 12, 13], [21, 22, 23])])


def test_a_scale_from_data_leaves_the_other_axes_alone():
    model = from_text("""g (float[1, 3, W] x, float[1] scale) => (y) <float[2] ones = {1, 1}> {
        scales = Concat<axis = 0>(ones, scale)
        y = Resize<mode = "linear">(x, "", scales)
    }""")
    assert plait.load(model).outputs["y"].shape[:2] == (1, 3)


def test_a_branch_may_return_an_outer_initializer(path):
    model = PATHS[path](
        plait.load(
            from_text("""g (bool flag, float[N] x) => (y) <float[2] stored = {5, 6}> {
                y = If(flag) <then_branch = a () => (stored) {}, else_branch = b () => (z) { z = Neg(x) }>
            }""")
        )
    )
    assert model({"flag": True, "x": floats(1, 2, 3)})["y"].tolist() == [5, 6]
    assert model({"flag": False, "x": floats(1, 2, 3)})["y"].tolist() == [-1, -2, -3]


def test_branches_of_different_rank_under_a_condition_on_shapes(path):
    proto = from_text("""g (float[N, M] x) => (y) <int64[1] one = {1}> {
        width = Shape<start = 1>(x)
        narrow = Equal(width, one)
        y = If(narrow) <
            then_branch = a () => (float[N] z) { z = Squeeze(x, one) },
            else_branch = b () => (float[N, M] z) { z = Identity(x) }
        >
    }""")
    model = PATHS[path](plait.load(proto))
    for x in (noise(3, 1), noise(3, 2), noise(4, 1)):
        assert_close(list(model({"x": x}).values()), run_onnxruntime(proto, {"x": x}))


def test_a_branch_that_cannot_be_built_fails_only_when_taken(path):
    proto = from_text("""g (bool flag, float[3] x) => (y) <int64[1] two = {2}> {
        y = If(flag) <
            then_branch = a () => (z) { z = Reshape(x, two) },
            else_branch = b () => (z) { z = Neg(x) }
        >
    }""")
    model = PATHS[path](plait.load(proto))
    assert model({"flag": False, "x": floats(1, 2, 3)})["y"].tolist() == [-1, -2, -3]
    with pytest.raises(plait.ShapeError, match="reshape"):
        model({"flag": True, "x": floats(1, 2, 3)})
