"""Small cases whose answers follow from the standard's text, and that engines are known to get wrong."""

import pickle

import numpy as np
import pytest
from numpy import inf, nan
from onnx_helpers import Free, Stored, assert_close, floats, from_text, ints, one_node, run, run_node

import plait


def image(*rows):
    return floats(*rows)[None, None]


def case(name, op_type, *operands, gives, **options):
    return pytest.param(op_type, operands, options, gives, id=name)


FIVE, SQUARE = image(1, 2, 3, 4, 5), image([1, 2], [3, 4])
CODES = np.arange(256, dtype=np.uint8)
HALF = np.float32(0.5)

# fmt: off
CASES = [
    case("no window starts in the padding", "MaxPool", Free(FIVE), gives=image(2, 5),
         kernel_shape=[3], strides=[3], pads=[1, 1], ceil_mode=1),
    case("overhang is not padding", "AveragePool", Free(FIVE), gives=image(1.5, 3.5, 5),
         kernel_shape=[2], strides=[2], ceil_mode=1, count_include_pad=1),
    case("valid windows never overhang", "MaxPool", FIVE, gives=image(2, 4),
         kernel_shape=[2], strides=[2], auto_pad="VALID", ceil_mode=1),
    case("same padding is never negative", "MaxPool", FIVE, gives=image(1, 4),
         kernel_shape=[1], strides=[3], auto_pad="SAME_UPPER"),
    case("padding never wins", "MaxPool", -SQUARE, gives=-SQUARE,
         kernel_shape=[2, 2], strides=[2, 2], pads=[1] * 4),
    case("max pool keeps -inf", "MaxPool", image(1, -inf), gives=image(1, -inf), kernel_shape=[1]),
    case("max pool keeps nan", "MaxPool", image([nan, 1], [2, 3]), gives=image([nan]), kernel_shape=[2, 2]),
    case("max pool indices", "MaxPool", image([0, 1, 2], [5, 4, 3], [6, 7, 8]), kernel_shape=[2, 2],
         outputs=2,
         gives=[image([5, 4], [7, 8]), ints([3, 4], [7, 8])[None, None]]),
    case("same transposed conv multiplies the length", "ConvTranspose", image(1, 2), image(3),
         gives=image(3, 0, 6, 0), strides=[2], auto_pad="SAME_UPPER"),
    case("logsumexp does not overflow", "ReduceLogSumExp", floats([100, 100], [-200, -200], [-inf, -inf]),
         Stored([1]), gives=floats(100.693147, -199.306853, -inf), keepdims=0),
    case("a norm does not overflow", "ReduceL2", floats(3e30, 4e30), gives=floats(5e30)),
    case("mean over a free axis", "ReduceMean", Free(floats(1, 2, 6)), gives=floats(3)),
    case("mean of many halves", "ReduceMean", np.ones(65536, np.float16), gives=np.ones(1, np.float16)),
    case("integer mean rounds towards zero", "ReduceMean", ints(-1, -2), gives=ints(-1)),
    case("no axes still squares", "ReduceSumSquare", floats(-2, 3), gives=floats(4, 9),
         noop_with_empty_axes=1),
    case("empty sum", "ReduceSum", floats(), gives=floats(0)),
    case("empty product", "ReduceProd", floats(), gives=floats(1)),
    case("empty max", "ReduceMax", floats(), gives=floats(-inf)),
    case("empty min", "ReduceMin", floats(), gives=floats(inf)),
    case("layer norm far from zero", "LayerNormalization", floats(40000, 40001, 40002, 40003),
         Stored(floats(1, 1, 1, 1)), gives=floats(-1.341635, -0.447212, 0.447212, 1.341635)),
    case("softmax flattens before 13", "Softmax", np.zeros((2, 3, 4), np.float32), opset=11,
         gives=np.full((2, 3, 4), 1 / 12, np.float32)),
    case("softmax takes one axis from 13", "Softmax", np.zeros((2, 3, 4), np.float32), opset=13,
         gives=np.full((2, 3, 4), 1 / 4, np.float32)),
    case("resize to one corner", "Resize", floats(1, 2, 3, 4), None, None, ints(1), gives=floats(1),
         mode="linear", coordinate_transformation_mode="align_corners"),
    case("slice back to the start", "Slice", Free(floats(1, 2, 3)),
         *map(Stored, ([-1], [-(2**63 - 1)], [0], [-1])), gives=floats(3, 2, 1)),
    case("slice back from before the start", "Slice", Free(floats(1, 2, 3)),
         ints(-9), ints(-99), Stored([0]), Stored([-1]), gives=floats(1)),
    case("gather from the end", "Gather", floats(1, 2, 3, 4, 5), ints(-1, -3, 0), gives=floats(5, 3, 1)),
    case("integer division truncates", "Div", ints(8, -8, 7, -7), ints(-3, 3, -2, 2),
         gives=ints(-2, -2, -3, -3)),
    case("integer division never traps", "Div", np.int32([5, -(2**31)]), np.int32([0, -1]),
         gives=np.int32([0, -(2**31)])),
    case("ties go to even", "QuantizeLinear", floats(0.25, 0.75, 1.25, 1.75), Stored(HALF),
         gives=np.uint8([0, 2, 2, 4])),
    case("integer products do not saturate", "MatMulInteger", np.uint8([[255, 255]]), np.int8([[127], [127]]),
         gives=np.int32([[64770]])),
    case("a fraction of an integer product keeps its digits", "Gemm", np.int32([[2**24 + 1]]), np.int32([[1]]),
         np.int32([[4]]), beta=0.5, gives=np.int32([[2**24 + 3]])),
    case("a multiple of an unsigned product is exact", "Gemm", np.uint64([[2**60 + 1]]), np.uint64([[1]]),
         alpha=2.0, gives=np.uint64([[2**61 + 2]])),
    case("broadcast along an axis before 7", "Add", floats([1, 2], [3, 4]), floats(10, 20), opset=6,
         gives=floats([11, 12], [23, 24]), broadcast=1, axis=0),
    case("paddings in opset 1", "Pad", floats(1, 2), gives=floats(7, 1, 2), opset=1, paddings=[1, 0],
         value=7.0),
    case("reflect more than once", "Pad", Free(floats(1, 2, 3)), Stored([5, 0]), mode="reflect",
         gives=floats(2, 1, 2, 3, 2, 1, 2, 3)),
    case("a body from the standard", "HannWindow", np.int64(4), gives=floats(0, 0.5, 1, 0.5)),
]
# fmt: on


