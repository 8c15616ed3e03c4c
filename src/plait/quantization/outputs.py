"""Tells which outputs of a model are decisions, from their names, their values and the operators that make them.

The result of a last layer may be logits, an embedding or a regression, and nothing in a graph says which. In doubt
it counts as logits: that mistake costs some size and speed, while the other would cost right answers.
"""

import re
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from plait import ops
from plait.errors import ArgumentError, DTypeError
from plait.ir import dtypes
from plait.ir.dtypes import Array
from plait.ir.graph import Node, TensorType, Value, quoted, subgraphs
from plait.ops.convolution import CONV, CONV_TRANSPOSE
from plait.ops.elementwise import BITCAST, CAST
from plait.ops.linear import MATMUL
from plait.ops.quantization import QUANTIZE
from plait.quantization.decisions import Kind, Rule
from plait.quantization.judging import Results
from plait.transforms.quantization.layers import Survey, unshaped

_SCORE_NAMES = re.compile("logit|prob|score", re.IGNORECASE)
_OTHER_NAMES = re.compile(
    "embed|hidden|feature|pooler|latent|present|cache|attention|audio|wav|spectro|box", re.IGNORECASE
)
_PRODUCTS = (MATMUL, CONV, CONV_TRANSPOSE)
_NORMALISING = ("standardize", "sqrt")
_BOUNDING = ("softmax", "sigmoid", "exp", "tanh", "erf", "minimum", "where")
# Wide enough for the rounding of bfloat16.
_SUM_TOLERANCE = 0.01


def require_classes(classes: Any, outputs: Mapping[str, TensorType]) -> None:
    if not isinstance(classes, Mapping):
        raise DTypeError(f"classes must be a dict from the names of outputs to axes, but got {classes!r}.")
    for name, axis in classes.items():
        if name not in outputs:
            known = ", ".join(map(quoted, outputs))
            raise ArgumentError(f"classes names {quoted(name)}, but the model's outputs are {known}.")
        type = outputs[name]
        is_whole = isinstance(axis, Integral) and not isinstance(axis, bool)
        if axis is not None and not (is_whole and -type.ndim <= int(axis) < type.ndim):
            raise ArgumentError(f"classes needs an axis or None for output {quoted(name)} {type}, but got {axis!r}.")


def find_rules(
    survey: Survey, names: Sequence[str], results: Results, classes: Mapping[str, int | None]
) -> dict[str, Rule]:
    """The rule of each output that holds decisions. `results` are the float model's, and `classes` the user's word."""
    rules = {}
    for name, output, seen in zip(names, survey.graph.outputs, zip(*results, strict=True), strict=True):
        if not (arrays := [array for array in seen if array.size]):
            continue
        if name in classes:
            rule = _stated_rule(survey, output, classes[name], arrays)
        elif dtypes.is_float(output.type.dtype):
            rule = _rule_of_floats(survey, name, output, arrays)
        else:
            rule = Rule(Kind.LABEL) if _holds_labels(survey, output) else None
        if rule:
            rules[name] = rule
    return rules


def _stated_rule(survey: Survey, output: Value, axis: int | None, arrays: Sequence[Array]) -> Rule | None:
    if axis is None:
        return None
    kind = Kind.THRESHOLD if output.type.shape[axis] == 1 else Kind.TOP_CLASS
    return Rule(kind, int(axis) % output.type.ndim, _are_probabilities(_tail(survey, output, of_floats=True), arrays))


