# Ruff takes the strings of sizes for the names of types.
# ruff: noqa: F722, F821
import functools
from typing import Annotated

import numpy as np
import pytest
from jaxtyping import Float, Float32, Int, Shaped

import plait
from plait import Tensor
from plait.state.module import Module


def ones(*shape):
    return np.ones(shape, np.float32)


def loss(x: Float[Tensor, "batch n"], w: Annotated[Tensor, "n"]) -> Float[Tensor, ""]:
    return plait.sum(x @ w)


TRANSFORMS = {
    "typed": plait.typed,
    "jit": plait.jit,
    "grad": plait.grad,
    "jit of grad": lambda f: plait.jit(plait.grad(f, 1)),
    "grad of jit": lambda f: plait.grad(plait.jit(f)),
    "hessian": plait.hessian,
    "jvp": lambda f: lambda *xs: plait.jvp(f, xs, xs),
    "vjp": lambda f: lambda *xs: plait.vjp(f, *xs),
    "jit of vmap": lambda f: lambda x, w: plait.jit(plait.vmap(f, (0, None)))(x[None], w),
    "trace": lambda f: lambda x, w: plait.trace(f, x=x, w=w),
    "partial": lambda f: lambda x, w: plait.grad(functools.partial(f, x))(w),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_every_transform_checks_the_function_that_it_is_given(transform):
    transform(loss)(ones(2, 3), ones(3))
    with pytest.raises(plait.ShapeError, match=r"needs w to be \[n\],\n.*float32\[4\] and n = 3 from x"):
        transform(loss)(ones(2, 3), ones(4))


def test_the_error_comes_before_the_body_and_names_both_lines():
    def never(x: Float[Tensor, "3"]):
        pytest.fail("the body ran")

    with pytest.raises(plait.ShapeError) as caught:
        plait.jit(never)(ones(4))
    line = caught.tb.tb_lineno
    defined = never.__code__.co_firstlineno
    assert f"never (defined at {__file__}:{defined}) at {__file__}:{line} needs x" in str(caught.value)


def taking(first, second):
    def function(a: first, b: second):
        return "called"

    return plait.typed(function)


@pytest.mark.parametrize(
    ("first", "second", "good", "bad"),
    [
        ("*batch c", "*batch", [(2, 3, 4), (2, 3)], [(2, 3, 4), (2,)]),
        ("*batch c", "*batch", [(4,), ()], [(2, 3, 4), (3, 2)]),
        ("... c", "c ...", [(2, 3, 4), (4, 9)], [(2, 3), (4,)]),
        ("_ _any", "_any", [(2, 3), (7,)], [(2,), (7,)]),
        ("#n", "n", [(1,), (5,)], [(2,), (5,)]),
        ("#3", "", [(1,), ()], [(2,), ()]),
        ("*#batch", "*#batch", [(2, 1), (3,)], [(2, 2), (3,)]),
        ("*#batch", "*batch", [(1, 3), (2, 3)], [(2, 3), (1, 3)]),
        ("2*n+1", "n", [(7,), (3,)], [(6,), (3,)]),
        ("m n", "min(m,n) m//2", [(5, 3), (3, 2)], [(5, 3), (5, 2)]),
        ("rows=2 n", "n", [(2, 3), (3,)], [(3, 3), (3,)]),
    ],
)
@pytest.mark.parametrize("kind", [Float, Annotated])
def test_the_language_of_sizes(kind, first, second, good, bad):
    function = taking(kind[Tensor, first], kind[Tensor, second])
    assert function(*map(np.ones, good)) == "called"
    with pytest.raises(plait.ShapeError):
        function(*map(np.ones, bad))


def test_element_types():
    function = taking(Float32[Tensor, "..."], Int[Tensor, ""] | None)
    assert function(plait.Variable([1.0]), 3) == function(1.0, None) == "called"
    assert taking(Shaped[Tensor, ""], int)(True, "anything") == "called"
    for a, b, message in [(np.ones(1), 3, "a to be Float32"), (1.0, 3.0, "b to be Int"), ("a", 3, "a str")]:
        with pytest.raises(plait.DTypeError, match=message):
            function(a, b)


def test_unions_and_containers():
    vector = Float[Tensor, "n"]
    function = taking(dict[str, vector], list[vector | Float[Tensor, "n n"]])
    assert function({"k": ones(2)}, [ones(2), ones(2, 2)]) == "called"
    with pytest.raises(plait.ShapeError, match=r"(?s)b\[1\] to be Float\[n n\].*n = 2 from a\['k'\]"):
        function({"k": ones(2)}, [ones(2), ones(2, 3)])
    with pytest.raises(plait.DTypeError, match="a to be a dict"):
        function([], [])


def test_results_defaults_and_arguments_in_braces(run):
    @plait.typed
    def halves(
        x: Float[Tensor, "n"], k: int, *rest: Float[Tensor, "n"], mask: Float[Tensor, "n"] = None
    ) -> tuple[Float[Tensor, "{k}"], Float[Tensor, "n-{k}"]]:
        return x[:2], x[2:]

    function = run(halves)
    assert function(ones(5), 2, ones(5), mask=None)[1].shape == (3,)
    with pytest.raises(plait.ShapeError, match=r"the result\[0\]"):
        function(ones(5), 3)
    with pytest.raises(plait.ShapeError, match=r"rest\[1\]"):
        function(ones(5), 2, ones(5), ones(4))


def test_symbolic_sizes_are_checked_in_each_run():
    def first(x: Annotated[Tensor, "n"], y: Annotated[Tensor, "n+1"]):
        return x

    model = plait.trace(first, x=plait.spec("float32", "A"), y=plait.spec("float32", "B"))
    jitted = plait.jit(first)
    for call in (jitted, lambda x, y: model.run({"x": x, "y": y})["output"]):
        assert [call(ones(n), ones(n + 1)).shape for n in (2, 3, 4)] == [(2,), (3,), (4,)]
        with pytest.raises(plait.ShapeError, match="n = 5 from x"):
            call(ones(5), ones(7))


def test_annotations_left_as_text_and_modules(caplog):
    class Layer(Module):
        width = 3

        def forward(self: "Layer", x: "Float[Tensor, 'batch {self.width}']", y: "Lost[Tensor, 'n']" = None):
            return x

    class Typed(Layer):
        forward = plait.typed(Layer.forward)

    for call in (plait.jit(Layer()), Typed(), plait.jit(Typed())):
        assert call(ones(2, 3)).shape == (2, 3)
        with pytest.raises(plait.ShapeError, match="forward"):
            call(ones(2, 4))
    assert "cannot check Lost" in caplog.text


@pytest.mark.parametrize("text", ["a, b", "*a *b", "m+1", "n n/2", "n n+"])
def test_an_annotation_that_makes_no_sense(text):
    with pytest.raises(plait.ArgumentError):
        taking(Annotated[Tensor, text], int)(ones(*[2] * len(text.split())), 0)


def test_an_expression_that_gives_no_whole_number_is_a_plait_error():
    @plait.typed
    def first(x: Annotated[plait.Tensor, "{k}"], k):
        return x

    with pytest.raises(plait.ArgumentError, match="whole arithmetic"):
        first(np.ones(2), 2.0)