@pytest.mark.parametrize(("op_type", "operands", "options", "expected"), CASES)
def test_value(path, op_type, operands, options, expected):
    got = run_node(path, op_type, *operands, **options)
    assert_close(*((got, expected) if isinstance(expected, list) else ([got], [expected])))


def test_a_log_probability_near_zero_keeps_its_digits(path):
    np.testing.assert_allclose(run_node(path, "LogSoftmax", floats(0, -20)), [-np.exp(-20), -20], rtol=1e-5)


def test_max_pool_indices_are_exact_past_float32(path):
    x = np.zeros((1, 1, 2**24 + 2), np.uint8)
    _, indices = run_node(path, "MaxPool", x, kernel_shape=[1], strides=[2**24 + 1], outputs=2)
    assert indices.tolist() == [[[0, 2**24 + 1]]]


def test_zero_padding_counts_in_a_later_max_pool(path):
    model = from_text("""g (float[1, 1, N] x) => (y) <int64[6] pads = {0, 0, 1, 0, 0, 1}> {
        padded = Pad(x, pads)
        y = MaxPool<kernel_shape = [3]>(padded)
    }""")
    assert_close(run(path, model, {"x": image(-1, -2, -3)}), [image(0, -1, 0)])


def test_outputs_without_names_do_not_ask_for_training(path):
    model = from_text(
        """g (float[2, 1] x) => (y) <float[1] zero = {0}, float[1] one = {1}> {
        y, "", "", "", "" = BatchNormalization<epsilon = 0.0>(x, one, zero, zero, one)
    }""",
        opset=9,
    )
    assert_close(run(path, model, {"x": floats([3], [5])}), [floats([3], [5])])


