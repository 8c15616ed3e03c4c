"""A model: named inputs and outputs, weights, and the graphs that join them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from plait.api.inputs import as_input, in_order
from plait.ir.dtypes import Array
from plait.ir.graph import type_of
from plait.ops.interpreter import interpret
from plait.state.module import Module


class Model(Module):
    """A function of named tensors. Get one from `plait.load`."""

    def __init__(self, inputs, outputs, weights, variants) -> None:
        self.inputs, self.outputs, self._weights, self._variants = inputs, outputs, weights, variants

    def interpret(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        """Runs the model with NumPy alone: slow, and meant for checking."""
        values = in_order(self.inputs, inputs)
        arrays = [as_input(*port, value) for port, value in zip(self.inputs.items(), values, strict=True)]
        variant = self._variants.find([type_of(array) for array in arrays], arrays)
        results = interpret(variant.graph, *arrays, *(weight.value.compute() for weight in variant.weights))
        return {name: np.array(result, order="C") for name, result in zip(self.outputs, results, strict=True)}
