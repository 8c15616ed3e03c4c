"""Resize, where PyTorch and onnxruntime agree with each other and not with the standard's formulas."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx_helpers import Free, Stored, agrees, floats, ints, noise, one_node, run_node, run_onnxruntime

import plait

NEAREST = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
NEAREST_EXACT = {"nearest_mode": "round_prefer_ceil"}


@pytest.mark.parametrize("image", [np.asarray, Free])
@pytest.mark.parametrize("scales", [np.asarray, Stored])
@pytest.mark.parametrize("attrs", [NEAREST, {"mode": "linear"}])
def test_scales_that_keep_the_shape_give_a_copy(path, image, scales, attrs):
    x = noise(1, 1, 5, 5)
    assert_array_equal(run_node(path, "Resize", image(x), None, scales(floats(1, 1, 1.1, 1.1)), **attrs), x)


@pytest.mark.parametrize(("shape", "scale"), [((5, 20), 1.1), ((3, 3), 1.25), ((3, 4), 1.25)])
def test_only_the_whole_shape_counts(path, shape, scale):
    agrees(path, "Resize", Free(noise(1, 1, *shape)), None, Stored(floats(1, 1, scale, scale)), mode="linear")


def test_upsample_copies_too(path):
    agrees(path, "Upsample", noise(1, 1, 5, 5), Stored(floats(1, 1, 1.1, 1.1)), mode="linear", opset=9)


@pytest.mark.parametrize("given", [np.asarray, Stored])
@pytest.mark.parametrize(
    ("old", "new", "attrs", "place", "source"), [(14, 270, NEAREST, 135, 6), (56, 135, NEAREST_EXACT, 67, 27)]
)
def test_a_tie_that_both_engines_miss(path, given, old, new, attrs, place, source):
    proto, feeds = one_node("Resize", np.arange(old, dtype=np.float32), None, None, given(ints(new)), **attrs)
    got = run_node(path, "Resize", feeds["x0"], None, None, given(ints(new)), **attrs)
    assert got[place] == source
    assert_array_equal(got, run_onnxruntime(proto, feeds)[0])


@pytest.mark.parametrize("by_scales", [False, True])
@pytest.mark.parametrize(
    ("mode", "attrs"),
    [
        ("nearest", NEAREST),
        ("nearest-exact", NEAREST_EXACT),
        ("bilinear", {"mode": "linear"}),
        ("bilinear", {"mode": "linear", "antialias": 1}),
        ("bilinear", {"mode": "linear", "coordinate_transformation_mode": "align_corners"}),
        ("bicubic", {"mode": "cubic"}),
    ],
)
def test_whatever_the_engines_agree_on(mode, attrs, by_scales, olds=(2, 5, 14, 62), news=(3, 5, 33, 97, 270)):
    torch = pytest.importorskip("torch")
    operands = [floats(1, 1, 1, 1)] if by_scales else [None, ints(1, 1, 1, 1)]
    proto, _ = one_node("Resize", Free(noise(1, 1, 2, 3), 2, 3), None, *operands, **attrs)
    model = plait.load(proto)
    options = {"antialias": "antialias" in attrs, "align_corners": "align_corners" in attrs.values() or None}
    for old in olds:
        x = noise(1, 1, 2, old)
        for scale in [1.1, 1.25, 0.6, 1.7, *(new / old for new in news)]:
            size = (2, max(round(old * scale), 1))
            feeds = {"x0": x} | ({"x2": floats(1, 1, 1, scale)} if by_scales else {"x3": ints(1, 1, *size)})
            wanted = {"scale_factor": (1, scale)} if by_scales else {"size": size}
            if int(old * scale):
                first = torch.nn.functional.interpolate(torch.from_numpy(x), mode=mode, **wanted, **options).numpy()
                (second,) = run_onnxruntime(proto, feeds)
                if first.shape == second.shape:
                    agreed = abs(first - second) < 1e-5
                    assert_allclose(model.run(feeds)["y0"][agreed], first[agreed], atol=1e-4, err_msg=f"{old} {scale}")