def _rule_of_floats(survey: Survey, name: str, output: Value, arrays: Sequence[Array]) -> Rule | None:
    is_named_scores = bool(_SCORE_NAMES.search(name))
    if output in survey.fixed or (_OTHER_NAMES.search(name) and not is_named_scores):
        return None
    tail = _tail(survey, output, of_floats=True)
    are_probabilities = _are_probabilities(tail, arrays)
    if (axis := _softmax_axis(arrays, are_probabilities)) is not None:
        return Rule(Kind.TOP_CLASS, axis, are_probabilities)
    if not is_named_scores and _are_features(survey, tail, arrays):
        return None
    shape = output.type.shape
    for head in (value.node for value in tail if _is_head(value.node)):
        channels = _channel_axis(survey, head)
        width = head.types[0].shape[channels] if channels is not None else shape[-1] if shape else 1
        if width == 1:
            is_waveform = head.op in (CONV, CONV_TRANSPOSE) and head.types[0].ndim == 3 and shape[-1:] != (1,)
            if is_named_scores or are_probabilities or not is_waveform:
                return Rule(Kind.THRESHOLD, None, are_probabilities)
        elif axes := [axis for axis, size in enumerate(shape) if size == width]:
            axis = 1 if channels == 1 and head.op is not MATMUL and 1 in axes else axes[-1]
            return Rule(Kind.THRESHOLD if are_probabilities else Kind.TOP_CLASS, axis, are_probabilities)
    if not is_named_scores:
        return None
    if are_probabilities or shape[-1:] in ((), (1,)):
        return Rule(Kind.THRESHOLD, None, are_probabilities)
    return Rule(Kind.TOP_CLASS, len(shape) - 1)


def _are_probabilities(tail: Sequence[Value], arrays: Sequence[Array]) -> bool:
    """A few logits may lie between 0 and 1 by chance, so something must keep them there."""
    may_bound = any(value.node.op.name in _BOUNDING or subgraphs(value.node) for value in tail)
    return may_bound and _lie_within(arrays, 0, 1)


def _lie_within(arrays: Sequence[Array], low: float, high: float) -> bool:
    return all(low <= array.min() and array.max() <= high for array in arrays)


def _softmax_axis(arrays: Sequence[Array], are_probabilities: bool) -> int | None:
    """The last axis along which they are a distribution, or its logarithm."""
    if not (are_probabilities or _lie_within(arrays, -np.inf, 0)):
        return None

    def sums_to_one(array: Array, axis: int) -> bool:
        wide = array.astype(np.float64)
        sums = np.sum(wide if are_probabilities else np.exp(wide), axis)
        return array.shape[axis] > 1 and np.allclose(sums, 1, rtol=0, atol=_SUM_TOLERANCE)

    return next((axis for axis in reversed(range(arrays[0].ndim)) if all(sums_to_one(x, axis) for x in arrays)), None)


def _is_head(node: Node) -> bool:
    return node.op in _PRODUCTS or bool(subgraphs(node))


def _channel_axis(survey: Survey, head: Node) -> int | None:
    """Of a product's result. Of a branch or a loop it is not known."""
    if head.op is MATMUL:
        return -2 if head.operands[0] in survey.fixed else -1
    return 1 if head.op in _PRODUCTS else None


def _tail(survey: Survey, output: Value, *, of_floats: bool) -> list[Value]:
    """The floats, or else the integers and booleans, from `output` back to the results of the last layers."""
    tail, seen = [output], {output}
    for value in tail:
        for operand in () if _is_head(value.node) else value.node.operands:
            if dtypes.is_float(operand.type.dtype) == of_floats and operand not in survey.fixed and operand not in seen:
                seen.add(operand)
                tail.append(operand)
    return tail


def _are_features(survey: Survey, tail: Sequence[Value], arrays: Sequence[Array]) -> bool:
    """Whether they were normalised, squashed by tanh, or are read by another layer, as a residual stream is."""
    if any(value.node.op.name in _NORMALISING for value in tail):
        return True
    may_squash = any(value.node.op is ops.tanh or subgraphs(value.node) for value in tail)
    if may_squash and _lie_within(arrays, -1, 1) and not _lie_within(arrays, 0, 1):
        return True
    read = {unshaped(value) for node in survey.graph.nodes if node.op in _PRODUCTS for value in node.operands}
    return not read.isdisjoint(tail)


def _holds_labels(survey: Survey, output: Value) -> bool:
    """Integers that come of comparing floats are labels. Those that come of rounding them, as pixels do, are not."""
    nodes = [value.node for value in _tail(survey, output, of_floats=False)]
    readers = [
        node
        for node in nodes
        if any(dtypes.is_float(value.type.dtype) and value not in survey.fixed for value in node.operands)
    ]
    return bool(readers) and not any(node.op in (CAST, BITCAST, QUANTIZE) for node in readers)
