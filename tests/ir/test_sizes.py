"""The size algebra is sound against integers, and reaches the normal forms that lowering counts on."""

import itertools
import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import plait
from plait import ops
from plait.ir import sizes
from plait.ir.sizes import Symbol

n, m = Symbol("n"), Symbol("m")
i, j = Symbol("i", n + 1), Symbol("j", 4)
#: Every small assignment that respects the limits, and some large ones.
POINTS = [
    {n: a, m: b, i: c, j: d}
    for a, b, d in itertools.product([0, 1, 2, 7, 100], [0, 1, 5, 33], [0, 3])
    for c in sorted({0, a // 2, a})
]
OPERATIONS = {
    "+": (operator.add, operator.add),
    "-": (operator.sub, operator.sub),
    "*": (operator.mul, operator.mul),
    "max": (sizes.maximum, max),
    "min": (sizes.minimum, min),
    "//": (operator.floordiv, operator.floordiv),
    "%": (operator.mod, operator.mod),
}

leaves = st.sampled_from([n, m, i, j]) | st.integers(-5, 17)
divisors = st.sampled_from([1, 2, 3, 4, 6, 16, -2, -3, ("+", n, 1), ("+", m, 2), ("max", m, 1)])
trees = st.recursive(
    leaves,
    lambda inner: (
        st.tuples(st.sampled_from(["+", "-", "*", "max", "min"]), inner, inner)
        | st.tuples(st.sampled_from(["//", "%"]), inner, divisors)
    ),
    max_leaves=7,
)
quick = settings(derandomize=True, max_examples=150, deadline=None, database=None)


def size_of(tree):
    return OPERATIONS[tree[0]][0](*map(size_of, tree[1:])) if isinstance(tree, tuple) else tree


def number_of(tree, point):
    if isinstance(tree, tuple):
        return OPERATIONS[tree[0]][1](*(number_of(part, point) for part in tree[1:]))
    return point.get(tree, tree)


@quick
@given(trees)
def test_arithmetic_agrees_with_integers(tree):
    size = size_of(tree)
    for point in POINTS:
        assert sizes.substitute(size, point) == number_of(tree, point)


@quick
@given(trees, trees)
def test_substituting_a_size_is_composition(tree, inner):
    inner = ("max", inner, 0)
    size = sizes.substitute(size_of(tree), {m: size_of(inner)})
    for point in POINTS[::3]:
        assert sizes.substitute(size, point) == number_of(tree, point | {m: number_of(inner, point)})


@quick
@given(trees, trees)
def test_comparisons_never_guess(left, right):
    a, b = size_of(left), size_of(right)
    positive, at_most, equal = sizes.never_negative(a), sizes.at_most(a, b), sizes.equal(a, b)
    for point in POINTS:
        x, y = number_of(left, point), number_of(right, point)
        assert x >= 0 or not positive
        assert at_most in (None, x <= y)
        assert equal in (None, x == y)


@quick
@given(trees, trees)
def test_a_solution_solves_its_equation(left, right):
    left = ("+", left, m)
    if solution := sizes.solve(size_of(left), size_of(right), [m]):
        assert solution[0] is m and m not in sizes.symbols_in([solution[1]])
        for point in POINTS:
            solved = point | {m: sizes.substitute(solution[1], point)}
            assert solved[m] >= 0
            assert number_of(left, solved) == number_of(right, solved)


@pytest.mark.parametrize(
    ("size", "normal"),
    [
        ((n + 1) * (n - 1), n * n - 1),
        (n * m - m * n, 0),
        (6 * n // 3, 2 * n),
        ((2 * n + 1) // 2, n),
        (n // 2 // 3, n // 6),
        ((n * m + n) // n, m + 1),
        (n // 4 * 4 + n % 4, n),
        ((4 * n + j) // 4, n),
        ((4 * n + j) % 4, j),
        ((4 * n + j) // 8, n // 2),
        ((m * (n + 1) + i) // (n + 1), m),
        (sizes.maximum(n, 0), n),
        (sizes.minimum(n, n + 1), n),
        (sizes.maximum(n, m), sizes.maximum(m, n)),
        (sizes.maximum(n, m) + sizes.minimum(n, m), n + m),
        (np.int64(2) * n, n + n),
    ],
    ids=str,
)
def test_normal_forms(size, normal):
    assert (size, type(size), hash(size)) == (normal, type(normal), hash(normal))


@pytest.mark.parametrize(
    ("a", "b", "answer"),
    [
        (n // 2, n, True),
        (n % 4, 3, True),
        (n, sizes.ceil_divide(n, 8) * 8, True),
        (sizes.minimum(n, m), n, True),
        (i, n, True),
        (n + 1, n, False),
        (4, j, False),
        (n, m, None),
        (1, n, None),
    ],
    ids=str,
)
def test_what_can_be_proved(a, b, answer):
    assert sizes.at_most(a, b) is answer


def test_solving():
    assert sizes.solve(2 * m, 4 * n + 2, [m]) == (m, 2 * n + 1)
    assert sizes.solve(2 * m, n, [m]) is None
    assert sizes.solve(m + 1, n, [m]) is None


def test_spelling():
    assert [str(size) for size in (2 * n - 1, (n + 1) // 2, sizes.minimum(n, m), -n)] == [
        "2*n - 1",
        "(n + 1)//2",
        "min(m, n)",
        "-n",
    ]


def test_a_size_has_no_truth():
    with pytest.raises(plait.TracingError, match="known only when the graph runs"):
        bool(n)


@pytest.mark.parametrize("step", [1, 2, 3, -1, -2, 2**63 - 1, -(2**63)])
def test_span_is_python_slicing(step):
    bounds = [None, 0, 1, 3, -1, -4, 2**63 - 1, -(2**63), m, -m - 1, m - 2]
    for start, stop in itertools.product(bounds, bounds):
        symbolic = ops.span(n, start, stop, step)
        for length, other in itertools.product([0, 1, 3, 6], [0, 2, 7]):
            point = {n: length, m: other}
            numbers = [None if bound is None else sizes.substitute(bound, point) for bound in (start, stop)]
            for span in (symbolic, ops.span(length, *numbers, step)):
                first, count = (sizes.substitute(size, point) for size in span[:2])
                assert count >= 0
                assert [first + k * span.step for k in range(count)] == [*range(length)][slice(*numbers, step)]


@pytest.mark.parametrize(
    "grow",
    [lambda x: x * x, lambda x: (x + m + j) ** 2, lambda x: x + x // m, lambda x: (x + 1) // Symbol("k")],
    ids=["degree", "terms", "length", "depth"],
)
def test_a_formula_cannot_grow_without_bound(grow):
    size = n
    with pytest.raises(plait.UnsupportedError, match="too long a formula"):
        for _ in range(200):
            size = grow(size)


def test_a_compilation_leaves_no_sizes_behind():
    plait.trace(lambda x: x[::2] * 2, x=plait.spec("float32", "n")).compile()
    assert sizes._prove.cache_info().currsize == sizes._floor_divide.cache_info().currsize == 0
