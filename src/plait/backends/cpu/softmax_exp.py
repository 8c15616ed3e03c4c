"""The powers of a softmax cannot overflow, which spares their code a third of its instructions."""

import numpy as np

from plait import ops
from plait.kernel import maths
from plait.lowering.scalar_code import CODE
from plait.ops import Tensor
from plait.ops.elementwise import Elementwise
from plait.ops.primitive import FLOAT
from plait.ops.shapes import BROADCAST
from plait.passes.engine import Call, Rules, is_same, producer

#: `exp` of what is not positive.
SOFTMAX_EXP = Elementwise("softmax_exp", 1, FLOAT, np.exp, rounds=True, registered=False)
CODE[SOFTMAX_EXP] = maths.softmax_exp
RULES = Rules(optional=True)


@RULES.on(ops.exp)
def exp_below_peak(call: Call) -> Tensor | None:
    (exponent,) = call.operands
    if (difference := producer(exponent, ops.subtract)) is None:
        return None
    x, peak = difference.operands
    repeated = producer(peak, BROADCAST)
    greatest = repeated and producer(repeated.operands[0], ops.max)
    return SOFTMAX_EXP(exponent) if greatest and is_same(greatest.operands[0], x) else None
