"""Builds random graphs, and compares their native code with the interpreter.

`python tests/fuzzing.py --seeds 0:1000` runs a sweep, and prints the graph of each seed that fails.

To add a family of operators, write a function from a `Builder` and a tensor to one or more tensors, and mark
it with `@family`. It may raise `Unsuitable`, or any plait error, to decline the tensor.
"""

import argparse
import faulthandler
import math
import multiprocessing
import random
import sys
import traceback
from dataclasses import replace
from typing import NamedTuple
from unittest import mock

import numpy as np

import plait
from plait import ops
from plait.backends.cpu.executable import CheckedExecutable, Executable
from plait.backends.cpu.image import Options
from plait.ir import dtypes, sizes
from plait.ir.graph import Graph, TensorType
from plait.ir.printer import show
from plait.ir.sizes import Symbol
from plait.kernel.target import runnable
from plait.ops import interpreter
from plait.ops.composite import Composite
from plait.ops.convolution import CONV
from plait.ops.linear import MATMUL
from plait.ops.nesting import HoldsGraphs
from plait.ops.ordered import CUMULATIVE_SUM
from plait.ops.primitive import Accuracy
from plait.ops.tracing import Trace, ancestors, current_trace
from plait.ops.windows import FOLD

FLOATS = ["float32"] * 8 + ["float64", "float64", "float16", "bfloat16"]
INTEGERS = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
DTYPES = FLOATS * 2 + INTEGERS + ["bool"] * 2
SHORT = [1, 1, 2, 2, 3, 3, 4, 5, 6, 7]
AROUND_VECTORS = [8, 9, 12, 15, 16, 17, 24, 31, 32, 33, 48, 65]
LONG = [130, 256, 300, 1100, 4200]
MOST_ELEMENTS = 300_000

FAMILIES = {}


def family(weight):
    def add(build):
        FAMILIES[build] = weight
        return build

    return add


class Unsuitable(Exception):
    """A family cannot be applied to the tensor that it was given."""


def need(condition):
    if not condition:
        raise Unsuitable


class Builder(random.Random):
    """The choices that make one graph."""

    def __init__(self, seed, trace):
        super().__init__(seed)
        self.trace = trace
        self.symbolic, self.large, self.empty = self.chance(0.4), self.chance(0.2), self.chance(0.1)
        #: The value of each input symbol in the first run.
        self.symbols = {}
        self.frozen = []
        self.tensors = []
        # Leaving most families out makes long runs of the others likely.
        share = self.choice([1, 0.5, 0.2])
        self.weights = [weight if self.chance(share) else weight / 100 for weight in FAMILIES.values()]

    def chance(self, probability):
        return self.random() < probability

    def length(self):
        if self.empty and self.chance(0.2):
            return 0
        return self.choice(LONG if self.large and self.chance(0.25) else self.choice([SHORT, AROUND_VECTORS]))

    def size(self):
        if not (self.symbolic and self.chance(0.5)):
            return self.length()
        symbol = Symbol(f"s{len(self.symbols)}")
        self.symbols[symbol] = self.length()
        return symbol

    def estimate(self, size):
        return sizes.substitute(size, {s: self.symbols.get(s, 30) for s in sizes.symbols_in([size])})

    def input(self, shape, dtype):
        need(sizes.symbols_in(shape) <= self.symbols.keys())
        need(all(0 <= self.estimate(n) <= MOST_ELEMENTS for n in (*shape, sizes.product(shape))))
        type = TensorType(dtypes.as_dtype(dtype), tuple(shape))
        if self.tensors and type.static_shape is not None and self.chance(0.4):
            self.frozen.append(len(self.trace.inputs))
        return self.trace.input(type)

    def operand(self, shape, dtype):
        """An input, which may have to be transposed first."""
        order = self.order(len(shape)) if self.chance(0.3) else range(len(shape))
        x = self.input([shape[axis] for axis in order], dtype)
        return ops.permute_dims(x, np.argsort(order).tolist())

    def partner(self, x):
        """Something that broadcasts against `x`: an earlier value, a number or a new input."""
        fitting = [y for y in self.tensors if y.ndim <= x.ndim and _fits(y.shape, x.shape)]
        if fitting and self.chance(0.5):
            return self.convert(self.choice(fitting), x.dtype)
        if self.chance(0.3):
            return ops.asarray(np.array(self.choice([0, 1, 2, 3])).astype(x.dtype))
        shape = [1 if self.chance(0.3) else n for n in x.shape]
        return self.operand(shape[self.choice([0, 0, self.randint(0, x.ndim)]) :], x.dtype)

    def convert(self, x, dtype):
        need(dtypes.is_float(dtypes.as_dtype(dtype)) or is_exact(x))
        return x.astype(dtype)

    def order(self, ndim):
        return self.sample(range(ndim), ndim)

    def axis(self, x):
        need(x.ndim)
        return self.randrange(x.ndim)

    def axes(self, x):
        need(x.ndim)
        return [x.ndim - 1] if self.chance(0.3) else self.sample(range(x.ndim), self.randint(1, x.ndim))

    def step(self, x):
        """The results of some family that takes `x`."""
        for build in self.choices(list(FAMILIES), self.weights, k=20):
            try:
                made = build(self, x)
            except (Unsuitable, plait.Error):
                continue
            made = [made] if isinstance(made, ops.Tensor) else list(made)
            if all(y.ndim <= 6 and 0 <= self.estimate(y.size) <= MOST_ELEMENTS for y in made):
                return made
        return [x]


