"""Steps that keep a formula right at the ends of the floats: where an intermediate overflows, and at zero."""

import math

from plait import ops
from plait.array.element_types import finfo
from plait.array.floats import isinf
from plait.ir.sizes import Size
from plait.ops import Tensor


def lerp(start: Tensor, stop: Tensor, numerator: Tensor, denominator: Size = 1) -> Tensor:
    """The point `numerator / denominator` of the way from `start` to `stop`, even if their distance overflows."""
    # Halving numbers of that size is exact.
    scale = ops.where(isinf(stop - start), 0.5, 1).astype(start.dtype)
    start, stop = start * scale, stop * scale
    return (start + numerator * ((stop - start) / denominator)) / scale


def scale_for_power(peak: Tensor, power: float) -> Tensor:
    """What to divide by before summing powers, of which that of `peak` is the greatest, so that they stay in range.

    It is 1 where they do anyway, which adds no rounding. Derivatives treat it as a constant: it must cancel.
    """
    peak = ops.stop_gradient(peak)
    # This leaves half the exponents for the sum, and for the terms that are far below the peak.
    limit = float(finfo(peak.dtype).max) ** (0.5 / max(abs(power), 1))
    is_extreme = ((peak > limit) & (peak < math.inf)) | ((peak < 1 / limit) & (peak > 0))
    return ops.where(is_extreme, peak, 1)


def root(total: Tensor, degree: float = 2) -> Tensor:
    """The root of a sum of powers. Where that is 0 its derivatives are 0, which is a subgradient of any norm."""
    vanishes = total == 0
    safe = ops.where(vanishes, 1, total)
    return ops.where(vanishes, 0 if degree > 0 else math.inf, ops.sqrt(safe) if degree == 2 else safe ** (1 / degree))
