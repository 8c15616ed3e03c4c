"""How far an engine's outputs are from onnxruntime's."""

import math

import numpy as np

from benchmarks.engines import Outputs

TOLERANCE = 1e-4


def relative_error(outputs: Outputs, expected: Outputs) -> float:
    """The greatest difference in any output, as a share of that output's largest expected value.

    It is infinite for a wrong shape or type, and for NaN.
    """
    if [(a.dtype, a.shape) for a in outputs] != [(a.dtype, a.shape) for a in expected]:
        return math.inf
    worst = 0.0
    for output, wanted in zip(outputs, expected, strict=True):
        difference = float(np.abs(np.subtract(output, wanted, dtype=np.float64)).max(initial=0))
        largest = float(np.abs(wanted).max(initial=0))
        if not math.isfinite(difference) or (difference and not largest):
            return math.inf
        if difference:
            worst = max(worst, difference / largest)
    return worst
