"""Tracing does not change what a program means, whatever Python state it reads or changes."""

import logging
import math
import numbers
import os
import random
import threading
import weakref
from collections import ChainMap, deque
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache, partial
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, stats

import plait
from plait import nn

ONE = np.ones(2, np.float32)
FACTOR = 2.0


def values(function, count=4):
    return [float(np.asarray(function(ONE)).flat[0]) for _ in range(count)]


@dataclass
class Config:
    scale: float = 2.0


@dataclass(slots=True)
class Slotted:
    scale: float = 2.0


class Plain:
    scale = 2.0

    def applied(self, x):
        return x * self.scale


class Holder(nn.Module):
    def __init__(self, held, read):
        self.held, self.read = held, read

    def forward(self, x):
        return x * self.read(self.held)


def attribute(kind):
    return kind, lambda held: held.scale, lambda held, value: setattr(held, "scale", value)


def item(make, key):
    return make, lambda held: held[key], lambda held, value: held.__setitem__(key, value)


def local():
    (held := threading.local()).scale = 2.0
    return held


def holding(variable):
    variable.set(2.0)
    return variable


HOLDERS = {
    "dataclass": attribute(Config),
    "slots": attribute(Slotted),
    "object": attribute(Plain),
    "class": attribute(lambda: type("Settings", (), {"scale": 2.0})),
    "namespace": attribute(lambda: SimpleNamespace(scale=2.0)),
    "dict": item(lambda: {"scale": 2.0}, "scale"),
    "list": item(lambda: [2.0], 0),
    "deque": item(lambda: deque([2.0]), 0),
    "array": item(lambda: np.full(3, 2, np.float32), 1),
    "strided array": item(lambda: np.full(6, 2, np.float32)[::2], 1),
    "set": (lambda: {2.0}, max, lambda held, value: (held.clear(), held.add(value))),
    "chain map": item(lambda: ChainMap({"scale": 2.0}), "scale"),
    "thread local": attribute(local),
    "context variable": (lambda: holding(ContextVar("scale")), lambda held: held.get(), ContextVar.set),
    "sparse matrix": (
        lambda: sparse.csr_array([[2.0]]),
        lambda held: float(held.sum()),
        lambda held, value: held.data.fill(value),
    ),
}
WAYS = {
    "closure": lambda held, read: plait.jit(lambda x: x * read(held)),
    "default": lambda held, read: plait.jit(lambda x, held=held: x * read(held)),
    "partial": lambda held, read: plait.jit(partial(lambda held, x: x * read(held), held)),
    "module": lambda held, read: plait.jit(Holder(held, read)),
    "module as an argument": lambda held, read: partial(plait.jit(lambda net, x: net(x)), Holder(held, read)),
    "under transforms": lambda held, read: plait.jit(plait.vmap(plait.grad(Holder(held, read)))),
}


@pytest.mark.sweep(one_in=3, always={"kind": "dataclass"})
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", HOLDERS)
def test_a_change_between_calls_is_seen(kind, way):
    make, read, write = HOLDERS[kind]
    fast = WAYS[way](held := make(), read)
    assert values(fast, 2) == [2, 2]
    for value in (3.0, 4.0, 2.0):
        write(held, value)
        assert values(fast, 2) == [value, value]


def test_globals_closures_methods_and_plain_arguments_are_followed(monkeypatch, compilations):
    offset, plain = plait.asarray(0.0), Plain()
    fast = plait.jit(lambda x, plain: plain.applied(x) * FACTOR + offset)
    for step in range(1, 6):
        monkeypatch.setitem(globals(), "FACTOR", float(step))
        offset = plait.asarray(10.0 * step)
        assert float(fast(ONE, plain)[0]) == 12 * step
    assert compilations() == 2
    plain.scale = 3.0
    assert float(fast(ONE, plain)[0]) == 65
    monkeypatch.setattr(Plain, "applied", lambda self, x: x * 0)
    assert float(fast(ONE, plain)[0]) == 50


def test_which_of_two_equal_lists_is_held_matters():
    first, second = [1.0], [2.0]
    chosen = first
    fast = plait.jit(lambda x: x * (first[0] + second[0]) * chosen[0])
    assert values(fast, 1) == [3]
    chosen = second
    assert values(fast, 1) == [6]


def test_what_the_function_does_not_read_costs_no_trace():
    class Trainer:
        def __init__(self):
            self.history, self.traces, self.data, self.rate = [], [], np.zeros(4), 0.5

        def step(self, x):
            self.traces.append(None)
            return x * self.rate / len(self.data) / self.data.shape[0]

    trainer = Trainer()
    fast = plait.jit(trainer.step)
    for step in range(4):
        trainer.history.append(float(fast(ONE)[0]))
        trainer.data[:] = step
    assert (trainer.history, trainer.traces) == ([1 / 32] * 4, [None])


