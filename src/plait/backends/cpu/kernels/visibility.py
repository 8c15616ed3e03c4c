"""Which keys a block of queries can see, found from the mask's own arithmetic, so that attention can skip the rest.

A comparison of positions is a guard in a scalar program. If the score is minus infinity wherever such a guard fails,
and the guard moves by one with each key, it bounds the keys: from above if causal, from below if windowed.
"""

import math

from plait import ops
from plait.backends.cpu.kernels.kernel import Kernel, Range
from plait.ir import sizes
from plait.ir.sizes import Size, Symbol
from plait.kernel.function import Variable
from plait.kernel.values import maximum, minimum
from plait.lowering.indexing import extent, loops_of, stride
from plait.lowering.scalars import Apply, Guarded, Literal, Program, Scalar
from plait.ops.elementwise import CAST, WHERE


def bounds_of(scores: Program) -> list[Size]:
    """Sizes, in the loops of the program, that are negative only where the score is minus infinity."""
    result, key = scores.result()[0], scores.space[-1]
    if not isinstance(key, Symbol):
        return []
    guards = (guard for scalar in scores.walk([result]) if isinstance(scalar, Guarded) for guard in scalar.guards)
    found = []
    for guard in dict.fromkeys(guards):
        if (stride(guard, key) == 1 or stride(guard, key) == -1) and sizes.symbols_in([guard]).isdisjoint(
            scores.lookups
        ):
            found += [size for size in (guard, -1 - guard) if _value_if(scores, result, size) == -math.inf]
    return found


def _value_if(program: Program, root: Scalar, negative: Size) -> float | None:
    """What `root` is wherever a size is negative, if that is one number."""
    known: dict[Scalar, float | None] = {}
    for scalar in program.walk([root]):
        match scalar:
            case Literal():
                known[scalar] = scalar.number
            case Guarded() if negative in scalar.guards:
                known[scalar] = known[scalar.outside]
            case Guarded() if scalar.guards == (-1 - negative,):
                known[scalar] = known[scalar.inside]
            case Apply():
                known[scalar] = _applied(scalar, [known[operand] for operand in scalar.operands])
            case _:
                known[scalar] = None
    return known[root]


def _applied(scalar: Apply, operands: list[float | None]) -> float | None:
    """A hidden score counts for nothing, whatever it was: so anything plus minus infinity is minus infinity."""
    op, (first, *rest), is_truth = scalar.op, operands, scalar.dtype == bool
    if op is WHERE:
        return None if first is None else rest[0 if first else 1]
    if op is ops.bitwise_invert and is_truth:
        return None if first is None else not first
    if op in (ops.bitwise_and, ops.bitwise_or) and is_truth:
        decisive = op is ops.bitwise_or
        return decisive if decisive in operands else None
    if op is CAST and scalar.dtype.kind not in "biu":
        return first if first == -math.inf else None
    if op is ops.add:
        return -math.inf if -math.inf in operands else None
    if op in (ops.multiply, ops.divide) and first == -math.inf and rest[0] is not None and 0 < rest[0] < math.inf:
        return -math.inf
    return None


def visible_keys(kernel: Kernel, scores: Program, rows: Range) -> Range | None:
    """The range that covers what the `rows`, counted flat, can see. It is not empty unless there are no keys."""
    if not (bounds := bounds_of(scores)):
        return None
    (*free, key), arithmetic = scores.space, kernel.arithmetic
    assert isinstance(key, Symbol)
    loops, length = loops_of(free), arithmetic.value(extent(key))
    first, end = Variable(length), Variable(kernel.function.index(0))
    with arithmetic.loop(*rows) as row:
        at = {**dict(zip(loops, arithmetic.unflatten(row, list(map(extent, loops))), strict=True)), key: 0}
        low, high = kernel.function.index(0), length
        for bound in bounds:
            margin = arithmetic.value(sizes.substitute(bound, at))
            low, high = (maximum(low, -margin), high) if stride(bound, key) == 1 else (low, minimum(high, margin + 1))
        first.set(minimum(first.get(), low))
        end.set(maximum(end.get(), high))
    start = maximum(minimum(first.get(), length - 1), 0)
    return arithmetic.name(start), arithmetic.name(minimum(maximum(end.get(), start + 1), length))
