"""Combinations of attributes and opsets, on free sizes, against onnxruntime."""

import numpy as np
import pytest
from onnx_helpers import Free, Stored, agrees, assert_close, floats, ints, noise, run_node


def case(op_type, *operands, **options):
    name = " ".join([op_type, *(f"{key}={value}" for key, value in options.items())])
    return pytest.param(op_type, operands, options, id=name)


def picture(*shape):
    """Everything is free but the channels."""
    return Free(noise(*shape), 0, *range(2, len(shape)))


def weights(*shape):
    return Stored(noise(*shape))


def codes(dtype, *shape):
    return (noise(*shape) * 50).astype(np.int64).astype(dtype)


def scalar(value, dtype=np.float32):
    return Stored(np.array(value, dtype))


def resize(*, scales=None, sizes=None, roi=None, transform="half_pixel", **options):
    return case("Resize", IMAGE, roi, scales, sizes, coordinate_transformation_mode=transform, **options)


LINE, IMAGE, VOLUME = picture(2, 4, 11), picture(2, 4, 7, 9), picture(2, 4, 5, 6, 4)
CUBE, MATRIX = Free(noise(3, 4, 5)), Free(noise(4, 6))
POSITIVE = Free(np.abs(noise(3, 4, 5)) + 0.5)
HEADS = Free(noise(2, 4, 3, 8), 0, 2)
STEPS, LENGTHS = Free(noise(5, 2, 4), 0, 1), Free(np.int32([3, 5]))
BOXES = Free(floats([0, 1, 6, 5], [-2, 2.5, 3, 9], [4, 4, 4.5, 4.5]), 0)

