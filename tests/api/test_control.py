import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import plait
from plait import ops
from plait.backends.cpu.building import lower
from plait.kernel.target import host
from plait.ops.tracing import record
from plait.testing import check_grads

RANDOM = np.random.default_rng(0)


def test_cond_differentiates_both_ways_and_ignores_the_other_branch(run):
    def function(x):
        return plait.cond(x > 0, lambda x: {"y": ops.sqrt(x)}, lambda x: {"y": x * x}, x)["y"]

    for transform in (plait.grad, plait.jacfwd):
        first, second = run(transform(function)), run(transform(plait.grad(function)))
        assert [float(f(np.float32(x))) for x in (4, -3) for f in (first, second)] == [0.25, -1 / 32, -6, 2]


def test_scan_matches_a_python_loop(run):
    w, xs = RANDOM.standard_normal((3, 3)), RANDOM.standard_normal((5, 3))

    def step(w, h, x):
        h = ops.tanh(h @ w + x)
        return h, {"energy": ops.sum(h * h)}

    def scanned(w, xs):
        h, ys = plait.scan(lambda h, x: step(w, h, x), np.zeros(3), xs, reverse=True)
        return ops.sum(h) + ys["energy"] @ np.arange(5.0)

    def unrolled(w, xs):
        h, total = np.zeros(3), 0
        for i in reversed(range(5)):
            h, y = step(w, h, xs[i])
            total = total + i * y["energy"]
        return ops.sum(h) + total

    for transform in (plait.grad, plait.hessian):
        assert_allclose(run(transform(scanned))(w, xs), transform(unrolled)(w, xs), rtol=1e-9)
    check_grads(scanned, [w, xs])


def test_scan_of_any_length_is_one_compilation_more(compilations):
    sums = plait.jit(lambda xs: plait.scan(lambda total, x: (total + x, total), 0.0, xs))
    for length in (2, 3, 4, 9):
        last, before = sums(np.arange(length, dtype=np.float64))
        assert (last.dtype, float(last)) == (np.float64, length * (length - 1) / 2)
        assert_array_equal(before, np.cumsum([0, *range(length - 1)]))
    assert compilations() == 2
    assert sums(np.zeros(0))[1].shape == (0,)


def test_while_loop(run):
    def root(a):
        return plait.while_loop(
            lambda s: abs(s[0] * s[0] - a) > 1e-12, lambda s: ((s[0] + a / s[0]) / 2, s[1] + 1), (a, 0)
        )

    x, turns = run(root)(np.float64(2))
    assert (float(x), int(turns)) == (pytest.approx(2**0.5), 5)
    assert float(run(plait.jacfwd(lambda a: root(a)[0]))(np.float64(4))) == pytest.approx(0.25)
    roots, turns = run(plait.vmap(root))(np.array([1.0, 2.0]))
    assert_allclose(roots, [1, 2**0.5])
    assert_array_equal(turns, [0, 5])
    with pytest.raises(plait.UnsupportedError, match="use scan"):
        run(plait.grad(lambda a: root(a)[0]))(np.float64(4))


def test_loops_and_branches_carry_the_variables_that_they_assign(run):
    evens, turns = plait.Variable(0), plait.Variable(0)

    def count():
        evens.value += 1

    def body(i):
        turns.value += 1
        plait.cond(i % 2 == 0, count, lambda: None)
        return i + 1

    function = run(lambda n: plait.scan(lambda *_: (plait.while_loop(lambda i: i < n, body, 0), None), 0, length=2)[0])
    assert int(function(np.int64(5))) == 5
    assert (int(evens.value), int(turns.value)) == (6, 10)


def test_an_error_inside_a_loop_stops_it(run):
    function = run(lambda table, at: plait.scan(lambda c, i: (c, ops.take(plait.asarray(table), i)), None, at)[1])
    with pytest.raises(IndexError, match="got 7"):
        np.asarray(function(np.arange(3), np.array([0, 7])))
    assert_array_equal(function(np.arange(3), np.array([2, 0])), [2, 0])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: plait.cond(x[0] > 0, lambda: (x, x), lambda: x), "one structure"),
        (lambda x: plait.cond(x[0] > 0, lambda: x, lambda: x > 0), "same element types"),
        (lambda x: plait.cond(x > 0, lambda: x, lambda: x), "one condition"),
        (lambda x: plait.scan(lambda c, _: (c[1:], None), x, x), "the types that it is given"),
        (lambda x: plait.scan(lambda c, _: c, x, x), "a pair"),
        (lambda x: plait.scan(lambda c, _: (c, None), x, (x, x[1:])), "one length"),
        (lambda x: plait.while_loop(lambda c: c, lambda c: c, x), "one boolean"),
    ],
)
def test_errors(function, message):
    with pytest.raises(plait.Error, match=message):
        plait.jit(function)(np.ones(3))


