"""Layers and losses against known values and NumPy, and their compiled gradients against differences."""

import math

import numpy as np
import optree
import pytest
from nn_cases import LAYERS, LOSSES, noise
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, softmax

import plait
from plait import nn
from plait.backends.cpu.building import lower
from plait.backends.cpu.fusion.joining import ATTENTION
from plait.kernel.target import host

ROW, SIGNS = np.float32([[[1, 2, 4, 8, 16]]]), np.float32([-4, -1, 1, 7])
LOGS, LN2 = np.log(np.float32([[0.5, 0.25, 0.25], [0.125, 0.125, 0.75]])), math.log(2)


def arrays(module):
    return {name: np.asarray(x) for name, x in module.variables().items()}


@pytest.mark.parametrize(
    ("layer", "x", "expected"),
    [
        (nn.ReLU6(), SIGNS, [0, 0, 1, 6]),
        (nn.Hardswish(), SIGNS, [0, -1 / 3, 2 / 3, 7]),
        (nn.ELU(2), SIGNS, [2 * math.expm1(-4), 2 * math.expm1(-1), 1, 7]),
        (nn.Mish(), SIGNS, SIGNS * np.tanh(np.log1p(np.exp(SIGNS)))),
        (nn.PReLU(), SIGNS, [-1, -0.25, 1, 7]),
        (nn.Residual(nn.ReLU(), plait.negative), SIGNS, [-4, -1, 0, 0]),
        (nn.RMSNorm(4), SIGNS, SIGNS / math.sqrt(67 / 4)),
        (nn.GroupNorm(2, 4, eps=0), SIGNS[None], [[-1, 1, -1, 1]]),
        (nn.InstanceNorm1d(2, eps=0), SIGNS.reshape(2, 2), [[-1, 1], [-1, 1]]),
        (nn.MinPool1d(2, padding=1), ROW, [[[1, 2, 8]]]),
        (nn.MinPool1d(2), np.int8([[-128, 127, 0, 5]]), [[-128, 0]]),
        (nn.AdaptiveAvgPool1d(3), ROW, [[[1.5, 14 / 3, 12]]]),
        (nn.AdaptiveMaxPool1d(2), ROW, [[[4, 16]]]),
        (nn.GlobalAvgPool1d(), ROW, [[6.2]]),
        (nn.GlobalMaxPool2d(), ROW, [16]),
        (nn.Upsample(scale_factor=1.5), ROW, [[[1, 1, 2, 4, 4, 8, 16]]]),
        (nn.Upsample(4, mode="linear"), ROW[..., :2], [[[1, 1.25, 1.75, 2]]]),
        (nn.Upsample(3, mode="linear", align_corners=True), ROW[..., :2], [[[1, 1.5, 2]]]),
        (lambda x: nn.prelu(x, 0.1) == -0.1, np.float64([-1]), [True]),
        (lambda x: nn.scaled_dot_product_attention(x, x, x, np.array(True)), ROW, ROW),
        (lambda x: nn.cross_entropy(x, x, label_smoothing=0.1), LOGS[:, :0], 0),
        (lambda _: nn.init.calculate_gain("conv_transpose2d"), None, 1),
        (lambda x: nn.cross_entropy(x + 900, [1, 0]), np.float64(LOGS), 2.5 * LN2),
        (lambda x: nn.cross_entropy(x, [1, 0], [3, 1, 9]), LOGS, (2 + 9) / 4 * LN2),
        (lambda x: nn.cross_entropy(x, [0, 2], ignore_index=2, label_smoothing=0.3), LOGS, (0.7 + 0.5) * LN2),
        (lambda x: nn.cross_entropy(x[:1], [[0.5, 0.5, 0]]), LOGS, 1.5 * LN2),
        (lambda x: nn.cross_entropy(x, [0]), np.float32([[0, -np.inf]]), 0),
        (lambda x: nn.nll_loss(x, np.uint8([2, 1]), reduction="none"), LOGS, [2 * LN2, 3 * LN2]),
        (lambda x: nn.kl_div(x, [[0, 0.5, 0.5], [1, 0, 0]], reduction="batchmean"), LOGS, 2 * LN2),
        (lambda x: nn.binary_cross_entropy(x, [1, 0, 1], reduction="none"), np.float32([0, 0.5, 1]), [100, LN2, 0]),
        (lambda x: nn.binary_cross_entropy_with_logits(x, [1, 0], pos_weight=2), np.float32([-500, 0]), 500 + LN2 / 2),
        (lambda x: [nn.mse_loss(x, 0 * x), nn.l1_loss(x, 0 * x, reduction="sum")], SIGNS, [67 / 4, 13]),
        (lambda x: nn.huber_loss(x, 0 * x, "none", delta=2), SIGNS, [6, 0.5, 0.5, 12]),
        (lambda x: nn.smooth_l1_loss(x, 0 * x, reduction="none", beta=2), SIGNS, [3, 0.25, 0.25, 6]),
    ],
)
def test_values(layer, x, expected):
    assert_allclose(np.array(layer(x)), expected, rtol=1e-6, atol=1e-7)


