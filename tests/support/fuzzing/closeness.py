"""How far native code may be from the interpreter. It follows from each graph's own sensitivity to rounding."""

import math
from unittest import mock

import ml_dtypes
import numpy as np

from plait import ops
from plait.ir import dtypes
from plait.ops import interpreter
from plait.ops.composite import Composite
from plait.ops.convolution import CONV
from plait.ops.elementwise import WHERE
from plait.ops.linear import MATMUL
from plait.ops.nesting import HoldsGraphs
from plait.ops.ordered import CUMULATIVE_SUM, SCATTER
from plait.ops.primitive import Accuracy
from plait.ops.windows import FOLD

_SUMS = (ops.sum, MATMUL, CONV, FOLD, CUMULATIVE_SUM)
_CHOICES = (ops.maximum, ops.minimum, ops.max, ops.min, ops.abs, ops.negative, ops.stop_gradient, WHERE)


def _epsilon(dtype):
    return 2.0**-7 if dtypes.is_bfloat16(dtype) else float(np.finfo(dtype).eps)


def interpret_with_noise(graph, arrays, seed):
    """The outputs if each operation that may round differently, and each one after it, is a little off."""
    numbers, evaluate, inexact = np.random.default_rng(seed), interpreter.evaluate, {}

    def noisy(op, operands, attrs):
        results = evaluate(op, operands, attrs)
        if isinstance(op, Composite | HoldsGraphs) or len(results) != 1:
            return results
        (result,) = results
        # A scatter is made in order, so it rounds alike everywhere.
        affected = (op.accuracy is Accuracy.ROUNDING and op is not SCATTER) or any(id(x) in inexact for x in operands)
        if not affected or not dtypes.is_float(result.dtype):
            return results
        if not (op.moves_only or op in _CHOICES or attrs.get("combine") in ("set", "maximum", "minimum")):
            exact = result.astype(np.float64)
            # The error of a sum goes with the size of its terms, however they cancel.
            wide = [np.abs(x.astype(np.float64)) for x in operands]
            scale = evaluate(op, wide, attrs)[0] if op in _SUMS else np.abs(exact)
            ulps = 2 * math.sqrt(operands[0].size / max(result.size, 1)) + 2 if op is ops.prod else 2
            error = ulps * _epsilon(dtypes.working(result.dtype)) * scale + _epsilon(result.dtype) * abs(exact)
            error = np.nan_to_num(error, posinf=0) * numbers.choice([-1.5, -1, 1, 1.5], result.shape)
            result = np.asarray(exact + error).astype(result.dtype)
        inexact[id(result)] = result
        return (result,)

    with mock.patch.object(interpreter, "evaluate", noisy), np.errstate(all="ignore"):
        return interpreter.interpret(graph, *arrays)


def tolerances(graph, arrays, wanted):
    """For each output, how far it may be off. That is zero unless it depends on something that rounds.

    With it come the elements that have no finite value, and for which rounding chooses among infinities and NaN.
    """
    trials = [interpret_with_noise(graph, arrays, seed) for seed in range(3)]
    allowed = []
    for want, *others in zip(wanted, *trials, strict=True):
        exact, noisy = want.astype(np.float64), np.array(others, np.float64)
        with np.errstate(all="ignore"):
            spread = np.abs(noisy - exact)
        wavers = ~np.isfinite(exact) & ~np.isclose(noisy, exact, equal_nan=True).all(axis=0)
        allowed.append((4 * spread[np.isfinite(spread)].max(initial=0), wavers))
    return allowed


def assert_close(got, wanted, allowed):
    for position, (a, b, (tolerance, wavers)) in enumerate(zip(got, wanted, allowed, strict=True)):
        assert (a.dtype, a.shape) == (b.dtype, b.shape), f"output {position}"
        if dtypes.is_float(a.dtype):
            a = np.where(wavers & ~np.isfinite(a), b, a)
            # One rounding can take the greatest float to infinity.
            greatest = float(ml_dtypes.finfo(a.dtype).max) if tolerance else math.inf
            a, b = (np.clip(x.astype(np.float64), -greatest, greatest) for x in (a, b))
            np.testing.assert_allclose(a, b, rtol=0, atol=tolerance, err_msg=f"output {position}")
        else:
            np.testing.assert_array_equal(a, b, err_msg=f"output {position}")
