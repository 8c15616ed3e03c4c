"""The families of operators from which graphs are made. Together they reach every primitive and composite."""

import math

import plait
from fuzzing.builder import DTYPES, INTEGERS, MOST_ELEMENTS, SHORT, family, floating, is_exact, need
from plait import ops
from plait.ir import dtypes, sizes
from plait.ops import special
from plait.ops.callbacks import REPORT_COTANGENT
from plait.ops.tracing import current_trace


@family(12)
def smooth(b, x):
    functions = [
        *(ops.negative, ops.abs, ops.tanh, ops.erf, ops.relu, ops.sigmoid, ops.softplus, ops.gelu),
        lambda x: ops.gelu(x, approximate=True),
        lambda x: ops.sin(ops.clip(x, -20, 20)),
        lambda x: ops.cos(ops.clip(x, -20, 20)),
        lambda x: ops.exp(ops.minimum(x, 2)),
        lambda x: ops.expm1(ops.minimum(x, 2)),
        lambda x: ops.log(abs(x) + 1),
        lambda x: ops.log1p(abs(x)),
        lambda x: ops.sqrt(abs(x) + 1),
        lambda x: (abs(ops.tanh(x)) + 1) ** b.choice([-1, 0.5, 1, 1.5, 2, 3]),
    ]
    return b.choice(functions)(floating(x))


@family(1)
def angle(b, x):
    y = b.partner(x := floating(x))
    # Adding 0 drops the sign of a zero, which an extreme may take from either operand.
    return ops.atan2(x + 0, y + 0 if is_exact(x) and is_exact(y) else abs(y) + 1)


@family(0.5)
def gamma(b, x):
    return b.choice([special.lgamma, special.digamma])(ops.clip(abs(floating(x)), 0, 30) + 0.25)


@family(14)
def arithmetic(b, x):
    functions = [ops.add, ops.add, ops.subtract, ops.multiply, ops.maximum, ops.minimum]
    if dtypes.is_float(x.dtype):
        functions.append(lambda x, y: x / (abs(y) + 1))
    return b.choice(functions)(*b.sample([x, b.partner(x)], 2))


@family(10)
def discontinuous(b, x):
    y = b.partner(x)
    need(is_exact(x) and is_exact(y))
    unary = [ops.floor, ops.ceil, ops.trunc, ops.round, ops.sign, ops.isnan, ops.bitwise_invert]
    binary = [ops.less, ops.less_equal, ops.equal, ops.not_equal, ops.fmod, ops.remainder]
    if not dtypes.is_float(x.dtype):
        binary += [ops.floor_divide, ops.truncate_divide, ops.pow, ops.bitwise_and, ops.bitwise_or]
        binary += [ops.bitwise_xor, ops.bitwise_left_shift, ops.bitwise_right_shift]
    return b.choice(unary)(x) if b.chance(0.45) else b.choice(binary)(x, y)


@family(3)
def bits(b, x):
    need(is_exact(x))
    if dtypes.is_float(x.dtype):
        # Neither the bits of a NaN nor the sign of a zero are always promised.
        x = ops.bitcast(ops.where(ops.isnan(x), 1, x + 0), f"{b.choice(['int', 'uint'])}{x.dtype.itemsize * 8}")
    shifts = [ops.bitwise_left_shift, ops.bitwise_right_shift]
    if b.chance(0.2):
        return ~x
    return b.choice([*shifts, ops.bitwise_and, ops.bitwise_or, ops.bitwise_xor])(x, b.partner(x))


@family(3)
def small_constant(b, x):
    """A few integers, which a kernel may hold as literals."""
    dtype = x.dtype if dtypes.is_integer(x.dtype) else b.choice(INTEGERS)
    choices = b.choice([range(8), range(-3, 4), [0, 4], [-128, -1, 0, 127, 255, 2**31, -(2**63)]])
    if b.chance(0.3):
        return ops.take(b.constant([count := b.choice(SHORT)], dtype, choices), b.indices(x.shape, count)) + x
    axis = b.randint(0, x.ndim)
    x = x if axis < x.ndim and x.shape[axis] in SHORT else ops.expand_dims(x, axis)
    shape = [b.choice([2, 2, 3, 4, 8]) if x.shape[axis] == 1 else x.shape[axis], *[1] * (x.ndim - axis - 1)]
    functions = [ops.bitwise_right_shift, ops.truncate_divide] if x.dtype == dtype else []
    return b.choice([ops.add, ops.multiply, *functions])(x, b.constant(shape, dtype, choices).astype(x.dtype))