@pytest.mark.sweep(one_in=3)
@pytest.mark.parametrize("case", [case for case in LAYERS + LOSSES if "padding_idx" not in case.kwargs], ids=str)
def test_compiled_gradient_agrees_with_a_difference(case):
    plait.random.seed(0)
    if case.name[0].isupper():
        net = case.make(nn)
        net = case.make(nn, dtype="float64") if net.variables() else net
    else:
        net = nn.Identity()
    function, is_smooth = net if case.name[0].isupper() else getattr(nn, case.name), case.inputs[0].dtype.kind == "f"
    net.x = x = plait.Parameter(case.inputs[0]) if is_smooth else case.inputs[0]

    def loss(_):
        results = optree.tree_leaves(function(x, *case.inputs[1:], **case.options))
        return sum(plait.sum(y * noise(*y.shape, seed=9)) for y in results)

    def moved(step):
        for name, parameter in net.parameters().items():
            parameter.value += step * directions[name]
        return float(loss(net))

    gradients = plait.jit(plait.grad(loss), threads=1)(net)
    directions = {name: noise(*g.shape, seed=i) for i, (name, g) in enumerate(gradients.items())}
    slope = sum(np.vdot(np.asarray(g), directions[name]) for name, g in gradients.items())
    assert slope == pytest.approx((moved(1e-6) - moved(-2e-6)) / 2e-6, rel=1e-6, abs=1e-7)


def test_the_padding_row_starts_as_zeros_and_has_no_gradient():
    layer = nn.Embedding(3, 1, padding_idx=-2)
    assert_array_equal(layer([0, 1, 2]) == 0, [[False], [True], [False]])
    assert_array_equal(plait.grad(lambda layer: plait.sum(layer([0, 1, 0, -2])))(layer)["weight"], [[2], [0], [0]])


def test_recurrent_layers_follow_their_equations():
    def gru(x, h, c, w):
        (r, z, n), (s, y, m) = np.split(w[0] @ x + w[2], 3), np.split(w[1] @ h + w[3], 3)
        return (1 - expit(z + y)) * np.tanh(n + expit(r + s) * m) + expit(z + y) * h, c

    def lstm(x, h, c, w):
        i, f, g, o = np.split(w[0] @ x + w[1] @ h + w[2] + w[3], 4)
        c = expit(f) * c + expit(i) * np.tanh(g)
        return expit(o) * np.tanh(c), c

    def elman(x, h, c, w):
        return np.tanh(w[0] @ x + w[1] @ h + w[2] + w[3]), c

    for kind, cell in ((nn.RNN, elman), (nn.GRU, gru), (nn.LSTM, lstm)):
        layer, xs = kind(4, 3, bidirectional=True, batch_first=True, dtype="float64"), noise(2, 5, 4)
        outputs, weights = np.asarray(layer(xs)[0])[1], list(arrays(layer).values())
        for w, order, half in ((weights[:4], range(5), slice(3)), (weights[4:], range(4, -1, -1), slice(3, 6))):
            h = c = np.zeros(3)
            for t in order:
                h, c = cell(xs[1, t], h, c, w)
                assert_allclose(outputs[t, half], h)


