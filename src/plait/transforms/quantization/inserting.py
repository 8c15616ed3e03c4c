"""Builds a graph again with its layers quantised."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from plait import ops
from plait.ir import dtypes
from plait.ir.graph import Node, Value
from plait.ir.sizes import Shape
from plait.ops import Tensor
from plait.ops.checks import RETYPE
from plait.ops.interpreter import interpret
from plait.ops.linear import MATMUL
from plait.ops.origins import originating
from plait.ops.quantization import centred, fake_quantize, integer_matmul, quantize_dynamically, straight_through
from plait.ops.shapes import RESHAPE, TRANSPOSE
from plait.ops.slicing import CONCAT
from plait.ops.tracing import Trace
from plait.ops.windows import MAX_POOL
from plait.transforms.quantization.encodings import ZERO, Bytes, Encoded, Format, UnsignedBytes, encode, row_codes
from plait.transforms.quantization.layers import Kind, Layer, Survey, Weight, row_indices, unshaped

#: A format for the weight alone, or int8 for it and the activation, whose range is fixed or found in each run:
#: for the whole tensor, or for each row.
Choice: TypeAlias = Format | Literal["static", "dynamic", "per-row"]
#: A layer that is left out stays in float.
Plan: TypeAlias = Mapping[Layer, Choice]

# How far back from a layer its codes are passed on. Real models need three steps or so.
_MOST_STEPS_BACK = 8


class Grid(NamedTuple):
    """The values that the uint8 codes of an activation stand for."""

    scale: float
    zero: int

    def tensors(self) -> tuple[Tensor, Tensor]:
        return ops.asarray(self.scale, dtypes.float32), ops.asarray(self.zero, dtypes.uint8)


def format_of(choice: Choice) -> Format:
    return "uint8" if choice == "static" or choice == "dynamic" or choice == "per-row" else choice


def formats_of(plan: Plan) -> dict[Layer, Format]:
    """Signed bytes are quicker to decode. But a weight that is stored unsigned for one layer serves the others too."""
    formats = {layer: format_of(choice) for layer, choice in plan.items()}
    unsigned = {layer.weight for layer, format in formats.items() if format == "uint8"}
    return formats | {x: "uint8" for x, format in formats.items() if format == "int8" and x.weight in unsigned}


def effective(plan: Plan) -> Plan:
    """Without the sums whose codes no product would read, which would lose accuracy for nothing."""
    read = {layer.activation for layer, choice in plan.items() if layer.kind is Kind.PRODUCT and choice == "static"}
    return {layer: choice for layer, choice in plan.items() if layer.kind is not Kind.SUM or layer.activation in read}


class Quantizer:
    """Each of its methods evaluates the surveyed graph, changed, in the open trace."""

    def __init__(self, survey: Survey, grids: Mapping[Value, Grid]) -> None:
        self.survey, self.grids = survey, grids
        self._stored: dict[tuple[Weight, Format], Encoded] = {}

    def quantized(self, plan: Plan, inputs: Sequence[Tensor]) -> list[Tensor]:
        """With codes in place of the planned layers' weights."""
        return _Rebuilder(self, inputs).following(plan)

    def simulated(self, plan: Plan, inputs: Sequence[Tensor]) -> list[Tensor]:
        """The same in floats. Weights stay inputs, and derivatives pass straight through all rounding."""
        return _Simulator(self, inputs).following(plan)

    def switched(self, switches: Mapping[tuple[Layer, Choice], Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
        """With the error of each choice, times its scalar switch, added where the layer would make it."""
        builder = _Rebuilder(self, inputs)
        at: dict[Node, list[tuple[Layer, Choice]]] = defaultdict(list)
        for option in switches:
            at[option[0].node].append(option)

        def step(node: Node, operands: list[Tensor]) -> Sequence[Tensor]:
            exact = list(operands)
            for layer, choice in at[node]:
                if layer.kind is Kind.WEIGHT:
                    error = builder.weight(layer, choice) - exact[layer.position]
                    operands[layer.position] += switches[layer, choice] * error
            results = list(ops.apply_all(node.op, operands, node.attrs))
            first = results[:1]
            for layer, choice in at[node]:
                if layer.kind is not Kind.WEIGHT:
                    error = builder.apply(node, list(exact), {layer: choice})[0] - first[0]
                    results[0] += switches[layer, choice] * ops.stop_gradient(error)
            return results

        return builder.run(step)

    def stored(self, weight: Weight, format: Format) -> Encoded:
        if (weight, format) not in self._stored:
            exact = self.survey.fixed[weight.value]
            with Trace(nested=False) as trace:
                encoded = encode(trace.input(exact.type), weight.axis, format)
                parts = {name: x for name, x in encoded._asdict().items() if isinstance(x, Tensor)}
                arrays = interpret(trace.finish(parts.values()), exact.compute())
            constants: dict[str, Any] = dict(
                zip(parts, map(ops.constant, map(np.ascontiguousarray, arrays)), strict=True)
            )
            self._stored[weight, format] = encoded._replace(**constants)
        return self._stored[weight, format]


class _Rebuilder:
    def __init__(self, quantizer: Quantizer, inputs: Sequence[Tensor]) -> None:
        self._quantizer, self._graph = quantizer, quantizer.survey.graph
        self._tensors = dict(zip(self._graph.inputs, inputs, strict=True))
        self._on_grid: dict[tuple[Value, Grid], Tensor] = {}
        self._dynamic: dict[Value, tuple[Tensor, ...]] = {}
        self._by_row: dict[tuple[Value, Shape], tuple[Tensor, Tensor]] = {}
        self._formats: Mapping[Layer, Format] = {}
        self._reads_as_codes: Counter[Value] = Counter()

    def run(self, step: Callable[[Node, list[Tensor]], Sequence[Tensor]]) -> list[Tensor]:
        for node in self._graph.nodes:
            with originating(node.origin):
                results = step(node, [self._tensors[value] for value in node.operands])
            self._tensors.update(zip(node.results, results, strict=True))
        return [self._tensors[value] for value in self._graph.outputs]

    def following(self, plan: Plan) -> list[Tensor]:
        self._formats = formats_of(plan)
        at: dict[Node, dict[Layer, Choice]] = defaultdict(dict)
        for layer, choice in plan.items():
            at[layer.node][layer] = choice
            self._reads_as_codes[layer.node.operands[layer.reads]] += choice == "static"
        return self.run(lambda node, operands: self.apply(node, operands, at[node]))

    def apply(self, node: Node, operands: list[Tensor], plan: Plan) -> Sequence[Tensor]:
        for layer, choice in plan.items():
            if (result := self._whole(layer, choice)) is not None:
                return [result]
            if layer.weight:
                operands[layer.position] = self.weight(layer, choice)
            position = layer.reads
            if choice == "static":
                operands[position] = self._rounded(node.operands[position], self._quantizer.grids[layer.activation])
            elif choice == "dynamic":
                operands[position] = self._rounded_dynamically(node.operands[position])
            elif choice == "per-row":
                operands[position] = self._rounded_by_row(node.operands[position])
        return ops.apply_all(node.op, operands, node.attrs)

    def _whole(self, layer: Layer, choice: Choice) -> Tensor | None:
        """The result of a layer that other runtimes would be slow at, were only its operands replaced."""
        if layer.kind is Kind.TABLE:
            column = row_indices(layer.node)
            assert column is not None
            indices = self._tensors[column]
            return self._encoded(layer, choice).rows(ops.reshape(indices, indices.type.shape[:1])).decoded()
        if choice in ("dynamic", "per-row") and layer.node.op is MATMUL:
            as_codes = self._dynamic_codes if choice == "dynamic" else self._row_codes
            codes, scale, zero = as_codes(layer.node.operands[0])
            weight = self._encoded(layer, choice)
            assert isinstance(weight, UnsignedBytes)
            return integer_matmul(codes, weight.codes, zero, ops.asarray(ZERO, dtypes.uint8)) * (scale * weight.scales)
        return None

    def weight(self, layer: Layer, choice: Choice) -> Tensor:
        encoded = self._encoded(layer, choice)
        is_bytes = isinstance(encoded, Bytes | UnsignedBytes)
        return encoded.decoded().mT if _is_turned(layer) and not is_bytes else encoded.decoded()

    def _encoded(self, layer: Layer, choice: Choice) -> Encoded:
        """Bytes come turned as the layer takes them, since runtimes look for a product straight after their scaling."""
        assert layer.weight is not None
        stored = self._quantizer.stored(layer.weight, self._formats.get(layer, format_of(choice)))
        if isinstance(stored, Bytes | UnsignedBytes) and _is_turned(layer):
            return stored._replace(codes=stored.codes.mT, axis=1 - stored.axis)
        return stored

    def _rounded(self, value: Value, grid: Grid, steps_back: int = _MOST_STEPS_BACK) -> Tensor:
        """What only moves or picks elements is done on codes: its operands are rounded too, to the same effect."""
        if (value, grid) not in self._on_grid:
            node, x = value.node, self._tensors[value]
            wanted_as_floats = self._quantizer.survey.uses[value] > max(self._reads_as_codes[value], 1)
            passes = node.op in (RESHAPE, RETYPE) or (node.op in (TRANSPOSE, CONCAT, MAX_POOL) and not wanted_as_floats)
            if passes and steps_back:
                with originating(node.origin):
                    operands = [self._rounded(operand, grid, steps_back - 1) for operand in node.operands]
                    x = ops.apply(node.op, *operands, **node.attrs)
            self._on_grid[value, grid] = self._round(x, *grid.tensors())
        return self._on_grid[value, grid]

    def _round(self, x: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
        return ops.dequantize(ops.quantize(x, scale, zero, zero.dtype), scale, zero)

    def _rounded_dynamically(self, value: Value) -> Tensor:
        return ops.dequantize(*self._dynamic_codes(value))

    def _dynamic_codes(self, value: Value) -> tuple[Tensor, Tensor, Tensor]:
        if (source := unshaped(value)) not in self._dynamic:
            self._dynamic[source] = quantize_dynamically(self._tensors[source])
        codes, scale, zero = self._dynamic[source]
        return ops.reshape(codes, value.type.shape), scale, zero

    def _row_codes(self, value: Value) -> tuple[Tensor, Tensor, Tensor]:
        """Layers that read one activation as rows of the same length share its codes."""
        if (key := (unshaped(value), value.type.shape)) not in self._by_row:
            self._by_row[key] = row_codes(self._tensors[value])
        return *self._by_row[key], ops.asarray(ZERO, dtypes.uint8)

    def _rounded_by_row(self, value: Value) -> Tensor:
        codes, scales, zero = self._row_codes(value)
        return straight_through(centred(codes, zero) * scales, self._tensors[value])


class _Simulator(_Rebuilder):
    def _whole(self, layer: Layer, choice: Choice) -> None:
        return None

    def weight(self, layer: Layer, choice: Choice) -> Tensor:
        assert layer.weight is not None
        exact = self._tensors[layer.weight.value]
        rounded = straight_through(encode(exact, layer.weight.axis, format_of(choice)).decoded(), exact)
        return rounded.mT if _is_turned(layer) else rounded

    def _round(self, x: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
        return fake_quantize(x, scale, zero)

    def _rounded_dynamically(self, value: Value) -> Tensor:
        return straight_through(super()._rounded_dynamically(value), self._tensors[value])


def _is_turned(layer: Layer) -> bool:
    return layer.weight is not None and layer.weight.value != layer.node.operands[layer.position]