@pytest.mark.parametrize(("again", "limit"), [("Identity(going)", 3), ("Less(trip, two)", 9)])
def test_a_loop_collects_its_trip_numbers(path, again, limit):
    model = from_text(f"""g (int64 limit, bool start, float[N] x) => (y, trips) <int64 two = {{2}}> {{
        y, trips = Loop(limit, start, x) <body = b (trip, going, old) => (again, new, trip) {{
            again = {again}
            new = Add(old, x)
        }}>
    }}""")
    feeds = {"limit": limit, "start": True, "x": floats(1, 2)}
    assert_close(run(path, model, feeds), [floats(4, 8), ints(0, 1, 2)])
    assert_close(run(path, model, {**feeds, "start": False}), [floats(1, 2), ints()])


def test_a_scan_backwards_along_columns(path):
    model = from_text("""g (float[N] zero, float[N, T] x) => (total, totals) {
        total, totals = Scan(zero, x) <
            num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1], scan_output_axes = [-1],
            body = b (old, column) => (new, new) { new = Add(old, column) }
        >
    }""")
    got = run(path, model, {"zero": floats(0, 0), "x": floats([1, 2, 3], [4, 5, 6])})
    assert_close(got, [floats(6, 15), floats([3, 5, 6], [6, 11, 15])])


def test_a_cast_there_and_back_truncates(path):
    model = from_text("g (float[2] x) => (y) { whole = Cast<to = 6>(x) y = Cast<to = 1>(whole) }")
    assert_close(run(path, model, {"x": floats(1.7, -1.7)}), [floats(1, -1)])


@pytest.mark.parametrize(
    ("op_type", "scale", "codes", "expected"), [("Sqrt", 1.0, CODES[3:4], CODES[2:3]), ("Abs", 0.02, CODES, CODES)]
)
def test_quantised_results_are_rounded(path, op_type, scale, codes, expected):
    model = from_text(f"""g (uint8[N] x) => (y) <float scale = {{{scale}}}> {{
        real = DequantizeLinear(x, scale)
        result = {op_type}(real)
        y = QuantizeLinear(result, scale)
    }}""")
    assert_close(run(path, model, {"x": codes}), [expected])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["Tan", "Sinh", "Cosh", "Asin", "Acos", "Atan", "Asinh", "Acosh", "Atanh"])
def test_trigonometry_is_accurate_over_its_whole_range(path, name, dtype):
    positive = [*np.geomspace(1e-20, 1e3, 300), *np.linspace(0, 2, 201), 1 - 1e-6, 1 + 1e-6, 89.2, inf]
    x = np.array([*positive, *np.negative(positive), nan, *([1e30] if name[0] == "A" else [])], dtype)
    with np.errstate(all="ignore"):
        expected = getattr(np, name.replace("A", "arc").lower())(x.astype(np.float64)).astype(dtype)
    np.testing.assert_allclose(run_node(path, name, x), expected, rtol=8 * np.finfo(dtype).eps)