@family(2)
def where(b, x):
    return ops.where(b.partner(ops.full(x.shape, True)), x, b.partner(x))


@family(3)
def cast(b, x):
    return b.convert(x, b.choice(DTYPES))


@family(1)
def positions(b, x):
    if b.chance(0.5):
        return x + ops.positions(x.shape, b.axis(x)).astype(x.dtype)
    return ops.concat([ops.reshape(x, x.size), ops.asarray([*x.shape, x.size // 2]).astype(x.dtype)])


@family(3)
def broadcast(b, x):
    x = ops.expand_dims(x, b.randint(0, x.ndim))
    length = b.choice([b.choice(SHORT), b.length(), *x.shape])
    return ops.broadcast_to(x, [length if n == 1 and b.chance(0.7) else n for n in x.shape])


@family(7)
def reshape(b, x):
    start = b.axis(x)
    stop = b.randint(start + 1, x.ndim)
    merged = sizes.product(x.shape[start:stop])
    factors = [n for n in (1, 2, 3, 4, 8, 16, *x.shape) if sizes.exact_quotient(merged, n) is not None]
    factor = b.choice(factors)
    middle = [merged] if b.chance(0.4) else b.sample([factor, merged // factor], 2)
    return ops.reshape(x, [*x.shape[:start], *middle, *x.shape[stop:]])


@family(7)
def transpose(b, x):
    return ops.permute_dims(x, b.order(x.ndim))


@family(5)
def slices(b, x):
    def one():
        step = b.choice([1, 1, 1, 2, 3, 5, -1, -2])
        ends = [b.choice([None, None, 1, 2, -9]), b.choice([None, None, -1, 8])]
        return slice(*(ends if step > 0 else reversed(ends)), step)

    return x[tuple(b.choice([slice(None), slice(None), one(), one(), b.choice([0, -1])]) for _ in x.shape)]


@family(4)
def pad(b, x):
    amounts = [0, 0, 1, 2, 9, -1]
    paddings = {
        axis: ops.Padding(b.choice(amounts), b.choice(amounts), b.choice([0, 0, 0, 1, 2])) for axis in b.axes(x)[:2]
    }
    return ops.pad(x, paddings, b.choice([0, 0, 1]))


@family(4)
def concat(b, x):
    axis = b.axis(x)

    def piece():
        if b.chance(0.5):
            return ops.broadcast_to(b.partner(x), x.shape)
        return b.operand([b.size() if i == axis else n for i, n in enumerate(x.shape)], x.dtype)

    pieces = [x, *(piece() for _ in range(b.randint(1, 3)))]
    return ops.concat(b.sample(pieces, len(pieces)), axis)


@family(4)
def take(b, x):
    axis = b.axis(x)
    if b.chance(0.5):
        function, shape = ops.take, [b.size() for _ in range(b.randint(0, 2))]
    else:
        function, shape = ops.take_along_axis, [b.size() if i == axis else n for i, n in enumerate(x.shape)]
    return function(x, b.indices(shape, x.shape[axis]), axis)


def _near_one(x):
    """A product that overflows on the way depends on the order of its factors."""
    return 1 + ops.tanh(x) / 256 if dtypes.is_float(x.dtype) else x


@family(9)
def reduction(b, x):
    def product(x, *args):
        return ops.prod(_near_one(x), *args)

    function = b.choice([ops.sum, ops.sum, ops.max, ops.min, ops.mean, product, ops.logsumexp])
    return function(x, b.axes(x), b.chance(0.6))


@family(1)
def position_of_extreme(b, x):
    need(is_exact(x))
    return b.choice([ops.argmax, ops.argmin])(x, b.axis(x), b.chance(0.5), last=b.chance(0.5))


@family(5)
def normalisation(b, x):
    function = b.choice([ops.softmax, ops.log_softmax, lambda x, axes: ops.standardize(x, axes, 0.1)])
    return function(floating(x), b.axes(x))


@family(8)
def matmul(b, x):
    need(x.ndim)
    batch = [1 if b.chance(0.3) else n for n in x.shape[:-2]] if b.chance(0.5) else []
    if x.ndim > 1 and b.chance(0.15):
        return x @ x.mT if b.estimate(x.size * x.shape[-2]) < 1e8 else x
    if b.chance(0.3):
        return b.operand([*batch, b.size(), x.shape[-min(x.ndim, 2)]], x.dtype) @ x
    return x @ b.operand([x.shape[-1]] if b.chance(0.1) else [*batch, x.shape[-1], b.size()], x.dtype)


def slide(b, amounts=(0, 0, 1, 1, 2, 3)):
    return ops.Slide(b.choice([1, 1, 2, 3]), b.choice([1, 1, 1, 2]), b.choice(amounts), b.choice(amounts))


@family(9)
def convolution(b, x):
    if x.ndim > 2 and b.chance(0.3):
        x = ops.moveaxis(x, -1, 1)
    x = ops.expand_dims(x, 0) if x.ndim == 2 or (x.ndim == 3 and b.chance(0.4)) else x
    need(3 <= x.ndim <= 5)
    channels = x.shape[1]
    divisors = [n for n in (2, 3, channels) if isinstance(channels, int) and n and channels % n == 0]
    groups = b.choice(divisors) if divisors and b.chance(0.5) else 1
    outputs = b.choice([1, 1, 2, 5, 16]) if groups > 1 else b.size()
    taps = [b.choice([1, 2, 3, 3, 5]) for _ in x.shape[2:]]
    slides = [slide(b, (0, 0, 0, 1, 1, 1, 2, 3, -1)) for _ in taps]
    if b.chance(0.3):
        return ops.conv_transpose(x, b.input([channels, outputs, *taps], x.dtype), slides, groups)
    return ops.conv(x, b.input([groups * outputs, channels // groups, *taps], x.dtype), slides, groups)


@family(5)
def pooling(b, x):
    windows = {axis: ops.Window(b.choice([1, 2, 3, 3, 5, 13]), *slide(b)) for axis in b.axes(x)[:3]}
    if b.chance(0.25):
        windows = {axis: window.rounded_up(x.shape[axis]) for axis, window in windows.items()}
    need(b.estimate(x.size) * math.prod(window.size for window in windows.values()) < 10 * MOST_ELEMENTS)
    return b.choice([ops.max_pool, ops.max_pool, ops.sum_pool, ops.average_pool, ops.unfold])(x, windows)


@family(2)
def cond(b, x):
    def branch():
        y = b.step(x)[0] if b.chance(0.8) else x
        y = b.convert(y, x.dtype) if dtypes.is_float(x.dtype) or is_exact(y) else x
        return [y if y.ndim == x.ndim else ops.reshape(y, [y.size, *[1] * (x.ndim - 1)]), x]

    need(x.ndim and b.trace in (current_trace(), current_trace().parent))
    return ops.cond(b.input([], "bool"), branch, branch)


@family(2)
def nonzero(b, x):
    need(x.ndim and is_exact(x) and b.estimate(x.size) < 3000)
    if b.chance(0.5):
        return ops.nonzero(x)
    axis = b.axis(x)
    return ops.take(x, *ops.nonzero(b.input([x.shape[axis]], "bool")), axis)


@family(3)
def along_an_axis(b, x):
    axis = b.axis(x)
    if b.chance(0.4):
        return ops.cumulative_sum(x, axis)
    if b.chance(0.4):
        need(b.estimate(x.shape[axis]) < 40)
        return ops.cumulative_prod(_near_one(x), axis)
    need(is_exact(x) and b.estimate(x.size) < 20_000)
    return b.choice([ops.sort, ops.argsort])(x, axis, descending=b.chance(0.5))


@family(3)
def scatter(b, x):
    axis, combine = b.axis(x), b.choice(["set", "set", "add", "add", "multiply", "maximum", "minimum"])
    need(x.dtype != bool or combine not in ("add", "multiply"))
    shape = [b.size() if i == axis else n for i, n in enumerate(x.shape)]
    updates = b.choice([x, x[::-1]]) if b.chance(0.3) else b.operand(shape, x.dtype)
    indices = b.indices([n if i == axis or b.chance(0.5) else 1 for i, n in enumerate(updates.shape)], x.shape[axis])
    return ops.put_along_axis(x, indices, _near_one(updates) if combine == "multiply" else updates, axis, combine)


@family(1)
def repeat(b, x):
    need(current_trace() is b.trace)
    turns = ops.fmod(b.input([], "int64"), 4)

    def turn(_, done, new, old):
        return [done + 1 < turns, done + 1, b.alike(new), b.choice([new, old])]

    return ops.while_loop(turn, [turns > 0, ops.asarray(0, "int64"), x, x])[1:][::-1]


@family(2)
def steering_derivatives(b, x):
    if b.chance(0.3):
        return ops.stop_gradient(x)
    need(current_trace() is b.trace)
    if b.chance(0.5):
        return ops.checkpoint(lambda: b.step(x))
    square = plait.custom_jvp(lambda x: x * x)
    square.defjvp(lambda primals, tangents: (square(*primals), 2 * primals[0] * tangents[0]))
    return square(ops.clip(floating(x), -9, 9))


@family(1)
def python(b, x):
    need(b.may_call_python and x.ndim)
    if b.chance(0.3):
        ops.report(lambda array: None, [x])
        return x
    if b.chance(0.5):
        return ops.apply(REPORT_COTANGENT, floating(x), function=lambda array: None)
    need(is_exact(x))
    return ops.callback(lambda array: [array[::-1]], [x.type], [ops.stop_gradient(x)])


@family(0.5)
def entropy(b, x):
    """Two draws are as good as never equal."""
    return ops.where(ops.entropy() == ops.entropy(), b.partner(x), x)


@family(1)
def conformed(b, x):
    """Two sizes that are equal, though only a run can show it."""
    axis = b.axis(x)
    need(not isinstance(x.shape[axis], int))
    return ops.maximum(x, ops.take(ops.flip(x, axis), *ops.nonzero(ops.iota(x.shape[axis]) >= 0), axis))


@family(2)
def scan(b, x):
    need(x.ndim and dtypes.is_float(x.dtype) and b.estimate(x.shape[0]) < 40)
    shared = b.operand(x.shape[1:], x.dtype)

    def turn(carry, row):
        return [ops.maximum(carry[0], row[0]), carry[0]], [carry[1] * shared]

    last, rows = ops.scan(turn, [shared, -shared], [x], x.shape[0], reverse=b.chance(0.5))
    return [*last, *rows]


@family(2)
def attention(b, x):
    need(x.ndim > 1 and dtypes.is_float(x.dtype))
    keys = b.size()
    need(b.estimate(x.size * keys) < 50 * MOST_ELEMENTS)
    k, v = (b.operand([*x.shape[:-2], keys, width], x.dtype) for width in (x.shape[-1], b.size()))
    return ops.softmax(ops.tanh(x) @ k.mT / 4) @ v


def windows(b, x):
    return {axis: ops.Window(b.choice([1, 2, 3, 5]), *slide(b)) for axis in b.axes(x)[:2]}


def summed_windows(b, x):
    return ops.sum_pool(x, windows(b, x))


@family(6)
def transposed_step(b, x):
    """The reverse derivative of an operator that is linear in `x`."""
    need(dtypes.is_float(x.dtype) and not b.trace.parent and current_trace() is b.trace)

    family = b.choice([slices, pad, concat, convolution, convolution, summed_windows, summed_windows, broadcast])
    y, pull = plait.vjp(lambda x: family(b, x), x)
    need(0 <= b.estimate(y.size) <= MOST_ELEMENTS)
    return pull(b.operand(y.shape, y.dtype))
