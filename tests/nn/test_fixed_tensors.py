"""The front end of a file, which training leaves alone, and the learnt tensors that resemble it."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from onnx import numpy_helper
from onnx_helpers import from_text, noise

import plait
from plait.formats.source.filters import is_fixed_kernel, is_fixed_transform


def mel_bank(bands=80, bins=201, *, slaney=True, in_mels=False):
    """librosa's and Whisper's have unit areas, torchaudio's unit heights, and Kaldi's are straight in mels."""
    hertz = np.linspace(0, 8000, bins)
    mels = np.linspace(0, np.log1p(8000 / 700), bands + 2)
    x, corners = (np.log1p(hertz / 700), mels) if in_mels else (hertz, 700 * np.expm1(mels))
    low, top, high = corners[:-2, None], corners[1:-1, None], corners[2:, None]
    bank = np.maximum(0, np.minimum((x - low) / (top - low), (high - x) / (high - top)))
    return bank * 2 / (high - low) if slaney else bank


def hann(length):
    return np.hanning(length + 1)[:-1]


def waves(length=64, frame=None, window=1, frequencies=None):
    frequencies = np.arange(length // 2 + 1) if frequencies is None else frequencies
    angles = np.float32(2 * np.pi / length) * np.outer(frequencies, np.arange(frame or length)).astype(np.float32)
    return np.cos(angles) * window, -np.sin(angles) * window


def dct(count=13, length=40):
    basis = np.cos(np.pi / length * np.outer(np.arange(count), np.arange(length) + 0.5)) * np.sqrt(2 / length)
    return basis / np.where(np.arange(count) == 0, np.sqrt(2), 1)[:, None]


def constant_q(bins=12, width=256):
    kernels = np.zeros((bins, width))
    for k in range(bins):
        length = round(200 / 2 ** (k / 12))
        start = (width - length) // 2
        kernels[k, start : start + length] = hann(length) * np.cos(107 / length * (np.arange(length) - length // 2))
    return kernels


def sinc_phases(old, new, zeros=6):
    """The kernel of torchaudio's Resample."""
    cutoff = 0.99 * min(old, new)
    reach = int(np.ceil(zeros * old / cutoff))
    t = np.clip((np.arange(-reach, reach + old) / old - np.arange(new)[:, None] / new) * cutoff, -zeros, zeros)
    return (np.sinc(t) * np.cos(t * np.pi / zeros / 2) ** 2 * cutoff / old)[:, None]


WINDOWED = waves(window=hann(64))
TRANSFORMS = {
    "librosa's mels": mel_bank(),
    "torchaudio's mels, some empty": mel_bank(128, slaney=False).T,
    "Kaldi's mels": np.pad(mel_bank(23, 256, slaney=False, in_mels=True), ((0, 0), (0, 1))),
    "mels as a convolution": mel_bank(40, 257)[:, :, None],
    "a few mels": mel_bank(4, 17),
    "cosines": waves()[0],
    "sines": waves()[1].T,
    "nnAudio's sines": WINDOWED[1][:, None],
    "nnAudio's on a logarithmic scale": waves(window=hann(64), frequencies=np.geomspace(1, 30, 20))[0][:, None],
    "stacked": np.concatenate(WINDOWED)[:, None],
    "stacked, sines first, transposed": np.concatenate(WINDOWED[::-1]).T,
    "interleaved": np.stack(WINDOWED, 1).reshape(-1, 64),
    "complex": np.stack(WINDOWED, 2),
    "a short frame": np.concatenate(waves(512, 400, np.hamming(400))),
    "a padded window": waves(512, window=np.pad(hann(320), 96))[0],
    "a long frame": waves(2048, window=hann(2048))[1],
    "an inverse": np.linalg.pinv(np.concatenate(waves()), 1e-5).T * hann(64),
    "DCT": dct().T,
    "liftered DCT": dct() * (1 + 11 * np.sin(np.pi * np.arange(13) / 22))[:, None],
    "constant Q": constant_q()[:, None],
    "Hann": hann(400),
    "Hamming": np.hamming(65)[:-1, None],
    "Povey": np.hanning(400) ** 0.85,
    "padded Blackman": np.pad(np.blackman(33)[:-1], 16),
}
BINOMIAL = np.outer([1, 2, 1], [1, 2, 1]) / 16
KERNELS = {
    "blur": np.tile(BINOMIAL, (5, 1, 1, 1)),
    "box": np.full((3, 1, 2, 2), 0.25),
    "bilinear": np.eye(3)[:, :, None, None] * np.outer([1, 3, 3, 1], [1, 3, 3, 1]) / 16,
    "decimation": sinc_phases(3, 1),
    "interpolation": sinc_phases(1, 2),
    "44.1 to 16 kHz": sinc_phases(441, 160),
    "pre-emphasis": np.array([[[-0.97, 1]]]),
    "framing": np.diag(hann(16))[:, None],
}