# fmt: off
ERRORS = [
    case("a window larger than the input", "MaxPool", Free(FIVE), kernel_shape=[8], pads=[1, 1],
         gives=(plait.ShapeError, "window no larger")),
    case("an axis out of range", "ReduceSum", floats([1]), ints(5), gives=(plait.ShapeError, "axis 5")),
    case("an axis twice", "ReduceSum", floats([1]), Stored([1, -1]),
         gives=(plait.ShapeError, "axis 1.* twice")),
    case("an index past the end", "Gather", floats(1, 2, 3, 4, 5), ints(5), gives=(IndexError, "5")),
    case("an element past the end", "GatherElements", floats(1, 2), ints(-3), gives=(IndexError, "-3")),
    case("a column past the end", "GatherND", floats([1, 2], [3, 4]), ints([0, 2]), gives=(IndexError, "2")),
    case("a label past the end", "SoftmaxCrossEntropyLoss", floats([1, 2]), ints(2), gives=(IndexError, "2")),
    case("pieces that differ", "Concat", Free(floats([1, 2])), floats([1, 2, 3]), axis=0,
         gives=(plait.ShapeError, "equal sizes")),
    case("a shape that does not fit", "Reshape", floats(1, 2, 3), ints(2, -1),
         gives=(plait.ShapeError, "elements")),
    case("an expansion that does not fit", "Expand", floats(1, 2), ints(3),
         gives=(plait.ShapeError, "equal or 1")),
    case("nothing to repeat", "Pad", floats(), Stored([1, 1]), mode="edge",
         gives=(plait.ShapeError, "to repeat")),
    case("nothing to resize", "Resize", floats(), None, None, ints(3),
         gives=(plait.ShapeError, "an element")),
    case("a range that never ends", "Range", *ints(0, 5), Stored(0), gives=(plait.ArgumentError, "step")),
    case("a step of 0 at run time", "Range", *ints(0, 5, 0), gives=(plait.ShapeError, "from 0 to")),
    case("an unknown mode", "Pad", floats(1), Stored([1, 1]), mode="fold",
         gives=(plait.ArgumentError, '"fold"')),
    case("two element types", "Add", floats(1), ints(1), gives=(plait.DTypeError, "one element type")),
    case("logic on integers", "Not", ints(1), gives=(plait.DTypeError, "booleans")),
    case("logic on two integers", "And", ints(1), ints(2), gives=(plait.DTypeError, "booleans")),
    case("a flag that is neither", "ReduceSum", floats(1), keepdims=2, gives=(plait.ArgumentError, "0 or 1")),
    case("a bad equation", "Einsum", floats(1), equation="i->j", gives=(plait.ArgumentError, "i->j")),
]
# fmt: on


@pytest.mark.parametrize(("op_type", "operands", "options", "expected"), ERRORS)
def test_error(path, op_type, operands, options, expected):
    kind, message = expected
    with pytest.raises(kind, match=f'(?s)"the node".*{message}') as caught:
        run_node(path, op_type, *operands, **options)
    assert isinstance(caught.value, plait.Error)


def test_a_query_that_sees_no_key_has_a_derivative_of_zero():
    q = np.ones((1, 1, 2, 3), np.float32).cumsum(-1)
    proto, feeds = one_node("Attention", q, q.cumsum(2), q.cumsum(2), np.array([[False] * 2, [True] * 2]), opset=23)
    model, (q, *others) = plait.load(proto), feeds.values()
    blind, seeing = np.asarray(plait.grad(lambda q: plait.sum(model(q / 9, *others)))(q))[0, 0]
    assert not blind.any()
    assert (seeing > 0).all()


def test_the_exported_phase_of_a_negative_first_bin_is_pi_as_in_pytorch(path):
    text = """g (float[1,4,1] x) => (y) <int64 re = {0}, int64 im = {1}, float zero = {0}, float pi = {3.14159265}> {
        spectrum = DFT(x) real = Gather<axis=-1>(spectrum, re) imaginary = Gather<axis=-1>(spectrum, im)
        ratio = Div(imaginary, real) a = Atan(ratio) up = Greater(imaginary, zero) above = Add(a, pi) below = Sub(a, pi)
        turned = Where(up, above, below) left = Less(real, zero) y = Where(left, turned, a) }"""
    x = floats(-1, -2, 0.5, -4)
    (y,) = run(path, from_text(text), {"x": x.reshape(1, 4, 1)})
    np.testing.assert_allclose(y[0, :2], np.angle(np.fft.fft(x))[:2], rtol=1e-5)


def test_a_model_with_a_determinant_pickles_as_the_cache_needs():
    model = pickle.loads(pickle.dumps(plait.load(from_text("g (float[2,2] x) => (y) { y = Det(x) }"))))
    assert model.run({"x": floats(1, 2, 3, 4).reshape(2, 2)})["y"] == pytest.approx(-2)