def test_checkpoint_gives_the_same_gradient_by_computing_again(run):
    w, x = RANDOM.standard_normal((8, 8)), RANDOM.standard_normal((4, 8))

    def loss(wrap):
        block = wrap(lambda x: ops.tanh(ops.tanh(x @ w) @ w))
        return plait.grad(lambda x: ops.sum(block(block(x)) ** 2))

    def products(function):
        fused = lower(record(function, [plait.asarray(x).type]), {}, host())
        return sum(
            inner.op.name == "contract"
            for node in fused.nodes
            if "body" in node.attrs
            for inner in node.attrs["body"].nodes
        )

    assert_allclose(run(loss(plait.checkpoint))(x), loss(lambda f: f)(x), rtol=1e-10)
    assert (products(loss(lambda f: f)), products(loss(plait.checkpoint))) == (8, 12)


def test_a_batched_branch_never_sees_the_members_that_do_not_take_it(run):
    table = plait.asarray([1.0, 2.0, 3.0])
    look_up = run(plait.vmap(lambda i: plait.cond(i < 3, lambda: table[i], lambda: 0.0)))
    for indices, expected in (([1, 5], [2, 0]), ([4, 5, 6], [0, 0, 0]), ([], [])):
        assert_array_equal(look_up(np.array(indices, np.int64)), expected)
    root = plait.vmap(lambda x: plait.cond(x > 0, ops.sqrt, lambda x: x, x))
    assert_allclose(run(plait.grad(lambda x: plait.sum(root(x))))(np.array([-1.0, 4.0])), [1, 0.25])


def test_a_batched_loop_takes_no_member_past_its_end(run):
    table = plait.asarray([1.0, 2.0, 3.0])

    def rest(start):
        return plait.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1] + table[c[0]]), (start, 0.0))

    ends, sums = run(plait.vmap(rest))(np.array([0, 2, 7]))
    assert_array_equal(ends, [3, 3, 7])
    assert_array_equal(sums, [6, 3, 0])


def test_a_carried_value_that_does_not_vary_has_no_tangent(run):
    def turn(c, w):
        return c[0] * w + ops.sqrt(c[1]), c[1] + 1

    def scanned(w):
        return plait.scan(lambda c, _: (turn(c, w), None), (1.0, 0.0), length=2)[0][0]

    def looped(w):
        return plait.while_loop(lambda c: c[1] < 2, lambda c: turn(c, w), (1.0, 0.0))[0]

    for function in (scanned, looped):
        assert_allclose(run(plait.jacfwd(function))(2.0), 4)


def test_a_float_returned_for_an_integer_carry_is_not_cut():
    assert plait.scan(lambda c, _: (0.5, None), 0, length=2)[0] == 0.5


def test_a_float_that_starts_a_carry_is_not_cut():
    with pytest.raises(plait.DTypeError):
        plait.scan(lambda carry, x: (x, carry), 0.5, np.int32([1, 2]))


def test_a_checkpoint_may_return_sizes_that_depend_on_data(run):
    def either(x):
        return plait.cond(x[0] > 0, lambda: plait.concat([x, x]), lambda: x * x)

    for inner, expected in ((either, [2, 2]), (lambda x: x[x > 0], [1, 0])):
        gradient = plait.grad(lambda x, inner=inner: plait.sum(plait.checkpoint(inner)(x)))
        assert_array_equal(run(gradient)(np.array([1.0, -2.0])), expected)


def test_a_batch_reports_only_the_branches_and_turns_that_its_members_take(run):
    seen = []

    def doubled(x):
        plait.debug.observe(lambda value: seen.append(value.item()), x)
        return x * 2

    def function(x):
        return plait.while_loop(lambda x: x < 5, doubled, plait.cond(x > 2, doubled, lambda x: x, x))

    assert_array_equal(run(plait.vmap(function))(np.array([2.0, 3.0])), [8, 6])
    assert seen == [3, 2, 4]
