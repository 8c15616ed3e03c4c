"""Orders the layers by the error that they cause for what they save, and finds how many must give way."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from plait.ir import sizes
from plait.ir.sizes import Size, Symbol, typical
from plait.ops.convolution import CONV
from plait.ops.linear import MATMUL
from plait.ops.primitive import Primitive
from plait.quantization.sensitivity import Option
from plait.transforms.quantization.encodings import BYTES
from plait.transforms.quantization.inserting import Choice, Plan, effective, format_of
from plait.transforms.quantization.layers import Kind, Layer

#: For each method, what a layer falls back on, in order. After the last comes float.
METHODS: dict[str, tuple[Choice, ...]] = {
    "auto": ("static", "per-row", "int8"),
    "static": ("static", "int8"),
    "dynamic": ("dynamic", "int8"),
    "per-row": ("per-row", "int8"),
    "int8": ("int8",),
    "int4": ("int4", "int8"),
    "float16": ("float16",),
    "bfloat16": ("bfloat16",),
}
# A rough share of a float layer's time. Only the order of the layers depends on these numbers.
_TIME: dict[Choice | None, float] = {"static": 0.3, "dynamic": 0.4, "per-row": 0.4}
# Storing a float and reading it again takes as long as this many operations of a product.
_WORK_OF_A_SUM = 30
# A plan that uses this much of the budget is not worth another compilation to improve.
_CLOSE_ENOUGH = 0.9
_GUESSES = 4


def choices_for(layer: Layer, method: str) -> list[Choice]:
    def suits(choice: Choice) -> bool:
        if choice == "per-row":
            return layer.takes_codes and layer.node.op is MATMUL
        if choice not in ("static", "dynamic"):
            return layer.weight is not None
        if method == "auto" and layer.node.op is CONV:
            # Depthwise convolutions gain nothing from integers, and the others seldom need a range for each input.
            is_depthwise = layer.node.attrs["groups"] > 1 and layer.node.operands[1].type.shape[1] == 1
            return layer.takes_codes and choice == "static" and not is_depthwise
        return layer.takes_codes and (choice == "static" or layer.kind is Kind.PRODUCT)

    return list(filter(suits, METHODS[method]))


class _Step(NamedTuple):
    """One layer goes to a higher precision."""

    layer: Layer
    #: None for float.
    choice: Choice | None
    squared_error_saved: float
    cost: float


class Plans:
    """From the cheapest plan on, with one layer giving way in each. The last takes only the safest of all choices."""

    def __init__(self, errors: Mapping[Option, float], lengths: Mapping[Symbol, Size]) -> None:
        ladders: dict[Layer, dict[Choice | None, float]] = {}
        for (layer, choice), error in errors.items():
            ladders.setdefault(layer, {})[choice] = error**2
        work = {layer: typical(sizes.substitute(_work(layer), lengths)) for layer in ladders}
        all_work, all_bytes = sum(work.values()) or 1, sum(_bytes(layer, None) for layer in ladders)

        def steps(layer: Layer) -> Iterator[_Step]:
            """A layer's cost is its share of the float model's time, plus its share of the size."""
            squared = ladders[layer] | {None: 0}
            costs = {c: _TIME.get(c, 1) * work[layer] / all_work + _bytes(layer, c) / all_bytes for c in squared}
            now, *later = squared
            while later:
                step = max(
                    (_Step(layer, c, squared[now] - squared[c], costs[c] - costs[now]) for c in later), key=_yield
                )
                now, *later = later[later.index(step.choice) :]
                yield step

        self._first = {layer: next(iter(ladder)) for layer, ladder in ladders.items()}
        order = sorted((step for layer in ladders for step in steps(layer)), key=_yield, reverse=True)
        last = max(i for i, step in enumerate(order) if step.layer.weight)
        self._steps = order[:last]
        remaining = reversed(list(accumulate(step.squared_error_saved for step in reversed(order))))
        #: The error that the sensitivities foretell for each plan.
        self.expected = [math.sqrt(max(squared, 0)) for squared in remaining][: last + 1]
        self._safest = min((option for option in errors if option[0].weight), key=errors.__getitem__)
        self.expected.append(errors[self._safest])

    def __getitem__(self, number: int) -> Plan:
        if number == len(self.expected) - 1:
            return dict([self._safest])
        chosen = self._first | {step.layer: step.choice for step in self._steps[:number]}
        return effective({layer: choice for layer, choice in chosen.items() if choice})


def _yield(step: _Step) -> float:
    return step.squared_error_saved / max(step.cost, 1e-12)


def _work(layer: Layer) -> Size:
    node = layer.node
    if layer.kind is Kind.PRODUCT and isinstance(node.op, Primitive):
        return node.op.cost([value.type for value in node.operands], node.types, node.attrs)
    return _WORK_OF_A_SUM * node.types[0].size if layer.kind is Kind.SUM else 0


def _bytes(layer: Layer, choice: Choice | None) -> float:
    if layer.weight is None:
        return 0
    stored = layer.weight.source.type
    return int(stored.size) * (BYTES[format_of(choice)] if choice else stored.dtype.itemsize)


def first_within(budget: float, expected: Sequence[float], measure: Callable[[int], float]) -> int | None:
    """The number of an early plan whose measured error is within the budget. None if even the last one's is not.

    Each measurement costs a compilation. So the next guess interpolates, by the expected errors, between the
    latest plan that failed and the earliest that passed, which at first is the float model.
    """
    failed, passed, over, under = -1, len(expected), math.inf, 0.0
    guess, guesses = 0, 0
    while True:
        error, guesses = measure(guess), guesses + 1
        if error <= budget:
            passed, under = guess, error
        else:
            failed, over = guess, error
        found = passed < len(expected)
        if passed == failed + 1 or (found and (under >= _CLOSE_ENOUGH * budget or guesses > _GUESSES)):
            return passed if found else None
        low = expected[passed] if found else 0
        aim = low + (expected[failed] - low) * (budget * (1 + _CLOSE_ENOUGH) / 2 - under) / (over - under)
        guess = next((i for i in range(failed + 1, passed) if expected[i] <= aim), passed - 1)
        if not math.isfinite(over):
            guess = (failed + passed) // 2
        elif guesses >= _GUESSES and not found:
            guess = max(guess, (failed + passed) // 2)
