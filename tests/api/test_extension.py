import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import plait
from plait import ops
from plait.testing import check_grads

X = np.array([0.5, 1.0, 2.0])


def test_custom_jvp_serves_every_transform(run):
    @plait.custom_jvp
    def rounded(x, mode):
        return getattr(ops, mode)(x)

    rounded.defjvp(lambda primals, tangents: (rounded(*primals), tangents[0] * primals[0]))
    gradient = plait.grad(lambda x: ops.sum(plait.vmap(lambda x: rounded(x, "floor"))(x)))
    assert_array_equal(run(lambda x: rounded(x, "floor"))(X), [0, 1, 2])
    assert_array_equal(run(gradient)(X), X)
    assert_array_equal(run(plait.jacfwd(gradient))(X), np.eye(3))


def test_custom_vjp_may_be_nonlinear(run):
    clipped = plait.custom_vjp(lambda x, bound: x)
    clipped.defvjp(lambda x, bound: (x, bound), lambda bound, g: (ops.clip(g, -bound, bound), None))
    loss = plait.grad(lambda x: ops.sum(plait.vmap(clipped, (0, None))(x, 1.5) ** 2))
    assert_array_equal(run(loss)(X), [1, 1.5, 1.5])
    with pytest.raises(plait.UnsupportedError, match="reverse mode"):
        np.asarray(run(lambda x: plait.jvp(lambda x: clipped(x, 1.0), (x,), (x,))[1])(X))


def test_a_custom_rule_must_be_given_and_must_see_what_is_differentiated():
    with pytest.raises(plait.ArgumentError, match="defjvp"):
        plait.grad(plait.custom_jvp(ops.exp))(1.0)
    with pytest.raises(plait.UnsupportedError, match="to be an argument"):
        plait.grad(lambda y: plait.custom_jvp(lambda x: x * y)(1.0))(1.0)


def test_an_elementwise_operator_backed_by_numpy(run):
    hypot = plait.elementwise(
        lambda a, b: plait.callback(np.hypot, a, a, b), lambda a, b: a / hypot(a, b), lambda a, b: b / hypot(a, b)
    )
    assert_allclose(run(plait.vmap(hypot, (0, None)))(X, X), np.hypot(X[:, None], X))
    assert_allclose(run(plait.grad(lambda x: ops.sum(hypot(x, 2))))(X), X / np.hypot(X, 2))
    check_grads(hypot, [X, X[:1]])


def test_a_callback_that_fails_raises_its_own_error_and_the_function_lives(run):
    def invert(a):
        return {"inverse": np.linalg.inv(a)}

    function = run(lambda a: plait.callback(invert, {"inverse": a}, a)["inverse"] * 2)
    with pytest.raises(np.linalg.LinAlgError):
        np.asarray(function(np.zeros((2, 2))))
    assert_array_equal(function(np.eye(2)), 2 * np.eye(2))
    with pytest.raises(plait.ShapeError, match=r"to return float64\[3\]"):
        np.asarray(run(lambda x: plait.callback(np.sum, x, x))(X))
    with pytest.raises(plait.UnsupportedError, match="custom_jvp"):
        plait.grad(lambda x: plait.callback(np.sin, x, x))(1.0)


def test_hooks_fire_once_each_time_and_in_order(run, capsys):
    def step(total, x):
        plait.debug.print("x={}", x)
        return total * plait.debug.print_gradient("dx={}", x), None

    gradient = run(plait.grad(lambda xs: plait.scan(step, 1.0, xs)[0]))
    for _ in range(2):
        assert_array_equal(gradient(X), [2, 1, 0.5])
        assert capsys.readouterr().out.split() == ["x=0.5", "x=1.0", "x=2.0", "dx=0.5", "dx=1.0", "dx=2.0"]


def test_observe_sees_each_member_of_a_batch(run):
    seen = []
    run(plait.vmap(lambda x: plait.debug.observe(seen.append, {"twice": 2 * x})))(X)
    assert [item["twice"] for item in seen] == [1, 2, 4]


def test_a_batched_rule_serves_a_model_at_other_sizes_and_types(run):
    steep = plait.elementwise(lambda x: x, lambda x: 3 * x)
    model = plait.trace(plait.vmap(steep), x=plait.spec("float32", "N")).astype("float64")
    gradient = run(plait.grad(lambda x: plait.sum(model(x))))
    assert gradient(np.array([1.0, 2.0])).tolist() == [3, 6]


@pytest.mark.parametrize("rule", [lambda p, t: t[0], lambda p, t: (p[0][:1], t[0][:1])])
def test_a_rule_must_return_a_result_like_the_function_s(run, rule):
    identity = plait.custom_jvp(lambda x: x)
    identity.defjvp(rule)
    with pytest.raises(plait.Error, match="needs a rule that"):
        run(plait.grad(lambda x: plait.sum(identity(x) * x)))(np.ones(2))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("holder", [plait.asarray, plait.Parameter])
def test_a_mask_of_the_least_float_survives_a_narrower_type(dtype, holder):
    least = holder(np.finfo(np.float32).min)
    model = plait.trace(lambda x: plait.exp((1 - x) * least), x=plait.spec("float32", 2)).astype(dtype)
    assert model.run({"x": [1.0, 0.0]})["output"].tolist() == [1, 0]
