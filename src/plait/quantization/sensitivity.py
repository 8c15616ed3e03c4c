"""Estimates how much error each choice for each layer would cause in the outputs, with one compilation for all.

A graph is built in which a switch scales the error of each choice. Take the product of the outputs with random
signs: the mean square of its derivative by a switch is the squared error of that choice, to first order. One
backward pass gives that derivative for all the switches.
"""

from collections.abc import Callable, Sequence
from itertools import cycle
from typing import TypeAlias

import numpy as np

from plait import ops, random
from plait.api.derivatives import grad
from plait.errors import UnsupportedError
from plait.ir import dtypes
from plait.ir.dtypes import Array
from plait.ir.graph import Graph, TensorType, type_of
from plait.ops import Tensor
from plait.ops.tracing import record
from plait.options import CompileOptions
from plait.quantization.calibration import Sample
from plait.runtime.program import Dispatcher, Program
from plait.transforms.quantization.inserting import Choice, Quantizer
from plait.transforms.quantization.layers import Layer

Option: TypeAlias = tuple[Layer, Choice]
#: From the outputs on each sample to their error.
Judge: TypeAlias = Callable[[Sequence[Sequence[Array]], Sequence[Sequence[Array]]], float]

# The estimate of an error is then within a tenth or so.
_PROBES = 64
_MOST_SAMPLES_FOR_EACH = 16
_SWITCH = TensorType(dtypes.float32, ())


def runner(graph: Graph, weights: Sequence[Array], threads: int | None) -> Callable[[Sequence[Array]], list[Array]]:
    """Runs `graph`, whose last inputs are frozen at `weights`, on arrays that are known to fit the others."""
    program = Program(graph, dict(enumerate(weights, len(graph.inputs) - len(weights))))
    return Dispatcher(program, CompileOptions(threads)).run


def sensitivities(
    quantizer: Quantizer,
    options: Sequence[Option],
    weights: Sequence[Array],
    samples: Sequence[Sample],
    judge: Judge,
    threads: int | None,
) -> dict[Option, float]:
    """The relative error that each option alone would cause. Without a derivative, each is switched on in turn."""
    graph, count = quantizer.survey.graph, len(options)

    def outputs(*given: Tensor) -> list[Tensor]:
        return quantizer.switched(dict(zip(options, given, strict=False)), given[count:])

    def slopes(keys: Tensor, *given: Tensor) -> Sequence[Tensor]:
        found: Sequence[Tensor] = grad(lambda on: _probed(outputs(*on, *given[count:]), keys))(given[:count])
        return found

    types, off = [*[_SWITCH] * count, *graph.input_types], np.zeros(count)
    keys = np.random.default_rng(0).integers(2**64, size=(_PROBES, len(graph.outputs), 2), dtype=np.uint64)
    try:
        run = runner(record(slopes, [type_of(keys[0]), *types]), weights, threads)
        found = [run([own, *_scalars(off), *sample]) for own, sample in zip(keys, cycle(samples))]
        errors = np.sqrt(np.mean(np.square(found, dtype=np.float64), 0))
    except UnsupportedError:  # Of a loop, only the run may tell that it has no derivative.
        errors = np.zeros(count)
    if not (errors.any() and np.isfinite(errors).all()):
        run, few = runner(record(outputs, types), weights, threads), samples[:_MOST_SAMPLES_FOR_EACH]
        exact = [run([*_scalars(off), *sample]) for sample in few]
        switched = ([run([*_scalars(on), *sample]) for sample in few] for on in np.eye(count, dtype=np.float32))
        errors = np.array([judge(exact, got) for got in switched])
    return dict(zip(options, np.nan_to_num(errors, nan=1, posinf=1).tolist(), strict=True))


def _scalars(numbers: Array) -> list[Array]:
    return [np.array(number, np.float32) for number in numbers.flat]


def _probed(outputs: Sequence[Tensor], keys: Tensor) -> Tensor:
    """The product of the float outputs, each scaled to unit length, with random signs."""
    floats = [x.astype(dtypes.float32) for x in outputs if dtypes.is_float(x.dtype)]
    if not floats:
        raise UnsupportedError("integers have no derivative.")
    total = ops.asarray(0.0)
    for position, x in enumerate(floats):
        signs = random.bernoulli(keys[position], shape=x.shape)
        length = ops.stop_gradient(ops.sqrt(ops.sum(x * x)))
        total += ops.sum(ops.where(signs, x, -x)) / ops.where(length > 0, length, 1)
    return total