def test_attention_follows_its_equations_and_a_blind_query_gives_zeros():
    layer, x = nn.MultiheadAttention(4, 2, bias=False, batch_first=True, dtype="float64"), noise(2, 3, 4)
    padding = np.array([[0, 1, 0], [1, 1, 1]], bool)
    result, weights = layer(x, x, x, padding, is_causal=True)
    inward, outward = arrays(layer).values()
    q, k, v = (x[0] @ inward.T).reshape(3, 3, 2, 2).transpose(1, 2, 0, 3)
    shares = softmax(np.where(np.tri(3) * ~padding[0], q @ k.mT / math.sqrt(2), -np.inf), -1)
    assert_allclose(weights[0], shares.mean(0))
    assert_allclose(result, [np.hstack(shares @ v) @ outward.T, np.zeros((3, 4))])


@pytest.mark.parametrize("masks", [{}, {"is_causal": True}, {"src_key_padding_mask": noise(3, 5) > 0}])
def test_attention_is_one_kernel(masks):
    layer = nn.TransformerEncoderLayer(16, 2, 8, batch_first=True)
    graph = plait.trace(lambda x: layer(x, **masks), x=np.float32(noise(3, 5, 16)))._variants.general.graph
    assert sum(node.op is ATTENTION for node in lower(graph, {}, host()).nodes) == 1


def test_batch_norm_tracks_only_in_training():
    layer, x = nn.BatchNorm1d(1, momentum=0.5, eps=0), np.float32([[1], [5]])
    run = plait.jit(layer, threads=1)
    assert_array_equal(run(x), [[-1], [1]])
    layer.eval()
    assert_allclose(run(x), (x - 1.5) / math.sqrt(4.5), rtol=1e-6)
    assert [x.item() for x in layer.variables().values()] == [1, 0, 1.5, 4.5, 1]


def test_sizes_stay_free():
    net = nn.Sequential(
        nn.Conv1d(2, 4, 3, padding="same", padding_mode="reflect"),
        nn.Upsample(scale_factor=1.5, mode="linear"),
        nn.GroupNorm(2, 4),
        lambda x: x.mT,
        nn.TransformerEncoderLayer(4, 2, 8, batch_first=True),
        recurrent := nn.GRU(4, 3, batch_first=True),
        lambda pair: pair[0].mT,
        nn.AdaptiveAvgPool1d(3),
        nn.Flatten(),
    )
    model = plait.trace(net, x=plait.spec("float32", "n", 2, "t"))
    assert net.training and recurrent.training and model.outputs["output"].shape[1] == 9
    fast, _ = model.compile(threads=1), net.eval()
    for x in map(np.float32, (noise(1, 2, 4), noise(3, 2, 7))):
        assert_allclose(fast.run({"x": x})["output"], net(x), atol=1e-5)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_floats_stay_half(dtype):
    for case in (case for case in LAYERS if len(case.inputs) == 1 and case.inputs[0].dtype.kind == "f"):
        layer = case.make(nn, dtype=dtype) if case.make(nn).variables() else case.make(nn)
        results = optree.tree_leaves(layer(plait.asarray(case.inputs[0], dtype), **case.options))
        assert {y.dtype.name for y in results} == {dtype}, case


@pytest.mark.parametrize(
    "function",
    [
        nn.AdaptiveAvgPool1d(2),
        nn.AvgPool1d(3, divisor_override=3),
        nn.Softplus(beta=10),
        lambda x: nn.scaled_dot_product_attention(x, x, x),
        lambda x: nn.scaled_dot_product_attention(x, x, x, np.ones((2, 2), bool), scale=1),
    ],
)
def test_half_floats_do_not_overflow_on_the_way(function, run):
    result = np.asarray(run(function)(np.full((1, 2, 7), 30000, np.float16)))
    assert result.dtype == np.float16 and (result == 30000).all()