def _fits(shape, target):
    return all(a in (1, b) for a, b in zip(reversed(shape), reversed(target), strict=False))


def is_exact(x):
    """Whether every implementation gives the same bits, so that a comparison or a floor may follow."""
    return not any(
        dtypes.is_float(value.type.dtype) and getattr(value.node.op, "accuracy", None) is Accuracy.ROUNDING
        for value in ancestors(x)
    )


def floating(x):
    return x if dtypes.is_float(x.dtype) else ops.clip(x.astype("float32"), -9, 9)


@family(8)
def smooth(b, x):
    functions = [
        *(ops.negative, ops.abs, ops.tanh, ops.erf, ops.relu, ops.sigmoid, ops.softplus, ops.gelu),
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


@family(14)
def arithmetic(b, x):
    functions = [ops.add, ops.add, ops.subtract, ops.multiply, ops.maximum, ops.minimum]
    if dtypes.is_float(x.dtype):
        functions.append(lambda x, y: x / (abs(y) + 1))
    return b.choice(functions)(*b.sample([x, b.partner(x)], 2))


@family(5)
def discontinuous(b, x):
    y = b.partner(x)
    need(is_exact(x) and is_exact(y))
    unary = [ops.floor, ops.ceil, ops.trunc, ops.round, ops.sign, ops.isnan, ops.bitwise_invert]
    binary = [ops.less, ops.less_equal, ops.equal, ops.not_equal, ops.fmod, ops.remainder]
    if not dtypes.is_float(x.dtype):
        binary += [ops.floor_divide, ops.truncate_divide, ops.pow, ops.bitwise_and, ops.bitwise_or]
        binary += [ops.bitwise_xor, ops.bitwise_left_shift, ops.bitwise_right_shift]
    return b.choice(unary)(x) if b.chance(0.3) else b.choice(binary)(x, y)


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
    need(x.shape[axis] != 0)
    return function(x, ops.fmod(b.input(shape, "int64"), x.shape[axis]), axis)


@family(9)
def reduction(b, x):
    def product(x, *args):
        # A product that overflows on the way depends on the order of its factors.
        return ops.prod(1 + ops.tanh(x) / 256 if dtypes.is_float(x.dtype) else x, *args)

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


def _slide(b, amounts=(0, 0, 1, 1, 2, 3)):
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
    slides = [_slide(b, (0, 0, 0, 1, 1, 1, 2, 3, -1)) for _ in taps]
    if b.chance(0.3):
        return ops.conv_transpose(x, b.input([channels, outputs, *taps], x.dtype), slides, groups)
    return ops.conv(x, b.input([groups * outputs, channels // groups, *taps], x.dtype), slides, groups)


@family(5)
def pooling(b, x):
    windows = {axis: ops.Window(b.choice([1, 2, 3, 3, 5, 13]), *_slide(b)) for axis in b.axes(x)[:3]}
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
    if b.chance(0.3):
        return ops.cumulative_sum(x, axis)
    if b.chance(0.3):
        need(is_exact(x) and b.estimate(x.size) < 20_000)
        return ops.sort(x, axis, descending=b.chance(0.5))
    need(x.shape[axis] != 0)
    shape = [b.size() if i == axis else n for i, n in enumerate(x.shape)]
    indices = ops.fmod(b.input(shape, "int64"), x.shape[axis])
    return ops.put_along_axis(x, indices, b.operand(shape, x.dtype), axis, b.choice(["set", "maximum"]))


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


@family(6)
def transposed_step(b, x):
    """The reverse derivative of an operator that is linear in `x`."""
    need(dtypes.is_float(x.dtype) and not b.trace.parent and current_trace() is b.trace)

    def summed_windows(b, x):
        return ops.sum_pool(x, {axis: ops.Window(b.choice([1, 2, 3, 5]), *_slide(b)) for axis in b.axes(x)[:2]})

    family = b.choice([slices, pad, concat, convolution, convolution, summed_windows, summed_windows, broadcast])
    y, pull = plait.vjp(lambda x: family(b, x), x)
    need(0 <= b.estimate(y.size) <= MOST_ELEMENTS)
    return pull(b.operand(y.shape, y.dtype))


class Case(NamedTuple):
    graph: Graph
    constants: dict
    options: Options
    #: For each run, all the inputs, frozen ones included.
    runs: list

    def __str__(self):
        shapes = [[x.shape for x in arrays] for arrays in self.runs]
        target, threads, *_ = self.options
        machine = f"{target.cpu}, {target.level2} bytes of cache, {threads} threads"
        return f"{show(self.graph)}\n{machine}, frozen {list(self.constants)}, shapes {shapes}"


def make_case(seed):
    with Trace(nested=False) as trace:
        b = Builder(seed, trace)
        while not b.tensors:
            shape = [b.length() for _ in range(b.choice([0, 1, 2, 2, 2, 3, 3, 3, 4, 4, 4, 5]))]
            if math.prod(n or 1 for n in shape) <= (MOST_ELEMENTS if b.large else 8000):
                names = {i: Symbol(f"n{i}") for i in range(len(shape)) if b.symbolic and b.chance(0.6)}
                b.symbols |= {symbol: shape[i] for i, symbol in names.items()}
                b.tensors.append(b.input([names.get(i, n) for i, n in enumerate(shape)], b.choice(DTYPES)))
        for _ in range(b.randint(1, b.choice([4, 8, 16]))):
            b.tensors += b.step(b.tensors[-1] if b.chance(0.8) else b.choice(b.tensors))
        graph = trace.finish([b.tensors[-1], *b.choices(b.tensors, k=b.choice([0, 0, 1, 3]))])

    numbers, special = np.random.default_rng(seed), b.chance(0.15)
    constants = {i: _array(numbers, graph.input_types[i], {}, special) for i in b.frozen}
    runs = [b.symbols, *({s: b.choice([n, n + 1, b.randint(0, n)]) for s, n in b.symbols.items()} for _ in "ab")]
    arrays = [
        [constants[i] if i in constants else _array(numbers, t, run, special) for i, t in enumerate(graph.input_types)]
        for run in runs[: 3 if b.symbols else 2]
    ]
    target = b.choice(list(runnable().values()))
    # With a small cache, even small products are cut into blocks.
    target = replace(target, level2=b.choice([8 << 10, 64 << 10, 1 << 20]))
    return Case(graph, constants, Options(target, b.randint(1, 3)), arrays)


def _array(numbers, type, values, special):
    shape = [max(sizes.substitute(n, values), 0) for n in type.shape]
    if type.dtype == bool:
        return np.array(numbers.random(shape) < 0.5)
    if dtypes.is_integer(type.dtype):
        return np.array(numbers.integers(-40, 40, shape)).astype(type.dtype)
    array = np.array(numbers.normal(size=shape))
    if special and array.size:
        array.flat[numbers.integers(array.size, size=2)] = numbers.choice([np.nan, np.inf, -np.inf, 0], 2)
    return array.astype(type.dtype)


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
        affected = op.accuracy is Accuracy.ROUNDING or any(id(x) in inexact for x in operands)
        if not affected or not dtypes.is_float(result.dtype):
            return results
        if not op.moves_only:
            exact = result.astype(np.float64)
            # The error of a sum goes with the size of its terms, however they cancel.
            wide = [np.abs(x.astype(np.float64)) for x in operands]
            scale = (
                evaluate(op, wide, attrs)[0] if op in (ops.sum, MATMUL, CONV, FOLD, CUMULATIVE_SUM) else np.abs(exact)
            )
            ulps = 2 * math.sqrt(operands[0].size / max(result.size, 1)) + 2 if op is ops.prod else 2
            error = ulps * _epsilon(dtypes.working(result.dtype)) * scale + _epsilon(result.dtype) * abs(exact)
            error = np.nan_to_num(error, posinf=0) * numbers.choice([-1.5, -1, 1, 1.5], result.shape)
            result = np.asarray(exact + error).astype(result.dtype)
        inexact[id(result)] = result
        return (result,)

    with mock.patch.object(interpreter, "evaluate", noisy), np.errstate(all="ignore"):
        return interpreter.interpret(graph, *arrays)


def tolerances(graph, arrays, wanted):
    """For each output, how far it may be off. That is zero unless it depends on something that rounds."""
    trials = [interpret_with_noise(graph, arrays, seed) for seed in range(3)]
    allowed = []
    for want, *others in zip(wanted, *trials, strict=True):
        with np.errstate(all="ignore"):
            spread = np.abs(np.array(others, np.float64) - want.astype(np.float64))
        allowed.append(4 * spread[np.isfinite(spread)].max(initial=0))
    return allowed


def assert_close(got, wanted, allowed):
    for position, (a, b, tolerance) in enumerate(zip(got, wanted, allowed, strict=True)):
        assert (a.dtype, a.shape) == (b.dtype, b.shape), f"output {position}"
        if dtypes.is_float(a.dtype):
            a, b = a.astype(np.float64), b.astype(np.float64)
            np.testing.assert_allclose(a, b, rtol=0, atol=tolerance, err_msg=f"output {position}")
        else:
            np.testing.assert_array_equal(a, b, err_msg=f"output {position}")


def check_case(case):
    """Asserts that both kinds of executable do as the interpreter does. Returns how many runs gave values."""
    executables = [kind(case.graph, case.constants, case.options) for kind in (CheckedExecutable, Executable)]
    compared = 0
    for arrays in case.runs:
        inputs = [x for position, x in enumerate(arrays) if position not in case.constants]
        try:
            wanted = interpreter.interpret(case.graph, *arrays)
        except plait.Error as error:
            wanted, refusal = None, error
        else:
            allowed = tolerances(case.graph, arrays, wanted)
            compared += 1
        for executable in executables:
            try:
                got = executable.run(executable.prepare([x.shape for x in inputs]), inputs)
            except plait.Error:
                if wanted is not None:
                    raise
            else:
                # An index need not be checked once nothing uses what it picks.
                assert wanted is not None or isinstance(refusal, IndexError), f"it ran in spite of {refusal}"
                if wanted is not None:
                    assert_close(got, wanted, allowed)
    return compared


def _check_seed(seed):
    faulthandler.enable()
    faulthandler.dump_traceback_later(30, exit=True)
    try:
        check_case(make_case(seed))
    except Exception:
        traceback.print_exc(limit=-4)
        sys.exit(1)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", default="0:1000", metavar="A:B")
    seeds, failed = range(*map(int, parser.parse_args().seeds.split(":"))), []
    dtypes.bfloat16()
    check_case(make_case(0))  # So that no child has to import or set up anything.
    for seed in seeds:
        # In a process of its own, since touching a guard page ends it.
        child = multiprocessing.get_context("fork").Process(target=_check_seed, args=(seed,))
        child.start()
        child.join()
        if child.exitcode:
            failed.append(seed)
            print(f"seed {seed} ended with status {child.exitcode}:\n{make_case(seed)}\n", flush=True)
    print(f"{len(failed)} of {len(seeds)} seeds failed: {failed}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
