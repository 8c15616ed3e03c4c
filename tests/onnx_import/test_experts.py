"""MoE and QMoE, against onnxruntime's own kernels."""

import numpy as np
import pytest
from microsoft_nodes import F32, case, codes, other
from onnx_helpers import Free, Stored, assert_close, noise, run, run_onnxruntime

import plait

EXPERTS, HIDDEN, INNER = 5, 32, 64
X, LOGITS = Free(noise(2, 3, HIDDEN), 0, 1), Free(noise(6, EXPERTS), 0)
SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1}
GPT_OSS = {**SWIGLU, "activation_alpha": 1.702, "activation_beta": 1.0, "swiglu_limit": 0.7}


def layer(columns, depth):
    return noise(EXPERTS, columns, depth) / 6, noise(EXPERTS, columns)


UP, FUSED, DOWN = layer(INNER, HIDDEN), layer(2 * INNER, HIDDEN), layer(HIDDEN, INNER)


def stored(*arrays):
    return [None if array is None else Stored(array) for array in arrays]


def moe(*weights, x=X, logits=LOGITS, k=2, **attrs):
    return case("MoE", x, logits, *stored(*weights), k=k, **attrs)


def qmoe(bits=4, block=0, zeros=False, shares=None, x=X, **attrs):
    layers, zero_points = [], []
    for columns, depth in ((INNER * (2 if "swiglu_fusion" in attrs else 1), HIDDEN), (HIDDEN, INNER)):
        blocks = (columns, depth // block) if block else (columns,)
        scales = (abs(noise(EXPERTS, *blocks)) / 2**bits / 2).astype(x.array.dtype)
        layers += [codes(EXPERTS, columns, depth * bits // 8), scales, noise(EXPERTS, columns, dtype=scales.dtype)]
        zero_points.append(codes(EXPERTS, *blocks[:-1], -(-blocks[-1] * bits // 8)) if zeros else None)
    operands = x, LOGITS.array.astype(x.array.dtype), *stored(*layers, None, None, None, *zero_points, None), shares
    return case("QMoE", *operands, k=2, expert_weight_bits=bits, **({"block_size": block} if block else {}), **attrs)


@pytest.mark.sweep(one_in=2)
@pytest.mark.parametrize(
    ("proto", "feeds"),
    [
        moe(*UP, *DOWN, k=1),
        moe(UP[0], None, DOWN[0], activation_type="gelu", normalize_routing_weights=1),
        moe(*UP, *DOWN, activation_type="silu", k=EXPERTS),
        moe(*UP, *DOWN, activation_type="identity", logits=np.zeros((6, EXPERTS), F32)),
        moe(*FUSED, *DOWN, **SWIGLU, x=noise(1, HIDDEN), logits=noise(1, EXPERTS)),
        moe(*FUSED, *DOWN, **GPT_OSS),
        qmoe(**GPT_OSS, normalize_routing_weights=1),
        qmoe(8, **SWIGLU),
        qmoe(2, 16, **SWIGLU),
        qmoe(4, 16, zeros=True, **SWIGLU),
        qmoe(4, 32, **SWIGLU),
        qmoe(4, zeros=True, **SWIGLU),
        qmoe(activation_type="silu"),
        qmoe(shares=abs(other(6, EXPERTS)), **SWIGLU),
        qmoe(shares=abs(other(6, EXPERTS)), normalize_routing_weights=1, **SWIGLU),
    ],
)
def test_agrees_with_onnxruntime(proto, feeds):
    assert_close(run("run", proto, feeds), run_onnxruntime(proto, feeds), 1e-4)


def test_float16(path):
    proto, feeds = qmoe(x=Free(X.array.astype(np.float16), 0, 1), **GPT_OSS).values
    assert_close(run(path, proto, feeds), run_onnxruntime(proto, feeds), 1e-2)


def test_forms_that_onnxruntime_runs_only_on_a_gpu_equal_the_interleaved_one():
    expected = run_onnxruntime(*moe(*FUSED, *DOWN, **SWIGLU).values)
    gate, linear = ([x[:, start::2] for x in FUSED] for start in (0, 1))
    halves = [np.concatenate(pair, 1) for pair in zip(gate, linear, strict=True)]
    for form in (
        moe(*halves, *DOWN, activation_type="swiglu", swiglu_fusion=2),
        moe(*gate, *DOWN, *linear, activation_type="swiglu"),
        moe(*gate, *DOWN, *linear, activation_type="silu"),
    ):
        assert_close(run("interpret", *form.values), expected)


def test_the_shapes_that_old_files_declare():
    up, down = (weights.reshape(EXPERTS, weights.shape[2], -1) for weights in (UP[0], DOWN[0]))
    proto, feeds = moe(up, None, down).values
    assert_close(run("interpret", proto, feeds), run_onnxruntime(proto, feeds))


def test_an_expert_sees_only_its_own_tokens():
    """Running every expert and weighting the others by 0 would spread the NaN."""
    up, logits = UP[0].copy(), LOGITS.array.copy()
    up[3], logits[:, 3] = np.nan, -9
    model = plait.load(moe(up, None, DOWN[0]).values[0])
    for tokens in (0, 1, 6):
        (y,) = model.run({"x0": noise(1, tokens, HIDDEN), "x1": logits[:tokens]}).values()
        assert y.shape == (1, tokens, HIDDEN) and np.isfinite(y).all()


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (moe(*UP, *DOWN, k=6), "k = 6"),
        (moe(*UP, *DOWN, use_sparse_mixer=1), "use_sparse_mixer"),
        (moe(*UP, *DOWN, activation_type="geglu"), "geglu"),
        (moe(*UP, *DOWN, activation_type="swiglu"), "swiglu_fusion"),
        (moe(*UP, *DOWN, logits=noise(5, EXPERTS)), "for each token"),
        (moe(*UP, *DOWN, logits=noise(6, 7)), "for each expert"),
        (moe(*FUSED, DOWN[0]), "keep the width"),
        (qmoe(quant_type="fp4"), "quant_type"),
        (qmoe(weights_prepacked=1), "weights_prepacked"),
        (qmoe(fc2_expert_weight_bits=3), "expert_weight_bits"),
    ],
)
def test_bad_input(bad, message):
    with pytest.raises(plait.Error, match=message):
        run("run", *bad.values)
