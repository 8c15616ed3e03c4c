"""How far one tensor is from another, and how far it may be."""

import math
from typing import Any, NamedTuple

import numpy as np

from plait.ir import dtypes
from plait.ir.dtypes import Array, DType
from plait.ir.graph import type_of
from plait.ops.primitive import Accuracy

#: For an operator that rounds, by the bits in a float's significand. They allow for long sums in any order.
TOLERANCES = {8: 4e-2, 11: 1e-2, 24: 1e-4, 53: 1e-10}
# Functions such as the sigmoid are often computed to a few units in the last place of 1, not of their result.
_ROUNDINGS_OF_ONE = 4


class Difference(NamedTuple):
    tensor: str
    node: str
    op: str
    #: "exact", "rounding" or "random". A random tensor is never held to a tolerance.
    accuracy: str
    #: The greatest difference: for floats as a share of the reference's scale, and for integers as it is.
    error: float
    tolerance: float
    #: The worst element, or what else is wrong.
    detail: str

    @property
    def departs(self) -> bool:
        return self.error > self.tolerance

    def to_dict(self) -> dict[str, Any]:
        """JSON has no infinity, so None stands for it."""
        unbounded = {name: None for name in ("error", "tolerance") if getattr(self, name) == math.inf}
        return {**self._asdict(), **unbounded, "departs": self.departs}


def measure(
    got: Array, want: Array, accuracy: Accuracy, tolerance: float | None, slack: int
) -> tuple[str, float, float, str]:
    """The last four fields of a Difference. A given `tolerance` replaces the usual one, which `slack` multiplies."""
    if accuracy is Accuracy.RANDOM:
        return accuracy.value, 0, math.inf, ""
    if got.shape != want.shape or dtypes.is_float(got.dtype) != dtypes.is_float(want.dtype):
        return accuracy.value, math.inf, 0, f"it is {type_of(got)}, and the reference is {type_of(want)}"
    if dtypes.is_float(got.dtype):
        accuracy = accuracy if got.dtype == want.dtype else Accuracy.ROUNDING
        bits = min(_significand(got.dtype), _significand(want.dtype))
        rounds = accuracy is Accuracy.ROUNDING
        allowed = (slack * TOLERANCES[bits] if tolerance is None else tolerance) if rounds else 0
        errors = _relative(got, want, _ROUNDINGS_OF_ONE * 2.0 ** (1 - bits) / TOLERANCES[bits] if rounds else 0)
    else:
        # A float that is rounded to an integer may fall on either side of a half.
        allowed = int(accuracy is Accuracy.ROUNDING and got.dtype != dtypes.bool_)
        errors = np.maximum(abs(got.astype(np.float64) - want.astype(np.float64)), got != want)
    if not errors.any():
        return accuracy.value, 0, allowed, ""
    worst = np.unravel_index(errors.argmax(), errors.shape)
    place = f"at {list(map(int, worst))} " if worst else ""
    return (
        accuracy.value,
        float(errors[worst]),
        allowed,
        f"{place}it is {got[worst]!s}, and the reference is {want[worst]!s}",
    )


def _significand(dtype: DType) -> int:
    return 8 if dtypes.is_bfloat16(dtype) else int(np.finfo(dtype).nmant) + 1


def _relative(got: Array, want: Array, least_scale: float) -> Array:
    """The scale is the reference's greatest magnitude, leaving out the huge numbers with which masks are filled."""
    with np.errstate(all="ignore"):
        a, b = got.astype(np.float64), want.astype(np.float64)
        huge = 6e4 if want.dtype == dtypes.float16 else 1e8
        scale = np.max(abs(b), initial=least_scale, where=abs(b) < huge)
        errors = np.nan_to_num(abs(a - b) / np.maximum(abs(b), scale), nan=math.inf, posinf=math.inf)
        return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, errors)