def test_the_number_of_classes_stays_free():
    rows = plait.spec("float32", "n", "classes")
    model = plait.trace(lambda x, y: nn.cross_entropy(x, y, label_smoothing=0.3), x=rows, y=rows)
    assert_allclose(model.run({"x": LOGS[:1], "y": [[1.0, 0, 0]]})["output"], (0.7 + 0.5) * LN2, rtol=1e-6)


def test_an_lstm_takes_its_state_as_a_list_too():
    layer, x, state = nn.LSTM(4, 3), noise(5, 4), (noise(1, 3), noise(1, 3, seed=1))
    assert_array_equal(layer(x, list(state))[0], layer(x, state)[0])


def test_dropout_draws_afresh_in_compiled_code_and_can_be_replayed():
    layer, x = nn.Dropout(0.25), np.ones((100, 99), "f")
    run = plait.jit(lambda x: (layer(x), plait.grad(lambda x: plait.sum(layer(x)))(x)), threads=1)
    plait.random.seed(5)
    draws = [*run(x)]
    state = np.asarray(plait.random.get_state())
    draws += run(x)
    for i, draw in enumerate(map(np.asarray, draws)):
        assert np.unique(draw).tolist() == [0, np.float32(4 / 3)] and abs(draw.mean() - 1) < 0.02
        assert abs(np.corrcoef(draw.ravel(), np.ravel(draws[i - 1]))[0, 1]) < 0.04
    plait.random.set_state(state)
    assert_array_equal(run(x)[0], draws[2])
    plait.random.seed(5)
    assert_array_equal(layer(x), draws[0])
    assert_array_equal(layer.eval()(x), x)
    assert not np.asarray(nn.dropout(x, 1)).any()


