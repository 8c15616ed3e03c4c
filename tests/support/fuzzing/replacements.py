"""Outputs that replace inputs in place. Most read the old value, and not always where they write the new one."""

from fuzzing import families
from fuzzing.builder import need
from plait import ops
from plait.ir import dtypes


def add_replacements(b, live, outputs):
    """Appends outputs that replace some of the `live` inputs, and returns the pairs of their positions."""

    def mixed(b, x):
        y = b.choice([y for y in (*outputs, *live) if y.type == x.type])
        return b.choice([lambda: y, lambda: ops.maximum(x, y), lambda: x - y, lambda: ops.maximum(x[::-1], y)])()

    b.tensors, updates = [*live], []
    for position in b.sample(range(len(live)), min(len(live), b.randint(1, 4))):
        x = live[position]
        new = b.alike(x) if b.chance(0.2) else b.step(x, [mixed, mixed, *_KEEPING_TYPE])[0]
        updates.append((len(outputs), position))
        outputs.append(new)
        if b.chance(0.3):
            outputs += b.step(b.choice([x, new]))[:1]
    return tuple(updates)


def _descended(b, x):
    """As by a gradient, which may be summed in several blocks."""
    need(x.ndim > 1)
    depth = b.choice([1, 5, 33, 300, 1100])
    return x - b.operand([*x.shape[:-1], depth], x.dtype) @ b.operand([depth, x.shape[-1]], x.dtype)


def _multiplied(b, x):
    need(x.ndim)
    product = x @ b.operand([x.shape[-1]] * 2, x.dtype)
    return product + x if b.chance(0.5) else product


def _rolled(b, x):
    axis = b.axis(x)
    first = b.choice([1, x.shape[axis] // 2])
    need(0 < b.estimate(first) <= b.estimate(x.shape[axis]))
    pieces = ops.split(x, [first, x.shape[axis] - first], axis)
    ways = [_descended, _multiplied, _normalised, lambda b, x: x, lambda b, x: b.operand(x.shape, x.dtype)]
    return ops.concat([b.step(piece, ways)[0] for piece in b.sample(pieces, 2)], axis)


def _normalised(b, x):
    need(dtypes.is_float(x.dtype))
    return families.normalisation(b, x)


def _shuffled(b, x):
    return ops.maximum(b.choice([x, b.partner(x)]), ops.reshape(families.transpose(b, x), x.shape))


def _scattered_anywhere(b, x):
    """Some runs meet an index that is out of range."""
    axis = b.axis(x)
    indices = b.indices([3 if i == axis else 1 for i in range(x.ndim)], 2 * x.shape[axis])
    return ops.put_along_axis(x, indices, b.partner(ops.max(x, axis, True)), axis)


_KEEPING_TYPE = [_descended, _multiplied, _rolled, _rolled, _shuffled, _scattered_anywhere, families.scatter]
