"""The budget of changed decisions, and which outputs count as decisions."""

import math
from functools import cache

import numpy as np
import pytest
from onnx_helpers import noise

import plait
from plait import nn
from plait.quantization.decisions import Kind, Rule, forecast, wilson_limit
from plait.quantization.judging import Guard
from plait.quantization.outputs import find_rules
from plait.transforms.quantization.layers import Survey

FIRST, LAST, NEW = noise(40, 64) / 6, noise(64, 10) / 8, np.random.default_rng(1).standard_normal((4000, 40), "f")
SAMPLES = {"x": -NEW[:96]}
ROWS = plait.spec("float32", "N", 40)


def quantize(*args, **options):
    return plait.quantize(*args, **options, threads=1)


def logits(x):
    """They share an offset, beside which an error that changes the class is small."""
    return nn.relu(x @ FIRST) @ LAST + 50


@cache
def classifier():
    return plait.trace(logits, x=ROWS)


def changed(small, x):
    before, after = (model.run({"x": x})["output"].argmax(1) for model in (classifier(), small))
    return np.mean(before != after)


def test_the_default_budget_keeps_the_classes_that_the_error_alone_would_lose():
    loose, report = quantize(classifier(), SAMPLES, method="int4", max_changed=math.inf)
    assert report.error < 0.01 and changed(loose, NEW) > 0.08
    assert report.changed == changed(loose, SAMPLES["x"][1::2]) and "with no limit" in str(report)
    small, report = quantize(classifier(), SAMPLES, method="int4")
    (decisions,) = report.decisions
    assert report.changed == changed(small, SAMPLES["x"][1::2]) <= report.max_changed == 0.05
    assert changed(small, NEW) <= 0.05 < decisions.bound and report.nbytes < 0.3 * report.float_nbytes
    assert (decisions.output, decisions.kind, decisions.axis, decisions.count) == ("output", "top class", 1, 48)
    assert f"{decisions.changes} of 48 held-out decisions" in str(report) and "too few samples" in str(report)


def test_many_samples_confirm_the_budget():
    _, report = quantize(classifier(), [{"x": NEW[:2000]}, {"x": NEW[2000:]}], method="int8")
    assert report.changed < report.decisions[0].bound < 0.05 and "too few" not in str(report)


@pytest.mark.parametrize(
    ("options", "limit"),
    [({"max_error": math.inf}, math.inf), ({"metric": lambda a, b: 0}, math.inf), ({"max_error": 0.6}, 0.6)],
)
def test_a_budget_of_the_users_own_loosens_the_limit(options, limit):
    _, report = quantize(classifier(), SAMPLES, method="int4", **options)
    assert [layer.choice for layer in report.layers] == ["int4"] * 2
    assert report.max_changed == limit and report.changed > 0


def test_an_output_can_be_said_to_hold_no_decisions():
    _, report = quantize(classifier(), SAMPLES, method="int4", classes={"output": None})
    assert [layer.choice for layer in report.layers] == ["int4"] * 2
    assert report.changed is None and not report.decisions and "not counted" in str(report)


def close_calls(gap):
    """On these samples the second class wins, but its weight rounds to that of the first."""
    weight = np.zeros((16, 2), np.float32)
    weight[:2] = [[127, 127], [1, 1 + gap]]
    model = plait.trace(lambda x: x @ weight, x=plait.spec("float32", "N", 16))
    return model, {"x": np.eye(16, dtype=np.float32)[[1] * 4] * 2}


def test_weights_keep_16_bits_where_no_codes_keep_the_decisions():
    _, report = quantize(*close_calls(0.01))
    assert [layer.choice for layer in report.layers] == ["float16"] and report.changed == 0


def test_a_limit_that_cannot_be_met_is_refused():
    with pytest.raises(plait.ArgumentError, match=r'(?s)max_changed=0.05 cannot be met.*2 of 2.*"output": None'):
        quantize(*close_calls(1e-5))


