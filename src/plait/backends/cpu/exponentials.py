"""Powers that cannot overflow, as in a softmax, or need not underflow, as in a sigmoid. They take less code."""

import numpy as np

from plait import ops
from plait.kernel import maths
from plait.lowering.scalar_code import CODE
from plait.ops import Tensor
from plait.ops.elementwise import Elementwise
from plait.ops.primitive import FLOAT
from plait.ops.shapes import BROADCAST
from plait.passes.engine import Call, Rules, is_same, producer, uniform_value

#: `exp` of what is not positive.
SOFTMAX_EXP = Elementwise("softmax_exp", 1, FLOAT, np.exp, rounds=True, registered=False)
CODE[SOFTMAX_EXP] = maths.softmax_exp
ONE_PLUS_EXP = Elementwise("one_plus_exp", 1, FLOAT, lambda x: 1 + np.exp(x), rounds=True, registered=False)
CODE[ONE_PLUS_EXP] = maths.one_plus_exp
RULES = Rules(optional=True)


@RULES.on(ops.add)
def add_one_to_power(call: Call) -> Tensor | None:
    for one, other in (call.operands, call.operands[::-1]):
        if (power := producer(other, ops.exp)) and uniform_value(one) == 1 and other.dtype.itemsize >= 4:
            return ONE_PLUS_EXP(power.operands[0])
    return None


@RULES.on(ops.exp)
def exp_below_peak(call: Call) -> Tensor | None:
    (exponent,) = call.operands
    if (difference := producer(exponent, ops.subtract)) is None:
        return None
    x, peak = difference.operands
    repeated = producer(peak, BROADCAST)
    greatest = repeated and producer(repeated.operands[0], ops.max)
    return SOFTMAX_EXP(exponent) if greatest and is_same(greatest.operands[0], x) else None