class Running(nn.Module):
    def __init__(self, first):
        self.h = first

    def forward(self, x):
        self.h = x if self.h is None else self.h + x
        return self.h


@pytest.mark.parametrize("first", [None, 0, 0.0, np.zeros(2, np.float32), plait.zeros(2), plait.Variable(ONE * 0)])
def test_an_attribute_that_is_assigned_advances(first, run):
    net = Running(first)
    assert values(run(net), 3) == [1, 2, 3]
    assert_array_equal(net.h, [3, 3])


def test_such_state_is_compiled_twice_and_survives_a_gradient(compilations):
    net = Running(plait.zeros(2))
    step = plait.jit(plait.grad(lambda x: plait.sum(net(x) ** 2)))
    assert values(step, 5) == [2, 4, 6, 8, 10]
    assert compilations() == 2
    net.h = plait.zeros(2)
    assert values(step, 1) == [2]


def test_state_in_a_closure_a_dict_and_a_tuple_advances(run):
    total, steps, box = plait.zeros(2), 0, {"pair": (plait.zeros(2), 1)}

    def function(x):
        nonlocal total, steps
        total, steps = total + x, steps + 1
        box["pair"] = box["pair"][0] + x, box["pair"][1] * 2
        return total * steps + box["pair"][0] * (100 if steps > 2 else box["pair"][1])

    assert values(run(function)) == [3, 12, 309, 416]
    assert (steps, box["pair"][1], type(steps)) == (4, 16, int)


def test_a_cache_that_grows_is_compiled_for_any_length(compilations):
    state = SimpleNamespace(keys=plait.zeros(2))

    def function(x):
        state.keys = plait.concat([state.keys, x])
        return plait.sum(state.keys)

    assert values(plait.jit(function), 8) == list(range(2, 17, 2))
    assert compilations() == 3


