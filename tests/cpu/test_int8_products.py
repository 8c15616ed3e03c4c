"""Products of bytes are exact, and the same on every instruction set."""

import numpy as np
import pytest
from compiling import check, traced

from plait import ops
from plait.backends.cpu.building import lower
from plait.kernel.dots import must_widen
from plait.kernel.target import STANDARD, host, runnable
from plait.lowering.contraction import Dot


def centred(a, b, a_zero, b_zero):
    return (a.astype("int32") - a_zero.astype("int32")) @ (b.astype("int32") - b_zero.astype("int32"))


def codes(dtype, *shape, seed=0):
    return np.asarray(np.random.default_rng(seed).integers(0, 256, shape)).astype(dtype)


def runs_on_bytes(graph, constants):
    bodies = (node.attrs["body"] for node in lower(graph, constants, host()).nodes if "body" in node.attrs)
    return any(node.attrs.get("dot") is Dot.INT8 for body in bodies for node in body.nodes)


@pytest.mark.parametrize("target", runnable())
def test_the_largest_products_do_not_saturate(target):
    a, b = np.full((7, 8), 255, np.uint8), np.tile(np.int8([127, -128]), (8, 20))
    (found,) = check(lambda a, b: a.astype("int32") @ b.astype("int32"), a, b, target=runnable()[target])
    assert found[0, :2].tolist() == [8 * 255 * 127, -8 * 255 * 128]


@pytest.mark.parametrize("target", runnable())
@pytest.mark.parametrize("pair", [(64, 64), (64, 65), (-64, -64), (-64, -65), (127, 1), (127, -128), (-128, -128)])
def test_one_pair_of_known_weights_decides_whether_bytes_are_widened(pair, target):
    a, b = np.full((7, 8), 255, np.uint8), np.ones((8, 40), np.int8)
    b[6:, 37] = pair
    (found,) = check(lambda a: a.astype("int32") @ b.astype("int32"), a, target=runnable()[target])
    assert found[0, 37] == 255 * (6 + sum(pair))
    words = np.ascontiguousarray(b.T).view(np.int32)
    assert must_widen(STANDARD["x86-64-v3"], words) == (abs(sum(pair)) > 128)


@pytest.mark.sweep(one_in=3)
@pytest.mark.parametrize("frozen", [(), (1, 3)])
@pytest.mark.parametrize("types", [("uint8", "int8"), ("int8", "uint8")])
@pytest.mark.parametrize(("a_zero", "b_zero"), [((), ()), ((13, 1), (70,))])
def test_zero_points(types, a_zero, b_zero, frozen):
    arrays = [
        codes(types[0], 2, 13, 37),
        codes(types[1], 37, 70),
        codes(types[0], *a_zero, seed=1),
        codes(types[1], *b_zero, seed=2),
    ]
    assert runs_on_bytes(traced(centred, arrays), {position: arrays[position] for position in frozen})
    for target in runnable().values():
        check(centred, *arrays, frozen=frozen, symbolic=not frozen, target=target)


def test_what_does_not_fit_in_bytes_is_done_in_full():
    arrays = [codes("uint8", 5, 9), codes("int8", 9, 20), codes("uint8", 9), codes("int8")]
    assert not runs_on_bytes(traced(centred, arrays), {})
    check(centred, *arrays)
    check(lambda a, b: a.astype("int32") @ b, arrays[0], codes("int32", 9, 20) * 3, frozen=[1])


@pytest.mark.sweep(one_in=4)
@pytest.mark.parametrize("frozen", [(), (1, 3), (1, 2, 3)])
@pytest.mark.parametrize("types", [("uint8", "int8"), ("int8", "uint8")])
@pytest.mark.parametrize(("channels", "groups"), [(3, 1), (70, 1), (12, 2)])
def test_convolution_with_padding_and_zero_points(channels, groups, types, frozen):
    def convolved(x, w, x_zero, w_zero):
        x, w = (a.astype("int32") - zero.astype("int32") for a, zero in ((x, x_zero), (w, w_zero)))
        return ops.conv(x, w, [ops.Slide(1, 1, 1, 1), ops.Slide(2, 1, 2, 0)], groups)

    arrays = [
        codes(types[0], 2, channels, 5, 9),
        codes(types[1], 20, channels // groups, 3, 3),
        codes(types[0], seed=1),
        codes(types[1], 20, 1, 1, 1),
    ]
    assert runs_on_bytes(traced(convolved, arrays), {position: arrays[position] for position in frozen})
    for target in runnable().values():
        check(convolved, *arrays, frozen=frozen, target=target)