@pytest.mark.parametrize("name", [*TRANSFORMS, *KERNELS])
def test_a_formula_is_recognised_until_it_is_trained(name):
    array, is_fixed = (TRANSFORMS[name], is_fixed_transform) if name in TRANSFORMS else (KERNELS[name], is_fixed_kernel)
    for dtype in (np.float64, np.float32, np.float16, ml_dtypes.bfloat16):
        assert is_fixed(array.astype(dtype)), dtype
    assert not is_fixed(np.float32(array + 0.005 * abs(array).max() * noise(*array.shape)))


def test_learnt_tensors_of_similar_looks():
    random = np.random.default_rng(0)
    smooth = np.cumsum(np.cumsum(noise(200, 16), 0), 0)
    arrays = [
        *(np.eye(16), np.ones((16, 16)), np.zeros((16, 16)), np.tri(16), np.ones(16), np.zeros(16), smooth),
        np.outer(noise(16), noise(17)),
        np.maximum(noise(16, 64) - 1.5, 0),
        mel_bank() * (1 + 0.05 * noise(80, 201)),
        (mel_bank(16, 65) > 0) * abs(noise(16, 65)),
        np.concatenate([waves()[0], noise(8, 64)]),
        *(random.standard_normal(shape) for shape in [(4, 4), (5, 4), (2, 4, 4), (8,), (9,)] * 200),
    ]
    assert [i for i, array in enumerate(arrays) if is_fixed_transform(np.float32(array))] == []
    impulse = np.pad(np.ones((4, 1, 1, 1)), ((0, 0), (0, 0), (1, 1), (1, 1)))
    kernels = [impulse, np.ones((4, 1, 3, 3)), np.tile(BINOMIAL, (4, 4, 1, 1)), *random.standard_normal((500, 1, 1, 3))]
    assert not any(is_fixed_kernel(np.float16(kernel)) for kernel in kernels)


def loaded(signature, body, stored):
    proto = from_text(f"g ({signature}) => (y) {{{body}}}")
    proto.graph.initializer.extend(numpy_helper.from_array(np.float32(x), name) for name, x in stored.items())
    return plait.load(proto)


MEAN, DEVIATION = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
POSITIVE = abs(noise(3)) + 1


@pytest.mark.parametrize(
    ("body", "stored", "expected"),
    [
        ("s = Add(x, a) y = Mul(s, c)", {"a": noise(3), "c": POSITIVE}, ""),
        ("s = Sub(x, a) y = Mul(s, c)", {"a": noise(3), "c": POSITIVE}, ""),
        ("s = Add(x, a) y = Div(s, c)", {"a": noise(3), "c": POSITIVE}, ""),
        ("s = Mul(x, a) y = Add(s, c)", {"a": 1 / DEVIATION / 255, "c": -MEAN / DEVIATION}, ""),
        ("y = Add(x, a)", {"a": [-103.939, -116.779, -123.68]}, ""),
        ("y = Mul(x, inv_std)", {"inv_std": POSITIVE}, ""),
        ("s = Mul(x, a) y = Add(s, c)", {"a": POSITIVE, "c": noise(3)}, "ac"),
        ("s = Add(x, bias) y = Mul(s, c)", {"bias": noise(3), "c": POSITIVE}, ["bias", "c"]),
        ("s = Sub(x, a) t = Mul(s, c) y = Add(t, d)", {"a": noise(3), "c": POSITIVE, "d": noise(3)}, "cd"),
        ("h = MatMul(x, m) s = Add(h, a) y = Mul(s, c)", {"m": noise(3, 3), "a": noise(3), "c": POSITIVE}, "mac"),
    ],
)
def test_statistics_of_the_input(body, stored, expected):
    assert loaded("float[n, 3] x", body, stored).parameters().keys() == set(expected)


def test_fit_leaves_the_front_end_alone():
    body = """e = Conv(x, emphasis) s = Conv<strides = [32]>(e, basis) p = Mul(s, s) re, im = Split<axis = 1,
        num_outputs = 2>(p) power = Add(re, im) m = MatMul(mels, power) l = Log(m) c = MatMul(cosines, l)
        y = MatMul(head, c)"""
    fixed = {"emphasis": KERNELS["pre-emphasis"], "basis": TRANSFORMS["stacked"]}
    fixed |= {"mels": mel_bank(8, 33), "cosines": dct(5, 8)}
    model = loaded("float[n, 1, 129] x", body, fixed | {"head": noise(2, 5)})
    assert model.freeze("mels", "c").trainable_parameters().keys() == {"head"}
    batches = plait.data.batches((noise(4, 1, 129),), 4)
    plait.fit(model, lambda net, x: plait.mean(net(x) ** 2), plait.optim.AdamW(0.1), batches, threads=1)
    for name, array in fixed.items():
        assert_array_equal(model.variables()[name].value, np.float32(array))
    assert not np.allclose(model.variables()["head"].value, noise(2, 5))