def test_the_held_out_samples_can_reject_what_the_forecast_passes():
    """Only they hold the close decisions, which lie in a feature that is zero in all others."""
    first, last = np.eye(40, dtype=np.float32), noise(40, 2)
    last[:2] = [[0.3, 0.3001], [8, 8]]
    x = NEW[:16].copy()
    x[:, 0] = 0
    x[1::2] = first[0]
    model = plait.trace(lambda x: (x @ first) @ last + np.float32([1e-5, 0]), x=ROWS)
    small, report = quantize(model, {"x": x}, method="int8")
    assert [layer.choice for layer in report.layers] == ["int8", "float"]
    np.testing.assert_array_equal(*(m.run({"x": x})["output"].argmax(1) for m in (small, model)))


def rule_of(function, shape=(6, 40), name="y", **classes):
    model = plait.trace(function, x=plait.spec("float32", "N", *shape[1:]), outputs=[name])
    general = model._variants.for_all_inputs()
    results = [list(model.interpret({"x": noise(*shape)}).values())]
    return find_rules(Survey(general.graph, []), [name], results, classes).get(name)


def hidden(x):
    return x @ FIRST


def pixels(x, channels=5):
    return nn.conv2d(x, noise(channels, 3, 3, 3), padding=1)


PICTURES, TOKENS, SOUND = (2, 3, 5, 5), (2, 10, 40), (2, 3, 50)
TOP, THRESHOLD, LABEL = Kind.TOP_CLASS, Kind.THRESHOLD, Rule(Kind.LABEL)
RULES = {
    "logits": (logits, (6, 40), Rule(TOP, 1)),
    "probabilities": (lambda x: nn.softmax(logits(x), -1), (6, 40), Rule(TOP, 1, True)),
    "log-probabilities": (lambda x: nn.log_softmax(logits(x), -1), (6, 40), Rule(TOP, 1)),
    "capped logits": (lambda x: 30 * plait.tanh(hidden(x) / 30), (6, 40), Rule(TOP, 1)),
    "small logits": (lambda x: hidden(x) / 100 + 0.5, (6, 40), Rule(TOP, 1)),
    "tokens": (logits, TOKENS, Rule(TOP, 2)),
    "last token": (lambda x: logits(x)[:, -1], TOKENS, Rule(TOP, 1)),
    "pixels": (pixels, PICTURES, Rule(TOP, 1)),
    "resized pixels": (lambda x: nn.interpolate(pixels(x), scale_factor=2, mode="bilinear"), PICTURES, Rule(TOP, 1)),
    "pixel probabilities": (lambda x: nn.softmax(pixels(x), 1), PICTURES, Rule(TOP, 1, True)),
    "channels last": (lambda x: plait.moveaxis(pixels(x, 7), 1, -1), PICTURES, Rule(TOP, 3)),
    "pooled pixels": (lambda x: plait.mean(pixels(x), (2, 3)), PICTURES, Rule(TOP, 1)),
    "mask": (lambda x: pixels(x, 1), PICTURES, Rule(THRESHOLD)),
    "one logit": (lambda x: x @ FIRST[:, 0], (6, 40), Rule(THRESHOLD)),
    "one sigmoid": (lambda x: nn.sigmoid(x @ FIRST[:, :1]), (6, 40), Rule(THRESHOLD, None, True)),
    "many sigmoids": (lambda x: nn.sigmoid(hidden(x)), (6, 40), Rule(THRESHOLD, 1, True)),
    "branch": (lambda x: plait.cond(x[0, 0] > 0, logits, lambda x: -logits(x), x), (6, 40), Rule(TOP, 1)),
    "argmax": (lambda x: plait.argmax(logits(x), axis=1), (6, 40), LABEL),
    "comparison": (lambda x: hidden(x) > 0, (6, 40), LABEL),
    "rounded floats": (lambda x: (hidden(x) * 100).astype("int16"), (6, 40), None),
    "layer norm": (lambda x: nn.layer_norm(hidden(x), 64), TOKENS, None),
    "rms norm": (lambda x: nn.rms_norm(hidden(x), 64), TOKENS, None),
    "unit length": (lambda x: hidden(x) / plait.linalg.vector_norm(hidden(x), axis=1, keepdims=True), (6, 40), None),
    "tanh": (lambda x: plait.tanh(hidden(x)), (6, 40), None),
    "residual": (lambda x: x + pixels(x, 3), PICTURES, None),
    "waveform": (lambda x: nn.conv1d(x, noise(1, 3, 3)), SOUND, None),
    "frames of a waveform": (lambda x: plait.reshape(hidden(x), (-1, 640)), TOKENS, None),
}


