"""Changes the length of axes, one at a time, by looking up elements and weighting them."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from plait import ops
from plait.ir import dtypes, sizes
from plait.ir.sizes import Size
from plait.layers.sampling import clamped, cubic, real, tent
from plait.ops import Complaint, Tensor
from plait.ops.shapes import along

TRANSFORMS = (
    *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "tf_half_pixel_for_nn"),
    *("align_corners", "asymmetric", "tf_crop_and_resize"),
)
ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
# Up to this many taps are separate lookups, which fuse into one loop. More become an axis that is summed.
_MOST_UNROLLED = 4
#: The methods that are PyTorch's "nearest" and "nearest-exact". Each with where in an element it samples, and how near
#: to a tie onnxruntime 1.32 takes for one.
_PYTORCH_NEAREST = {
    ("asymmetric", "floor"): (0.0, 0.0),
    ("asymmetric", "by_direction"): (0.0, 0.0),
    ("half_pixel", "round_prefer_ceil"): (0.5, 1e-6),
}


class Method(NamedTuple):
    mode: str
    transform: str
    #: One of ROUNDINGS, or as before opset 11, "by_direction": up when shrinking, else down.
    rounding: str
    antialias: bool = False
    exclude_outside: bool = False
    cubic_slope: float = -0.75
    beyond_the_edge: float = 0.0


class Stretch(NamedTuple):
    axis: int
    length: Size
    #: A numerator and a denominator, or a float scalar.
    scale: tuple[Size, Size] | Tensor
    #: The part of the axis to take, with 0 and 1 as its ends.
    region: tuple[Tensor, Tensor] | None = None

    @property
    def factor(self) -> Tensor:
        if isinstance(self.scale, Tensor):
            return self.scale.astype(dtypes.float64)
        return ops.asarray(self.scale[0], dtypes.float64) / self.scale[1]


def resample(x: Tensor, stretches: Sequence[Stretch], method: Method) -> Tensor:
    y = x if method.mode == "nearest" else real(x)
    outside = []
    for stretch in stretches:
        old = x.type.shape[stretch.axis]
        if _changes_nothing(stretch, old):
            continue
        if sizes.exact_quotient(stretch.length, old) is None:
            complaint = Complaint("Resize", f"an element along axis {stretch.axis}", (x.type,))
            ops.require_at_most(sizes.minimum(stretch.length, 1), old, complaint)
        if method.mode == "nearest":
            y = ops.lookup(y, _nearest(stretch, old, method), stretch.axis)
        else:
            y = _interpolated(y, stretch, method)
        if stretch.region is not None:
            places = _places(stretch, old, method.transform)
            outside.append(along((places < 0) | (places > old - 1), stretch.axis, x))
    if outside:
        y = ops.where(reduce(ops.bitwise_or, outside), ops.asarray(method.beyond_the_edge).astype(y.dtype), y)
    return (y if dtypes.is_float(x.dtype) or y.dtype == x.dtype else ops.round(y)).astype(x.dtype)


def _changes_nothing(stretch: Stretch, old: Size) -> bool:
    if isinstance(stretch.scale, Tensor) or stretch.scale[0] != stretch.scale[1] or stretch.length != old:
        return False
    return stretch.region is None or [ops.known(end) for end in stretch.region] == [0, 1]


def _line(stretch: Stretch, old: Size, transform: str) -> tuple[Size, Size, Size] | None:
    """`(a, b, c)` such that element i of the result lies at exactly `(a * i + b) / c`, if there are such."""
    new = stretch.length
    if transform == "align_corners" or (transform == "tf_crop_and_resize" and stretch.region is None):
        centre = (old - 1) * (1 - _exceeds_one(new)) if transform == "tf_crop_and_resize" else 0
        return 2 * (old - 1), centre, 2 * sizes.maximum(new - 1, 1)
    if isinstance(stretch.scale, Tensor) or stretch.region is not None:
        return None
    up, down = stretch.scale
    if transform == "asymmetric":
        return down, 0, up
    offsets = {
        "half_pixel": down - up,
        "half_pixel_symmetric": down - up + old * up - new * down,
        "pytorch_half_pixel": (down - up) * _exceeds_one(new),
        "tf_half_pixel_for_nn": down,
    }
    return 2 * down, offsets[transform], 2 * up


def _exceeds_one(length: Size) -> Size:
    return sizes.minimum(sizes.maximum(length - 1, 0), 1)


def _places(stretch: Stretch, old: Size, transform: str) -> Tensor:
    """Where each element of the result lies along the old axis, in float64."""
    steps, new = ops.iota(stretch.length).astype(dtypes.float64), stretch.length
    if line := _line(stretch, old, transform):
        return (steps * line[0] + line[1]) / line[2]
    if stretch.region is not None:
        start, end = (bound.astype(dtypes.float64) for bound in stretch.region)
        part = ops.where(ops.asarray(new) > 1, steps / (new - 1), 0.5)
        return (start + part * (end - start)) * (old - 1)
    if transform == "asymmetric":
        return steps / stretch.factor
    centres = (steps + 0.5) / stretch.factor
    if transform == "tf_half_pixel_for_nn":
        return centres
    if transform == "half_pixel_symmetric":
        centres = centres + (old - new / stretch.factor) / 2
    return (centres - 0.5) * (_exceeds_one(new) if transform == "pytorch_half_pixel" else 1)


def _nearest(stretch: Stretch, old: Size, method: Method) -> Tensor:
    """The index of the element to repeat.

    In float32, onnxruntime divides by the scale and PyTorch multiplies by its inverse, so each misses some ties. Where
    both miss one, as at element 135 from 14 to 270, a model was trained and tested so, and their answer stands.
    """
    exact = _exact_nearest(stretch, old, method)
    convention = _PYTORCH_NEAREST.get((method.transform, method.rounding))
    if convention is None or _is_exact_in_float32(stretch):
        return exact
    offset, tolerance = convention
    if isinstance(stretch.scale, Tensor):
        scale, inverse = stretch.scale.astype(dtypes.float32), (1 / stretch.factor).astype(dtypes.float32)
    else:
        up, down = (ops.asarray(size, dtypes.float32) for size in stretch.scale)
        scale, inverse = up / down, down / up
    steps = ops.iota(stretch.length).astype(dtypes.float32) + offset
    divided = clamped(ops.floor((steps / scale).astype(dtypes.float64) + tolerance), old)
    multiplied = clamped(ops.floor(steps * inverse), old)
    is_shared = divided == multiplied
    if method.rounding == "by_direction":
        is_shared = is_shared & (scale >= 1)
    return ops.where(is_shared, divided, exact)


def _is_exact_in_float32(stretch: Stretch) -> bool:
    """Whether the scale or its inverse is."""
    if isinstance(stretch.scale, Tensor):
        return False
    up, down = stretch.scale
    if isinstance(up, int) and isinstance(down, int) and (common := math.gcd(up, down)):
        up, down = up // common, down // common
    return any(isinstance(size, int) and size.bit_count() <= 1 for size in (up, down))


def _exact_nearest(stretch: Stretch, old: Size, method: Method) -> Tensor:
    """The index that the standard gives. Where the scale is a ratio, integers keep ties exact."""
    rounding, steps = method.rounding, ops.iota(stretch.length)
    if rounding == "by_direction":
        if (factor := ops.known(stretch.factor)) is None:
            up, down = (_exact_nearest(stretch, old, method._replace(rounding=way)) for way in ("ceil", "floor"))
            return ops.where(stretch.factor < 1, up, down)
        rounding = "ceil" if factor < 1 else "floor"
    if line := _line(stretch, old, method.transform):
        a, b, c = line
        # Each way of rounding is a shift, in halves of 1/c, and then a floor.
        shift = {"floor": 0, "ceil": 2 * c - 2, "round_prefer_ceil": c, "round_prefer_floor": c - 1}[rounding]
        a, b, c = 2 * a, 2 * b + shift, 2 * c
        if isinstance(a, int) and isinstance(b, int) and isinstance(c, int) and (common := math.gcd(a, c)):
            a, b, c = a // common, b // common, c // common
            if a == 1 and b == 0 and stretch.length == old * c:
                return ops.truncate_divide(steps, c)
        return clamped(ops.truncate_divide(steps * a + b, c), old)
    # A float32 scale such as 0.6 misses the fraction that was meant, and so would the ties.
    places = _places(stretch, old, method.transform)
    halves = ops.round(2 * places) / 2
    places = ops.where(abs(places - halves) <= (abs(places) + 1) * 2.0**-24, halves, places)
    if rounding == "round_prefer_floor":
        return clamped(ops.ceil(places - 0.5), old)
    if rounding == "round_prefer_ceil":
        return clamped(ops.floor(places + 0.5), old)
    return clamped(ops.ceil(places) if rounding == "ceil" else ops.floor(places), old)


def _interpolated(x: Tensor, stretch: Stretch, method: Method) -> Tensor:
    axis, old = stretch.axis, x.type.shape[stretch.axis]
    places = _places(stretch, old, method.transform)[:, None]
    radius: Size = 1 if method.mode == "linear" else 2
    squeeze = ops.asarray(1, dtypes.float64)
    if method.antialias:
        squeeze = ops.where(stretch.factor > 0, ops.minimum(stretch.factor, 1), 1)
        radius = ops.as_size(ops.ceil(radius / squeeze).astype(dtypes.int64), "radius")
    taps = ops.floor(places) + (ops.iota(2 * radius) - radius + 1)
    distances = (taps - places) * squeeze
    weights = tent(distances) if method.mode == "linear" else cubic(distances, method.cubic_slope)
    if method.exclude_outside:
        weights = ops.where((taps >= 0) & (taps < old), weights, 0)
    if method.exclude_outside or method.antialias:
        weights = weights / ops.sum(weights, 1, keepdims=True)
    indices, weights = clamped(taps, old), weights.astype(x.dtype)
    if isinstance(radius, int) and 2 * radius <= _MOST_UNROLLED:
        terms = (ops.lookup(x, indices[:, k], axis) * along(weights[:, k], axis, x) for k in range(2 * radius))
        return reduce(ops.add, terms)
    weights = ops.reshape(weights, (*weights.type.shape, *(1,) * (x.ndim - 1 - axis)))
    return ops.sum(ops.lookup(x, indices, axis) * weights, axis + 1)
