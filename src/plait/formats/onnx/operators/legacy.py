"""The experimental operators that the standard dropped in opset 10. Old files from Core ML and Caffe hold them."""

from collections.abc import Sequence

from plait import ops
from plait.formats.onnx.operators.slicing import slice_by_inputs
from plait.formats.source.arguments import require_at_least, require_length, require_rank, rounding_once
from plait.formats.source.converters import converts
from plait.formats.source.values import AnyTensor, moved
from plait.ops import Complaint, Span, Tensor


@converts("Affine")
@rounding_once
def affine(x: Tensor, *, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
    return x * alpha + beta


@converts("Scale")
@rounding_once
def scaled(x: Tensor, *, scale: float = 1.0) -> Tensor:
    return x * scale


@converts("ScaledTanh")
@rounding_once
def scaled_tanh(x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return alpha * ops.tanh(x * beta)


@converts("ParametricSoftplus")
@rounding_once
def parametric_softplus(x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return alpha * ops.softplus(x * beta)


@converts("ImageScaler")
@rounding_once
def image_scaler(x: Tensor, *, bias: Sequence[float] = (), scale: float = 1.0) -> Tensor:
    require_rank("ImageScaler", x, 4, 4)
    if not bias:
        return x * scale
    ops.require_equal(x.shape[1], len(bias), Complaint("ImageScaler", "a bias for each channel", (len(bias), x.type)))
    return x * scale + ops.asarray(list(bias), x.dtype)[:, None, None]


@converts("Crop")
def crop(x: Tensor, *, border: Sequence[int], scale: Sequence[int] = ()) -> Tensor:
    """`scale` is the height and width of the result. Without it, all four borders are cut off."""
    require_rank("Crop", x, 4, 4)
    require_length("Crop", "border", border, 4)
    require_at_least("Crop", "border and scale", min(*border, *scale), 0)
    left, top, right, bottom = border
    extent = scale or (x.shape[2] - top - bottom, x.shape[3] - left - right)
    require_length("Crop", "scale", extent, 2)
    spans = {2: Span(top, extent[0]), 3: Span(left, extent[1])}
    complaint = Complaint("Crop", "a region within the image", (x.type,))
    for axis, span in spans.items():
        ops.require_at_most(0, span.size, complaint)
        ops.require_at_most(span.start + span.size, x.shape[axis], complaint)
    return ops.strided_slice(x, spans)


@converts("DynamicSlice")
def dynamic_slice(x: AnyTensor, starts: Tensor, ends: Tensor, axes: Tensor | None = None) -> AnyTensor:
    return moved(lambda codes: slice_by_inputs(codes, starts, ends, axes), x)