@pytest.mark.parametrize(("function", "shape", "rule"), RULES.values(), ids=RULES)
def test_what_counts_as_a_decision(function, shape, rule):
    assert rule_of(function, shape) == rule


def test_names_and_the_users_word_settle_what_the_graph_cannot():
    def start(x):
        return logits(x)[..., 0][:, :7]

    assert rule_of(hidden, name="text_embeds") is None and rule_of(hidden, name="hidden_logits") == Rule(TOP, 1)
    assert rule_of(start, TOKENS) is None and rule_of(start, TOKENS, "start_logits") == Rule(TOP, 1)
    assert rule_of(logits, TOKENS, y=-2) == Rule(TOP, 1) and rule_of(logits, y=None) is None
    assert rule_of(lambda x: nn.conv1d(x, noise(1, 3, 3)), SOUND, y=1) == Rule(THRESHOLD, 1)


@pytest.mark.parametrize(
    ("rule", "before", "after", "changes", "margins"),
    [
        (Rule(TOP, 0), [[3, 0], [1, 2], [0, 1]], [[3, 0], [1, 2], [4, 1]], 1, [-1, 1]),
        (Rule(TOP, 1, True), [[0.8, 0.2]], [[0.2, 0.8]], 1, [-math.log(4)]),
        (Rule(THRESHOLD), [1, -2, 3], [-1, -1, 2], 1, [-1, 1, 2]),
        (Rule(THRESHOLD, 1, True), [[0.9, 0.1, 0.9]], [[0.2, 0.8, 0.9]], 1, [-math.log(4)]),
        (LABEL, [3, 4, 5], [3, 0, 0], 2, [1, -1, -1]),
        (Rule(TOP, 0), [1, 2, 3], [1, 2], 1, [-math.inf]),
        (Rule(TOP, 0), [1, 2, 3], [], 1, [-math.inf]),
        (LABEL, [3, 4], [3], 2, [-math.inf] * 2),
    ],
)
def test_changes_and_margins(rule, before, after, changes, margins):
    choices = rule.choices(np.array(before))
    assert rule.changes(np.array(after), choices) == changes
    assert rule.margins(np.array(after), choices) == pytest.approx(margins)


def test_the_forecast_is_steadier_than_a_count():
    generator, rule = np.random.default_rng(0), Rule(TOP, 1)
    before = generator.standard_normal((200, 48, 10))
    after = before + 0.03 * generator.standard_normal(before.shape)
    counts = np.mean(before.argmax(2) != after.argmax(2), 1)
    decided = list(map(rule.decide, before))
    forecasts = [forecast(rule, [x.margins], [rule.margins(y, x.choices)]) for x, y in zip(decided, after, strict=True)]
    assert np.mean(forecasts) == pytest.approx(counts.mean(), rel=0.2) and np.std(forecasts) < 0.6 * counts.std()


def test_the_bound_counts_inputs_and_widens_with_each_test():
    assert [wilson_limit(81 / 263, 263, z) for z in (-1.96, 1.96)] == pytest.approx([0.2553, 0.3662], abs=1e-4)
    results = [[noise(4, 5, 30, 30)]] * 12
    guard = Guard({"y": Rule(TOP, 1)}, ["y"], results, results)
    (first,), (second,) = guard.test(results), guard.test(results)
    assert (first.count, first.changes) == (48 * 900, 0)
    assert second.bound > first.bound == pytest.approx(1 - 0.025 ** (1 / 48), abs=1e-3)


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"max_changed": -1}, plait.ArgumentError, "max_changed must be a number"),
        ({"max_changed": "1%"}, plait.ArgumentError, "max_changed must be a number"),
        ({"classes": 1}, plait.DTypeError, "classes must be a dict"),
        ({"classes": {"y": 1}}, plait.ArgumentError, 'outputs are "output"'),
        ({"classes": {"output": 2}}, plait.ArgumentError, "needs an axis or None"),
        ({"classes": {"output": True}}, plait.ArgumentError, "needs an axis or None"),
    ],
)
def test_bad_requests(options, kind, message):
    with pytest.raises(kind, match=message):
        quantize(classifier(), SAMPLES, **options)
