"""A model: named inputs and outputs, weights, and the graphs that join them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from plait import ops
from plait.api.compiled import CompiledModel
from plait.api.inputs import Port, as_input, as_inputs, describe, in_order, require_same_kind
from plait.api.variants import Variant, Variants
from plait.errors import ArgumentError
from plait.ir.dtypes import Array
from plait.ir.graph import quoted
from plait.ops import Tensor
from plait.ops.interpreter import interpret
from plait.ops.tracing import current_trace, instantiate, replay
from plait.state.module import Module
from plait.state.variable import Variable, epoch


class Model(Module):
    """A function of named tensors, with its weights. Get one from `plait.load`.

    `inputs` and `outputs` map names to types, which have a `dtype` and a `shape`.
    """

    def __init__(
        self,
        inputs: Mapping[str, Port],
        outputs: Mapping[str, Port],
        weights: Mapping[str, Variable],
        variants: Variants,
    ) -> None:
        self.inputs, self.outputs = dict(inputs), dict(outputs)
        self._weights, self._variants = weights, variants
        self._compiled: tuple[int, CompiledModel] | None = None

    def __repr__(self) -> str:
        return f"Model({describe(self.inputs)} -> {describe(self.outputs)})"

    def _members(self) -> Mapping[str, Any]:
        return self._weights

    def compile(self, *, threads: int | None = None, checked: bool = False) -> CompiledModel:
        """Native code with the weights as they are now, for inputs of any free size.

        `threads` defaults to the cores that the process may use. `checked` is for hunting faults in the
        compiler: it is slow, and puts guard pages around every buffer.
        """
        weights = {weight: weight.value for weight in self._weights.values()}
        return CompiledModel(self.inputs, self.outputs, self._variants, weights, threads, checked)

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        """Runs native code. It is compiled on first use, and again after a weight has changed."""
        now, last = epoch(), self._compiled
        if last is None or last[0] != now:
            last = self._compiled = (now, last[1] if last and last[1]._is_current() else self.compile())
        return last[1].run(inputs)

    def interpret(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        """Runs the model with NumPy alone: slow, and meant for checking."""
        results = self._interpret(as_inputs(self._variants.declared, inputs))
        return {name: np.array(result, order="C") for name, result in zip(self.outputs, results, strict=True)}

    def _interpret(self, arrays: Sequence[Array]) -> Sequence[Array]:
        def attempt(variant: Variant) -> Sequence[Array]:
            return interpret(variant.graph, *arrays, *(weight.value.compute() for weight in variant.weights))

        return self._variants.run(arrays, attempt)

    def forward(self, *args: Any, **kwargs: Any) -> Tensor | tuple[Tensor, ...]:
        """The model as a function of Tensors, given by position or by name."""
        ports = self._variants.declared
        if len(args) > len(ports):
            raise ArgumentError(f"the model takes {describe(ports)}, but got {len(args)} inputs.")
        given = dict(zip(ports, args, strict=False))
        if twice := given.keys() & kwargs.keys():
            raise ArgumentError(f"input {quoted(twice.pop())} is given both by position and by name.")
        values = in_order(ports, given | kwargs)
        tensors = [
            _as_tensor(name, port, value) for (name, port), value in zip(ports.items(), values, strict=True)
        ]
        if current_trace() is None:
            results = [ops.constant(array) for array in self._interpret([x.compute() for x in tensors])]
        else:
            results = self._inline(tensors)
        return results[0] if len(results) == 1 else tuple(results)

    def _inline(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        types = [x.type for x in tensors]
        arrays = [
            array if (array := ops.known(x)) is not None and array.dtype != object else None for x in tensors
        ]
        variant = self._variants.find(types, arrays)
        operands = [*tensors, *(weight.value for weight in variant.weights)]
        return replay(instantiate(variant.graph, types), operands)


def _as_tensor(name: str, port: Port, value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        return ops.asarray(as_input(name, port, value))
    require_same_kind(name, port, value.type)
    return value.astype(port.dtype or value.dtype)