@pytest.mark.parametrize(
    ("draw", "deviation", "is_uniform"),
    [
        (nn.init.xavier_uniform, (2 / 1500) ** 0.5, True),
        (lambda shape: nn.init.xavier_normal(shape, 3), 3 * (2 / 1500) ** 0.5, False),
        (nn.init.kaiming_uniform, (2 / 500) ** 0.5, True),
        (lambda shape: nn.init.kaiming_normal(shape, mode="fan_out", nonlinearity="linear"), 1000**-0.5, False),
        (lambda shape: nn.init.normal(shape, 5, 2) - 5, 2, False),
        (lambda shape: nn.init.uniform(shape, 1, 3) - 2, 3**-0.5, True),
        (lambda shape: nn.Conv1d(100, 200, 5).weight, 1500**-0.5, True),
    ],
)
def test_initialisers(draw, deviation, is_uniform):
    plait.random.seed(1)
    first, second = (np.asarray(draw((200, 100, 5))) / deviation for _ in range(2))
    assert abs(first.mean()) < 0.02 and abs(first.std() - 1) < 0.02 and abs((first * second).mean()) < 0.02
    assert (abs(first).max() < 1.74) == is_uniform
    plait.random.seed(1)
    assert_array_equal(np.asarray(draw((200, 100, 5))) / deviation, first)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.cross_entropy(LOGS, [0, 3]), "a class as its label"),
        (lambda: plait.jit(nn.cross_entropy)(LOGS, np.array([0, -1])), "a class as its label"),
        (lambda: plait.jit(nn.Embedding(3, 2))(np.array([3])), "an index within its axis"),
        (lambda: nn.cross_entropy(LOGS, [0]), "one label for each row"),
        (lambda: nn.cross_entropy(LOGS, [0.0, 1.0]), "integer labels, or probabilities"),
        (lambda: nn.cross_entropy(LOGS, [0, 1], [1, 1]), "one weight for each class"),
        (lambda: nn.mse_loss(SIGNS[:, None], SIGNS), "a target with the input's shape"),
        (lambda: nn.l1_loss(SIGNS, SIGNS, reduction="max"), "reduction to be"),
        (lambda: nn.cross_entropy(LOGS, [0, 1], ignore_index=0.5), "an integer"),
        (lambda: nn.cross_entropy(LOGS, [0, 1], label_smoothing=None), "label_smoothing must be a probability"),
        (lambda: nn.huber_loss(SIGNS, SIGNS, delta=None), "delta must be a number"),
        (lambda: nn.Linear(-1, 2), "in_features must be a whole number of at least 0"),
        (lambda: nn.Linear(None, 2), "in_features must be"),
        (lambda: nn.Conv1d(None, 2, 1), "in_channels must be"),
        (lambda: nn.Conv1d(1, 2, 1, padding="full")(ROW), "'same' or 'valid'"),
        (lambda: nn.conv1d(ROW, ROW, groups=0.5), "groups must be"),
        (lambda: nn.GroupNorm(2.0, 4), "num_groups must be"),
        (lambda: nn.GRU(2, 2, 2.0), "num_layers must be"),
        (lambda: nn.LSTM(2, 2, proj_size=2), "below hidden_size"),
        (lambda: nn.TransformerEncoder(nn.Identity(), -1), "num_layers must be"),
        (lambda: nn.TransformerEncoder(2, 2), "modules as its layer"),
        (lambda: nn.avg_pool1d(ROW, 2, divisor_override=0), "divisor_override must be"),
        (lambda: nn.linear(ROW, np.ones((5, 5, 5))), "a matrix or a vector"),
        (lambda: nn.embedding([0], SIGNS), "a weight that is a matrix"),
        (lambda: nn.embedding([0], LOGS, padding_idx=2), "one of its rows"),
        (lambda: nn.Embedding(2, 3, padding_idx=-3), "one of its rows"),
        (lambda: nn.init.constant(2, None), "val must be a number"),
        (lambda: nn.init.normal(2, std=-1), "std must be"),
        (lambda: nn.lora(nn.Linear(2, 2), "weight", alpha="16"), "alpha must be a number"),
        (lambda: nn.Sequential({"forward": nn.ReLU()}), "cannot be called 'forward'"),
        (lambda: nn.Sequential({1: nn.ReLU(), "1": nn.Tanh()}), "cannot be called '1'"),
        (lambda: nn.Sequential(nn.ReLU())[0.0], "an integer"),
        (lambda: nn.Dropout(None), "a probability"),
        (lambda: nn.Linear(2, 2, dtype="int8"), "a float type"),
        (lambda: nn.ReLU(inplace=True), "takes no arguments"),
        (lambda: nn.Sequential(nn.ReLU), "the class ReLU"),
        (lambda: nn.Sequential()[0], "has 0 layers"),
        (lambda: nn.Dropout(2), "a probability"),
        (lambda: nn.Conv2d(3, 4, 1, groups=2), "groups to divide"),
        (lambda: nn.BatchNorm2d(1)(ROW), "rank 4"),
        (lambda: nn.BatchNorm1d(3)(ROW), "one value for each channel"),
        (lambda: nn.BatchNorm1d(4)(SIGNS[None]), "more than one value"),
        (lambda: nn.Upsample(2, 2)(ROW), "either size or scale_factor"),
        (lambda: nn.Upsample(2, mode="bilinear")(ROW), "rank 4 for bilinear"),
        (lambda: nn.LSTM(5, 2)(ROW, np.zeros((1, 1, 2))), r"a state of \[1, 1, 2\] and \[1, 1, 2\]"),
        (lambda: nn.MultiheadAttention(5, 2), "to divide embed_dim"),
        (lambda: nn.MultiheadAttention(5, 1)(ROW, ROW, ROW, np.zeros((2, 1), bool)), "key_padding_mask"),
        (lambda: nn.scaled_dot_product_attention(ROW, ROW, ROW, [[1]]), "booleans or floats"),
        (lambda: plait.jit(lambda x: nn.Linear(4, 1)(x))(SIGNS), "Make the layers first"),
    ],
)
def test_errors(call, message):
    with pytest.raises(plait.Error, match=message):
        np.asarray(call())


@pytest.mark.parametrize("label", [-1, -4, 3])
def test_a_label_that_is_no_class_is_reported_as_it_came(run, label):
    with pytest.raises(plait.OutOfRangeError, match=f"as its label,\n  but got {label} and a class count of 3"):
        np.asarray(run(nn.cross_entropy)(LOGS, np.array([0, label])))