def test_a_list_that_is_appended_to_and_read_is_right_and_says_that_it_is_slow(caplog):
    seen = []

    def function(x):
        seen.append(x * 2)
        return seen[-1] * (len(seen) > 2) + seen[0][:1] * 0

    assert values(plait.jit(function), 16) == [0, 0, *[2] * 14]
    assert_array_equal(seen[5], [2, 2])
    warnings = [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
    assert len(warnings) == 1 and "seen" in warnings[0]


@pytest.mark.parametrize(
    "source",
    [
        lambda: np.random.seed(0) or (lambda: np.random.rand()),
        lambda: random.seed(0) or (lambda: random.random()),
        lambda: np.random.default_rng(0).random,
        lambda: (lambda numbers: lambda: numbers.random())(np.random.default_rng(0)),
        lambda: (lambda numbers: lambda: next(numbers))(iter(range(9))),
    ],
)
def test_pythons_draws_are_made_in_every_call(source):
    draw = source()
    wanted = [draw() for _ in range(3)]
    draw = source()
    assert_allclose(values(plait.jit(lambda x: x * draw()), 3), wanted, rtol=1e-6)
    with pytest.raises(plait.TracingError, match="traces its function once"):
        plait.vmap(lambda x: x * draw())(ONE)


def test_a_failed_call_leaves_python_state_alone():
    net = Running(plait.zeros(2))
    fast = plait.jit(lambda x, i: net(x)[i])
    with pytest.raises(IndexError):
        fast(ONE, np.array(5))
    assert float(fast(ONE, np.array(0))) == 1


REPEATERS = {
    "vmap": lambda f: plait.vmap(f)(ONE),
    "scan": lambda f: plait.scan(lambda c, x: (c, f(x)), 0, ONE)[1],
    "while_loop": lambda f: plait.while_loop(lambda x: x[0] < 2, lambda x: f(x / x), ONE),
    "cond": lambda f: plait.jit(lambda x: plait.cond(x[0] > 0, f, lambda x: x, x))(ONE),
    "trace": lambda f: plait.trace(f, x=ONE).run({"x": ONE})["output"],
}


@pytest.mark.parametrize("operation", REPEATERS)
def test_a_body_that_is_traced_once_may_not_carry_python_state(operation):
    net = Running(first := plait.asarray(1.0))
    with pytest.raises(plait.TracingError, match=r"changes .*h\.\n.*plait\.Variable"):
        REPEATERS[operation](net)
    assert net.h is first


@pytest.mark.parametrize("operation", REPEATERS)
def test_but_it_may_fill_a_cache_and_pass_a_tensor_through_an_attribute(operation):
    class Stashing(nn.Module):
        table = None

        def forward(self, x):
            if self.table is None:
                self.table = np.float32(2)
            self.last = x * self.table
            return self.last

    assert_array_equal(REPEATERS[operation](Stashing()), [2, 2])


def matched(s):
    match s:
        case float():
            return True
    return False


@pytest.mark.parametrize(
    "is_number",
    [
        lambda s: isinstance(s, float),
        lambda s: isinstance(s * 2, numbers.Real),
        lambda s: type(s) is float,
        lambda s: not isinstance(s, plait.Tensor),
        lambda s: not hasattr(s, "shape"),
        lambda s: np.isscalar(s),
        matched,
    ],
)
def test_a_number_that_changes_is_still_a_number(is_number):
    fast = plait.jit(lambda x, s: x * 2 if is_number(s) else x)
    assert [float(fast(ONE, s)[0]) for s in (0.1, 0.2, 0.3)] == [2, 2, 2]


def test_a_size_that_changes_is_still_an_integer():
    fast = plait.jit(lambda x: x * 2 if isinstance(x.shape[0], int) else x)
    assert [float(fast(np.ones(n))[0]) for n in (2, 3, 4)] == [2, 2, 2]


def test_a_question_of_type_about_something_else_leaves_numbers_and_sizes_free(compilations):
    fast = plait.jit(lambda x, s, name: x[1:] * (1 - s) / x.shape[0] if not isinstance(name, int) else x)
    for n in range(3, 8):
        assert_allclose(fast(np.ones(n), n / 10, "a"), [(1 - n / 10) / n] * (n - 1))
    assert compilations() == 2


@pytest.mark.parametrize(
    "formula", [lambda n: n * n * n, lambda n: n << 40, lambda n: n**3, lambda n: -n * 2**40, lambda n: ~n * n * n]
)
def test_integers_never_wrap(formula, run):
    scaled, kept = run(lambda x, n: x * formula(n)), run(lambda n: plait.asarray(formula(n), "int64"))
    for n in (1, 2, 3):
        assert (float(scaled(np.ones(()), n)), int(kept(n))) == (formula(n), formula(n))
    assert float(scaled(np.ones(()), 2**30)) == float(formula(2**30))
    with pytest.raises(plait.DTypeError):
        kept(2**30)


def test_nor_do_sizes_or_narrow_integers(run):
    large, added = run(lambda x: plait.asarray(x.shape[0] * 2**60)), run(lambda x, n: x + n)
    for n in (2, 3, 4):
        assert int(large(np.ones(n))) == n * 2**60
        assert int(added(plait.asarray(1, "int32"), n)) == n + 1
    for mistake in (lambda: large(np.ones(16)), lambda: added(plait.asarray(1, "int32"), 2**32)):
        with pytest.raises(plait.DTypeError):
            mistake()
    with pytest.raises(plait.DTypeError):
        added(plait.asarray(1), 2**64)


def test_a_changing_number_divides_by_zero_as_in_python():
    fast = plait.jit(lambda x, s: x * (1 / s))
    assert [float(fast(ONE, s)[0]) for s in (1.0, 2.0, 4.0)] == [1, 0.5, 0.25]
    with pytest.raises(ZeroDivisionError):
        fast(ONE, 0.0)


def test_a_traced_model_checks_what_python_assumed_of_a_size():
    model = plait.trace(lambda x: x * 2 if x.shape[0] == 1 else x, x=plait.spec("float32", "n"))
    assert_array_equal(model.run({"x": ONE})["output"], ONE)
    with pytest.raises(plait.ShapeError, match="comparison of sizes"):
        model.run({"x": ONE[:1]})


def test_a_large_captured_array_says_what_it_costs(caplog):
    table = np.zeros(1 << 20, np.float32)
    plait.jit(lambda x: x + table[:2])(ONE)
    assert "captured array table" in caplog.text


def test_constants_of_python_are_no_state():
    assert values(plait.jit(lambda x: x * math.pi * np.e), 1) == [pytest.approx(math.pi * math.e)]


def test_fit_follows_what_its_loss_reads():
    settings = SimpleNamespace(weight=1.0)

    def loss(net, x):
        return net(x).sum() * 0 + settings.weight

    def after_epoch(history):
        settings.weight += 1

    history = plait.fit(
        nn.Linear(2, 1), loss, plait.optim.SGD(), [ONE], epochs=3, after_epoch=after_epoch, progress=False
    )
    assert history.epochs["loss"] == [1, 2, 3]


@pytest.mark.parametrize(
    "reader",
    [
        lambda held: (lambda view: lambda x: x * view["scale"])(MappingProxyType(vars(held))),
        lambda held: (lambda link: lambda x: x * link().scale)(weakref.ref(held)),
        lambda held: (lambda link: lambda x: x * link.scale)(weakref.proxy(held)),
        lambda held: (lambda get: lambda x: x * get("scale"))(vars(held).get),
    ],
)
def test_a_change_is_seen_through_a_view(reader):
    fast = plait.jit(reader(held := Config()))
    for held.scale in (2.0, 3.0, 4.0):
        assert values(fast, 1) == [held.scale]


def test_the_environment_is_followed(monkeypatch):
    fast = plait.jit(lambda x: x * float(os.environ["SCALE"]))
    for scale in (2, 3):
        monkeypatch.setenv("SCALE", str(scale))
        assert values(fast, 1) == [scale]


def test_names_that_lists_and_arrays_have_too_hide_nothing():
    class Adder:
        size = 1.0

        def add(self, x):
            return x + self.size

    fast = plait.jit(lambda x: adder.add(x))
    adder = Adder()
    for adder.size in (1.0, 5.0):
        assert values(fast, 1) == [1 + adder.size]


def test_a_running_total_advances_though_it_is_never_read(run):
    totals = SimpleNamespace(steps=0, loss=0.0, rows=[plait.zeros(2)])

    def step(x):
        totals.steps += 1
        totals.loss += x.sum()
        totals.rows[0] += x
        return x

    values(run(step))
    assert (totals.steps, float(totals.loss), totals.rows[0].tolist()) == (4, 8, [4, 4])


def test_a_number_in_a_flag_or_a_string_is_pythons(run):
    state = SimpleNamespace(step=0, is_late=False, name="")

    def step(x):
        state.step = state.step + 1
        state.is_late, state.name = state.step > 2, f"step {state.step}"
        return x * (2 if state.is_late is True else 1)

    assert values(run(step), 5) == [1, 1, 2, 2, 2]
    assert state.is_late is True and state.name == "step 5"


def test_a_distribution_of_scipys_is_drawn_from_in_every_call():
    (normal := stats.norm()).random_state = np.random.default_rng(0)
    assert len(set(values(plait.jit(lambda x: x * float(normal.rvs()))))) == 4


def test_keys_that_are_not_read_cost_no_trace(caplog):
    state = {"scale": 2.0, "history": []}
    fast = plait.jit(lambda x: x * state["scale"])
    with caplog.at_level(logging.DEBUG, "plait.jit"):
        for _ in range(4):
            state["history"].append(values(fast, 1))
    assert sum(record.message.startswith("tracing") for record in caplog.records) == 1


def test_what_another_thread_writes_during_a_trace_stays_written():
    state = {"scale": 2.0, "served": 0}
    serve = threading.Thread(target=state.update, kwargs={"served": 1})

    def function(x):
        serve.start(), serve.join()
        return x * state["scale"]

    assert values(plait.jit(function), 1) == [2]
    assert state["served"] == 1


def test_a_dict_of_tensors_that_is_replaced_is_compiled_twice(compilations):
    state = SimpleNamespace(weights={"w": plait.ones(2)})

    def step(x):
        state.weights = {name: w / 2 for name, w in state.weights.items()}
        return x * state.weights["w"]

    assert values(plait.jit(step)) == [1 / 2, 1 / 4, 1 / 8, 1 / 16]
    assert compilations() == 2


def test_a_checkpoint_that_assigns_to_a_variable_runs_its_python_once(run):
    state, total = SimpleNamespace(scale=1.0), plait.Variable(0.0)

    def block(x):
        state.scale *= 2
        total.value += x.sum()
        return (x * state.scale).sum()

    assert values(run(plait.grad(plait.checkpoint(block)))) == [2, 4, 8, 16]
    assert float(total) == 8


@pytest.mark.parametrize("maxsize", [None, 4])
def test_what_a_cached_function_has_returned_is_followed(maxsize):
    @lru_cache(maxsize)
    def config():
        return Config()

    fast = plait.jit(plait.vmap(lambda x: x * config().scale))
    assert values(fast, 2) == [2, 2]
    config().scale = 3.0
    assert values(fast, 2) == [3, 3]
    assert config.cache_info().misses == 1


def test_a_body_may_not_carry_state_that_already_holds_a_traced_value():
    state = SimpleNamespace(total=None)

    def add(x):
        state.total = state.total + x
        return state.total

    def function(x):
        state.total = x.sum()
        return plait.vmap(add)(x)

    with pytest.raises(plait.TracingError, match=r"changes state\.total"):
        plait.jit(function)(ONE)
