"""Resize and Upsample: the lengths and scales that a node asks for. `resampling` does the work."""

from collections.abc import Sequence
from functools import reduce

from plait import ops
from plait.errors import ArgumentError
from plait.formats.source.arguments import as_sizes, chosen, elements_of, require_length
from plait.formats.source.converters import converts
from plait.ir import dtypes, sizes
from plait.ir.sizes import Size
from plait.layers.resampling import ROUNDINGS, TRANSFORMS, Method, Stretch, resample
from plait.ops import Complaint, Tensor

# With a scale such as 2 or 3/4, the float32 product is exact for any plausible length.
_SMALL = 64


@converts("Upsample")
def first_upsample(x: Tensor, *, height_scale: float, width_scale: float, mode: str = "nearest") -> Tensor:
    return upsample_by_attribute(x, scales=(1.0, 1.0, height_scale, width_scale), mode=mode)


@converts("Upsample", since=7)
def upsample_by_attribute(x: Tensor, *, scales: Sequence[float], mode: str = "nearest") -> Tensor:
    return upsample(x, ops.asarray(scales, dtypes.float32), mode=mode)


@converts("Resize")
@converts("Upsample", since=9)
def upsample(x: Tensor, scales: Tensor, *, mode: str = "nearest") -> Tensor:
    mode = chosen("Resize", "mode", mode.replace("bilinear", "linear"), ("nearest", "linear"))
    stretches = _unless_same_shape(x, _by_scales(x, range(x.ndim), scales))
    return resample(x, stretches, Method(mode, "asymmetric", "by_direction"))


@converts("Resize", since=11)
def resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    lengths: Tensor | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    method = Method(
        chosen("Resize", "mode", mode, ("nearest", "linear", "cubic")),
        chosen("Resize", "coordinate_transformation_mode", coordinate_transformation_mode, TRANSFORMS),
        chosen("Resize", "nearest_mode", nearest_mode, ROUNDINGS),
        bool(antialias),
        bool(exclude_outside),
        cubic_coeff_a,
        extrapolation_value,
    )
    axes = ops.normalize_axes("Resize", axes or None, x)
    roi, scales, lengths = (None if t is None or t.size == 0 else t for t in (roi, scales, lengths))
    if scales is not None and lengths is None:
        stretches = _by_scales(x, axes, scales)
        # PyTorch's plain cubic filter heeds the scales in any case, as the standard does.
        if (mode != "cubic" or antialias) and method.transform != "tf_crop_and_resize":
            stretches = _unless_same_shape(x, stretches)
    elif lengths is not None and scales is None:
        stretches = _by_lengths(x, axes, as_sizes(lengths, "sizes"), keep_aspect_ratio_policy)
    else:
        got = "neither" if scales is None else "both"
        raise ops.complain("Resize", "either scales or sizes", got, kind=ArgumentError)
    if method.transform == "tf_crop_and_resize" and roi is not None:
        complaint = Complaint("Resize", "a start and an end in roi for each axis", (roi.type,))
        starts, ends = ops.reshape(ops.conform(roi, [2 * len(axes)], complaint), (2, len(axes)))
        stretches = [s._replace(region=(starts[i], ends[i])) for i, s in enumerate(stretches)]
    return resample(x, stretches, method)


def _by_scales(x: Tensor, axes: Sequence[int], scales: Tensor) -> list[Stretch]:
    factors = elements_of(scales.astype(dtypes.float32), "scales")
    require_length("Resize", "scales", factors, len(axes))
    return [_scaled(axis, x.shape[axis], factor) for axis, factor in zip(axes, factors, strict=True)]


def _scaled(axis: int, length: Size, factor: float | Tensor) -> Stretch:
    if not isinstance(factor, Tensor):
        if not 0 < factor < 2**31:
            raise ops.complain("Resize", "finite scales above 0", factor, kind=ArgumentError)
        up, down = factor.as_integer_ratio()
        if down == 1 or max(up, down) <= _SMALL:
            return Stretch(axis, length * up // down, (up, down))
    scale = ops.asarray(factor)
    scaled = ops.where(scale > 0, scale * length, -1).astype(dtypes.int64)
    return Stretch(axis, ops.as_size(scaled, "resized"), scale)


def _unless_same_shape(x: Tensor, stretches: list[Stretch]) -> list[Stretch]:
    """PyTorch and onnxruntime both copy a tensor whose whole shape stays, as 5 by 5 does under a scale of 1.1."""
    factors = [ops.known(stretch.factor) for stretch in stretches]
    if any(factor is not None and not 1 <= factor < 2 for factor in factors):
        return stretches
    unchanged = (ops.asarray(stretch.length) == x.shape[stretch.axis] for stretch in stretches)
    is_same = reduce(ops.bitwise_and, unchanged, ops.asarray(True))
    if (answer := ops.known(is_same)) is not None:
        return [] if answer else stretches
    # From 1.5 on only a length of 1 stays, and no scale has a bearing on that.
    return [
        stretch._replace(scale=ops.where(is_same, 1, stretch.factor)) if factor is None or 1 < factor < 1.5 else stretch
        for stretch, factor in zip(stretches, factors, strict=True)
    ]


def _by_lengths(x: Tensor, axes: Sequence[int], lengths: Sequence[Size], policy: str) -> list[Stretch]:
    require_length("Resize", "sizes", lengths, len(axes))
    for length in lengths:
        ops.require_at_most(0, length, Complaint("Resize", "sizes of at least 0", (tuple(lengths),)))
    wanted = dict(zip(axes, lengths, strict=True))
    if chosen("Resize", "keep_aspect_ratio_policy", policy, ("stretch", "not_larger", "not_smaller")) == "stretch":
        return [Stretch(axis, length, _ratio(length, x.shape[axis])) for axis, length in wanted.items()]
    pick = sizes.minimum if policy == "not_larger" else sizes.maximum
    # Rounding keeps the order, so the length for the chosen scale is the chosen one of those for all scales.
    scale = reduce(
        ops.minimum if policy == "not_larger" else ops.maximum,
        (ops.asarray(length, dtypes.float64) / x.shape[axis] for axis, length in wanted.items()),
    )
    stretches = []
    for axis in axes:
        rounded = ((2 * n * x.shape[axis] + x.shape[other]) // (2 * x.shape[other]) for other, n in wanted.items())
        stretches.append(Stretch(axis, reduce(pick, rounded), scale))
    return stretches


def _ratio(new: Size, old: Size) -> tuple[Size, Size]:
    if (factor := sizes.exact_quotient(new, old)) is not None:
        return factor, 1
    return new, old
