"""The random choices that make one graph.

To add a family of operators, write a function from a `Builder` and a tensor to one or more tensors, and mark
it with `@family`. It may raise `Unsuitable`, or any plait error, to decline the tensor.
"""

import random

import numpy as np

import plait
from plait import ops
from plait.ir import dtypes, sizes
from plait.ir.graph import TensorType
from plait.ir.sizes import Symbol
from plait.ops.primitive import Accuracy
from plait.ops.tracing import ancestors

FLOATS = ["float32"] * 8 + ["float64", "float64", "float16", "bfloat16"]
INTEGERS = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
NUMBERS = FLOATS * 2 + INTEGERS
DTYPES = NUMBERS + ["bool"] * 2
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

    def __init__(self, seed, trace, may_call_python):
        super().__init__(seed)
        self.trace, self.may_call_python = trace, may_call_python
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

    def input(self, shape, dtype, frozen=0.4):
        """`frozen` is the chance that its value is known when compiling."""
        need(sizes.symbols_in(shape) <= self.symbols.keys())
        need(all(0 <= self.estimate(n) <= MOST_ELEMENTS for n in (*shape, sizes.product(shape))))
        type = TensorType(dtypes.as_dtype(dtype), tuple(shape))
        if self.trace.inputs and type.static_shape is not None and self.chance(frozen):
            self.frozen.append(len(self.trace.inputs))
        return self.trace.input(type)

    def first_input(self, shape, dtype, fixed=()):
        """An input with these sizes in the first run, and then the `fixed` ones, which are never symbols."""
        names = {i: Symbol(f"n{i}") for i in range(len(shape)) if self.symbolic and self.chance(0.6)}
        self.symbols |= {symbol: shape[i] for i, symbol in names.items()}
        return self.input([*(names.get(i, n) for i, n in enumerate(shape)), *fixed], dtype, frozen=0)

    def operand(self, shape, dtype, frozen=0.4):
        """An input, which may have to be transposed first."""
        order = self.order(len(shape)) if self.chance(0.3) else range(len(shape))
        x = self.input([shape[axis] for axis in order], dtype, frozen)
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

    def constant(self, shape, dtype, choices):
        need(all(isinstance(n, int) for n in shape))
        return ops.constant(np.array(self.choices(choices, k=sizes.product(shape))).reshape(shape).astype(dtype))

    def indices(self, shape, length):
        need(length != 0)
        return ops.fmod(self.input(shape, "int64"), length)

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

    def step(self, x, among=None):
        """The results of some family that takes `x`."""
        for build in self.choices(among or list(FAMILIES), None if among else self.weights, k=20):
            try:
                made = build(self, x)
            except (Unsuitable, plait.Error):
                continue
            made = [made] if isinstance(made, ops.Tensor) else list(made)
            if all(y.ndim <= 6 and 0 <= self.estimate(y.size) <= MOST_ELEMENTS for y in made):
                return made
        return [x]

    def alike(self, x):
        """A result of some family that has the type of `x`."""
        return next((y for _ in range(5) for y in self.step(x) if y.type == x.type), x)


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