# fmt: off
WINDOWS = [
    case("Conv", LINE, weights(6, 2, 3), weights(6), group=2, strides=[2], dilations=[2], pads=[3, 1]),
    case("Conv", IMAGE, noise(5, 4, 2, 3), auto_pad="SAME_LOWER", strides=[2, 1], opset=7),
    case("Conv", VOLUME, weights(4, 1, 3, 2, 2), group=4, auto_pad="SAME_UPPER", strides=[2, 2, 1]),
    case("ConvTranspose", LINE, weights(4, 3, 4), weights(6), group=2, strides=[3], dilations=[2],
         pads=[2, 1]),
    case("ConvTranspose", IMAGE, weights(4, 3, 3, 3), strides=[2, 2], output_padding=[1, 0],
         pads=[1, 0, 1, 2]),
    case("ConvTranspose", IMAGE, weights(4, 3, 3, 3), strides=[2, 2], output_shape=[14, 20]),
    case("ConvTranspose", VOLUME, weights(4, 2, 3, 2, 3), strides=[2, 1, 2], auto_pad="SAME_UPPER"),
    case("MaxPool", IMAGE, kernel_shape=[3, 2], strides=[2, 3], pads=[1, 0, 0, 1], ceil_mode=1, outputs=2),
    case("MaxPool", VOLUME, kernel_shape=[2, 2, 2], dilations=[2, 1, 1], storage_order=1, outputs=2),
    case("MaxPool", LINE, kernel_shape=[4], strides=[2], auto_pad="SAME_LOWER", opset=7),
    case("AveragePool", IMAGE, kernel_shape=[3, 3], strides=[2, 2], pads=[1, 2, 0, 1], ceil_mode=1),
    case("AveragePool", LINE, kernel_shape=[3], strides=[3], pads=[1, 1], ceil_mode=1, count_include_pad=1),
    case("AveragePool", VOLUME, kernel_shape=[2, 3, 2], dilations=[2, 1, 1], auto_pad="VALID"),
    case("LpPool", IMAGE, kernel_shape=[2, 3], p=3, pads=[1, 0, 0, 1]),
    case("GlobalAveragePool", VOLUME), case("GlobalMaxPool", LINE), case("GlobalLpPool", IMAGE, p=1),
    case("Col2Im", Free(noise(2, 12, 12), 0), Stored([5, 6]), Stored([2, 3]),
         strides=[1, 2], pads=[1, 1, 0, 1], dilations=[2, 1]),
    case("DepthToSpace", IMAGE, blocksize=2, mode="CRD"),
    case("SpaceToDepth", picture(2, 3, 4, 6), blocksize=2),
]
SAMPLING = [
    resize(scales=Stored(floats(1, 1, 2, 3))),
    resize(scales=Stored(floats(1, 1, 0.6, 1.7)), nearest_mode="ceil", transform="asymmetric"),
    resize(sizes=ints(2, 4, 10, 4), nearest_mode="round_prefer_ceil", transform="align_corners"),
    resize(sizes=Stored([2, 4, 3, 13]), nearest_mode="floor", transform="tf_half_pixel_for_nn", opset=13),
    resize(scales=floats(1, 1, 1.3, 0.7), mode="linear", transform="half_pixel_symmetric"),
    resize(sizes=Stored([2, 4, 1, 12]), mode="linear", transform="pytorch_half_pixel"),
    resize(scales=Stored(floats(1.5, 0.75)), axes=[3, 2], mode="cubic", exclude_outside=1,
         cubic_coeff_a=-0.5),
    resize(sizes=Stored([2, 4, 3, 4]), mode="cubic", antialias=1),
    resize(scales=Stored(floats(1, 1, 0.5, 0.25)), mode="linear", antialias=1),
    resize(sizes=ints(5, 5), axes=[2, 3], mode="linear", keep_aspect_ratio_policy="not_larger"),
    resize(sizes=Stored([12, 11]), axes=[2, 3], mode="linear", keep_aspect_ratio_policy="not_smaller"),
    resize(sizes=Stored([2, 4, 5, 6]), roi=floats(0, 0, -0.2, 0.1, 1, 1, 0.7, 1.3), mode="linear",
           transform="tf_crop_and_resize", extrapolation_value=9.0),
    case("Resize", IMAGE, floats(1, 1, 0.6, 1.5), opset=10),
    case("Upsample", IMAGE, scales=[1.0, 1.0, 2.0, 1.5], mode="linear", opset=7),
    case("GridSample", IMAGE, picture(2, 3, 5, 2), mode="bicubic", padding_mode="reflection", opset=16),
    case("GridSample", VOLUME, Free(noise(2, 3, 2, 2, 3), 0, 1), align_corners=1, opset=20),
    case("GridSample", IMAGE, picture(2, 3, 5, 2), mode="nearest", padding_mode="border", opset=20),
    case("RoiAlign", IMAGE, BOXES, Free(ints(1, 0, 1)), output_height=2, output_width=3),
    case("RoiAlign", IMAGE, BOXES, Free(ints(1, 0, 1)), mode="max", sampling_ratio=2, spatial_scale=0.5,
         opset=10),
    case("DeformConv", IMAGE, weights(6, 2, 2, 3), picture(2, 24, 6, 4), weights(6), picture(2, 12, 6, 4),
         group=2, offset_group=2, strides=[1, 2], opset=19),
]
MOVING = [
    *(case("Pad", MATRIX, ints(2, -1, 3, 2), np.float32(3), mode=m)
      for m in ("constant", "reflect", "edge", "wrap")),
    case("Pad", CUBE, Stored([1, 2]), None, Stored([-2]), mode="reflect"),
    case("Pad", MATRIX, pads=[1, 0, -1, 2], value=1.5, opset=7),
    case("Slice", CUBE, ints(-1, 1), ints(-9, 99), Stored([2, -3]), Stored([-2, 1])),
    case("Slice", CUBE, starts=[1, -3], ends=[2**62, -1], opset=9),
    case("Split", CUBE, axis=-1, num_outputs=3, outputs=3),
    case("Split", CUBE, ints(1, 0, 3), axis=1, outputs=3),
    case("Split", MATRIX, outputs=2, opset=7), case("Concat", CUBE, CUBE, axis=-2),
    case("Reshape", CUBE, ints(0, -1, 2)), case("Flatten", CUBE, axis=-1), case("Transpose", CUBE),
    case("Squeeze", Free(noise(3, 1, 2), 0, 1)), case("Unsqueeze", CUBE, ints(-1, 1)),
    case("Expand", Free(noise(1, 3, 4), 0, 1), ints(2, 5, 1, 4)), case("Tile", MATRIX, ints(2, 3)),
    case("Shape", CUBE, start=-2), case("Size", CUBE),
    case("Gather", CUBE, Free(ints([0, -1], [2, 2])), axis=1),
    case("GatherElements", MATRIX, Free(ints([0, -1], [5, 2])), axis=1),
    case("GatherND", CUBE, Free(ints([[1, -1]], [[0, 2]], [[3, 3]]), 0), batch_dims=1),
    case("NonZero", Free(noise(3, 4) > 0)), case("Compress", MATRIX, Free(noise(5) > 0), axis=1),
    case("Range", *ints(9, -4, -3)), case("Range", *floats(0.5, 2, 0.4)),
    case("ConstantOfShape", ints(2, 0, 3)), case("EyeLike", MATRIX, k=-1, dtype=7),
    case("OneHot", Free(ints([0, -1], [7, 2])), np.int64(4), floats(2, 5), axis=1),
    case("Trilu", CUBE, np.int64(1), upper=0), case("CenterCropPad", CUBE, ints(7, 2), axes=[1, 2]),
    case("ReverseSequence", CUBE, Free(ints(4, 1, 3)), batch_axis=0, time_axis=1),
]
ARITHMETIC = [
    *(case(f"Reduce{name}", POSITIVE, ints(-1, 0), keepdims=0)
      for name in ("Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "LogSum", "LogSumExp", "SumSquare")),
    case("ReduceL2", CUBE, axes=[1], opset=11),
    case("ArgMax", Free(noise(4, 9).round()), axis=1, select_last_index=1),
    case("Pow", POSITIVE, ints(-2, -1, 0, 1, 2)), case("Mod", Free(ints(7, -7, 7, -7)), ints(3, 3, -3, -3)),
    case("Clip", CUBE, min=-0.5, opset=7), case("Clip", CUBE, None, np.float32(0.5)),
    case("Mean", CUBE, noise(5), CUBE),
    case("Where", Free(noise(4, 1) > 0), CUBE, noise(5)), case("GreaterOrEqual", CUBE, noise(4, 1)),
    case("Xor", Free(noise(4, 5) > 0), noise(5) > 0),
    case("IsInf", floats(np.inf, -np.inf, 1), detect_positive=0),
    case("Selu", CUBE, alpha=2.0, gamma=3.0), case("Celu", CUBE, alpha=2.0), case("HardSwish", CUBE),
    case("PRelu", CUBE, weights(4, 1)), case("Gelu", CUBE, approximate="tanh"),
    case("Hardmax", CUBE, opset=11),
    case("Gemm", MATRIX, weights(3, 4), weights(1, 3), transA=1, transB=1, alpha=0.5, beta=2.0),
    *(case("Einsum", *(Free(noise(*shape)) for shape in shapes), equation=equation) for equation, *shapes in [
        ("bij, bkj -> kbi", (2, 3, 4), (2, 5, 4)), ("...ii,...->...i", (2, 3, 3), (2,)),
        ("ab,bc,cd", (2, 3), (3, 4), (4, 5)), ("ij,k->ki", (2, 3), (4,))]),
    case("DFT", Free(noise(2, 6, 3, 2), 0, 1), np.int64(8), inverse=1, opset=17),
    case("STFT", Free(noise(2, 30, 1)), scalar(5, np.int64), weights(8), opset=17),
]
LAYERS = [
    case("BatchNormalization", IMAGE, weights(4), weights(4), weights(4), Stored(floats(1, 2, 3, 4)),
         opset=9),
    case("BatchNormalization", IMAGE, noise(4), noise(4), noise(4), floats(1, 2, 3, 4), training_mode=1,
         outputs=3),
    case("LayerNormalization", CUBE, weights(4, 5), weights(5), axis=1, epsilon=0.1, outputs=3),
    case("SimplifiedLayerNormalization", CUBE, weights(5), axis=-1, epsilon=0.1),
    case("InstanceNormalization", LINE, weights(4), noise(4)),
    case("GroupNormalization", IMAGE, weights(4), noise(4), num_groups=2),
    case("LRN", IMAGE, size=3, alpha=0.5), case("LpNormalization", CUBE, axis=1, p=1),
    case("SoftmaxCrossEntropyLoss", MATRIX, Free(ints(5, -7, 0, 2)), floats(1, 2, 3, 4, 5, 6),
         ignore_index=-7),
    case("Attention", HEADS, *[Free(noise(2, 2, 3, 8), 0, 2)] * 2, None, *[Free(noise(2, 2, 5, 8), 0, 2)] * 2,
         is_causal=1, softcap=2.0, outputs=3, opset=23),
    case("Attention", *[Free(noise(2, 3, 8), 0, 1)] * 3, Free(noise(3, 3)), q_num_heads=2, kv_num_heads=2,
         opset=23),
    case("RotaryEmbedding", HEADS, weights(9, 2), weights(9, 2), Free(ints([0, 1, 8], [3, 2, 1])),
         interleaved=1, rotary_embedding_dim=4, opset=23),
]
ORDERED = [
    case("ScatterElements", MATRIX, Free(ints([0, -1], [2, 2])), Free(noise(2, 2)), axis=1, reduction="add"),
    case("ScatterND", CUBE, Free(ints([0, -1], [2, 2]), 0), Free(noise(2, 5)), reduction="max"),
    case("CumSum", CUBE, np.int64(-2), exclusive=1, reverse=1),
    case("TopK", Free(noise(4, 9).round()), ints(3), outputs=2),
    case("RNN", STEPS, weights(1, 3, 4), weights(1, 3, 3), direction="reverse", hidden_size=3, outputs=2,
         activations=["LeakyRelu"], activation_alpha=[0.3]),
    *(case("GRU", STEPS, weights(2, 9, 4), weights(2, 9, 3), weights(2, 18), LENGTHS, hidden_size=3, clip=0.5,
           direction="bidirectional", linear_before_reset=linear, outputs=2) for linear in (0, 1)),
    case("LSTM", STEPS, weights(2, 12, 4), weights(2, 12, 3), weights(2, 24), LENGTHS, noise(2, 2, 3), None,
         weights(2, 9), hidden_size=3, direction="bidirectional", outputs=3),
    case("LSTM", STEPS, weights(1, 12, 4), weights(1, 12, 3), hidden_size=3, clip=0.5, input_forget=1,
         activations=["HardSigmoid", "Softsign", "ScaledTanh"], activation_alpha=[0.3, 2.0],
         activation_beta=[0.4, 0.7], outputs=3),
]
QUANTISED = [
    case("QuantizeLinear", CUBE, floats(0.1, 0.01, 0.5, 1), np.int8([0, 5, -3, 100])),
    case("DequantizeLinear", codes(np.int8, 3, 5), noise(3, 3), codes(np.int8, 3, 3), block_size=2),
    case("DynamicQuantizeLinear", CUBE, outputs=3),
    case("MatMulInteger", Free(codes(np.uint8, 2, 3, 9)), Stored(codes(np.uint8, 9, 4)),
         np.uint8(7), np.uint8([1, 2, 3, 200])),
    case("ConvInteger", Free(codes(np.uint8, 2, 2, 5, 6), 0, 2), Stored(codes(np.uint8, 3, 2, 2, 2)),
         np.uint8(100), np.uint8(3), pads=[1, 0, 1, 1]),
    case("QLinearConv", Free(codes(np.uint8, 2, 2, 6), 0, 2), scalar(0.25), scalar(100, np.uint8),
         Stored(codes(np.uint8, 2, 2, 3)), Stored(floats(0.5, 0.25)), Stored(np.uint8([128, 128])),
         scalar(64), scalar(120, np.uint8), Stored(np.int32([500, -900])), pads=[1, 1]),
]
# fmt: on


@pytest.mark.sweep(one_in=4, always={"path": "interpret"})
@pytest.mark.parametrize(
    ("op_type", "operands", "options"), [*WINDOWS, *SAMPLING, *MOVING, *ARITHMETIC, *LAYERS, *ORDERED, *QUANTISED]
)
def test_agrees_with_onnxruntime(path, op_type, operands, options):
    agrees(path, op_type, *operands, **options)


@pytest.mark.parametrize("length", [8, 9])
def test_a_signal_comes_back_from_half_its_spectrum(path, length):
    x = noise(2, length, 1)
    spectrum = np.fft.rfft(x[..., 0])
    parts = np.stack([spectrum.real, spectrum.imag], -1).astype(np.float32)
    assert_close([run_node(path, "DFT", Free(parts), np.int64(length), inverse=1, onesided=1)], [x])
