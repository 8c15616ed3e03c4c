"""Support vector machines, as libsvm defines them."""

from collections.abc import Sequence

import numpy as np

from plait import ops
from plait.formats.onnx.operators.ml.domain import (
    Floats,
    Ints,
    Strings,
    both_classes,
    converts,
    looked_up,
    malformed,
    matrix,
    one_of,
    rows_of,
    transformed,
    with_features,
)
from plait.formats.onnx.operators.ml.linear import linear_scores
from plait.formats.source.arguments import chosen, require_length
from plait.formats.source.values import AnyTensor
from plait.ir import dtypes
from plait.ir.dtypes import Array
from plait.ops import Tensor

# libsvm stops early, so its probabilities can be matched only by stopping where it does.
_MOST_SWEEPS, _TOLERANCE, _LEAST_PROBABILITY = 100, 0.005, 1e-7


def _kernel(operation: str, x: Tensor, support_vectors: Floats, count: int, kind: str, parameters: Floats) -> Tensor:
    """[row, support vector]."""
    chosen(operation, "kernel_type", kind, ("LINEAR", "POLY", "RBF", "SIGMOID"))
    require_length(operation, "kernel_params", parameters := parameters or (0.0, 0.0, 0.0), 3)
    gamma, offset, degree = parameters
    rows = rows_of(operation, x)
    vectors = matrix(operation, "support_vectors", support_vectors, count, rows.dtype)
    rows, columns = with_features(operation, rows, vectors.shape[1]), ops.constant(vectors).mT
    if kind == "RBF":
        # A product of matrices would be faster, but would cancel badly where features lie far from zero.
        differences = rows[:, :, None] - columns
        return ops.exp(-gamma * ops.sum(differences * differences, 1))
    products = rows @ columns
    if kind == "LINEAR":
        return products
    return (gamma * products + offset) ** degree if kind == "POLY" else ops.tanh(gamma * products + offset)


@converts("SVMRegressor")
def svm_regressor(
    x: Tensor,
    *,
    coefficients: Floats = (),
    kernel_params: Floats = (),
    kernel_type: str = "LINEAR",
    n_supports: int = 0,
    one_class: int = 0,
    post_transform: str = "NONE",
    rho: Floats = (),
    support_vectors: Floats = (),
) -> Tensor:
    name = "SVMRegressor"
    features = _kernel(name, x, support_vectors, n_supports, kernel_type, kernel_params) if n_supports else x
    scores = linear_scores(name, features, coefficients, rho, 1)
    scores = ops.where(scores > 0, 1.0, -1.0) if one_class else scores
    return transformed(name, scores, post_transform).astype(dtypes.float32)


def _pair_weights(operation: str, coefficients: Floats, counts: Ints) -> Array:
    """The weight of each support vector in the contest of each pair of classes, as [pair, support vector]."""
    by_rival = matrix(operation, "coefficients", coefficients, len(counts) - 1, dtypes.float64)
    if min(counts) < 0 or by_rival.shape[1] != sum(counts):
        raise malformed(operation, "coefficients for each of vectors_per_class", f"{len(coefficients)} of them")
    owners = np.repeat(np.arange(len(counts)), counts)
    first, second = np.triu_indices(len(counts), 1)
    # A vector has no coefficient against its own class, so those against later classes stand one row higher.
    weights: Array = (owners == first[:, None]) * by_rival[second - 1] + (owners == second[:, None]) * by_rival[first]
    return weights


def _by_class(wins: Tensor, classes: int) -> Tensor:
    """From how far the first of each pair beats the second, to [row, class, rival] with zeros on the diagonal."""
    pairs = np.zeros((classes, classes), dtypes.int64)
    pairs[np.triu_indices(classes, 1)] = np.arange(classes * (classes - 1) // 2)
    square = ops.lookup(wins, ops.constant(pairs + pairs.T), 1)
    own, rival = (ops.positions((classes, classes), axis) for axis in range(2))
    return ops.where(own < rival, square, ops.where(own > rival, 1 - square, 0))


def _coupled(wins: Tensor, classes: int) -> Tensor:
    """The probabilities of the classes, from those within each pair: the second method of Wu, Lin and Weng."""
    identity = ops.constant(np.eye(classes, dtype=wins.dtype))
    q = identity * ops.sum(wins * wins, 1)[:, None] - wins * wins.mT

    def errors(slopes: Tensor, p: Tensor) -> Tensor:
        return ops.sum(p * slopes, 1, keepdims=True) - slopes

    def improve(state: Sequence[Tensor], iteration: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        (slopes, p), (unit, column) = state, iteration
        step = ops.sum(errors(slopes, p) * unit, 1, keepdims=True) / ops.sum(column * unit, 1, keepdims=True)
        return [(slopes + step * column) / (1 + step), (p + step * unit) / (1 + step)], []

    def sweep(_: Tensor, count: Tensor, p: Tensor) -> list[Tensor]:
        slopes = ops.sum(q * p[:, None], 2)
        is_open = ops.max(abs(errors(slopes, p)), 1, keepdims=True) >= _TOLERANCE / classes
        (_, better), _none = ops.scan(improve, [slopes, p], [identity, ops.moveaxis(q, 1, 0)], classes)
        return [(ops.sum(is_open) > 0) & (count < _MOST_SWEEPS), count + 1, ops.where(is_open, better, p)]

    even = ops.full(wins.shape[:2], 1 / classes, wins.dtype)
    return ops.while_loop(sweep, [ops.asarray(True), ops.asarray(1), even])[2]


@converts("SVMClassifier")
def svm_classifier(
    x: Tensor,
    *,
    classlabels_ints: Ints = (),
    classlabels_strings: Strings = (),
    coefficients: Floats = (),
    kernel_params: Floats = (),
    kernel_type: str = "LINEAR",
    post_transform: str = "NONE",
    prob_a: Floats = (),
    prob_b: Floats = (),
    rho: Floats = (),
    support_vectors: Floats = (),
    vectors_per_class: Ints = (),
) -> list[AnyTensor]:
    name = "SVMClassifier"
    labels = one_of(name, classlabels_ints=classlabels_ints, classlabels_strings=classlabels_strings)
    classes = len(labels)
    if not any(vectors_per_class):
        raw = linear_scores(name, x, coefficients, tuple(rho[:1]) * classes, classes)
        return [looked_up(labels, ops.argmax(raw, 1)), transformed(name, raw, post_transform).astype(dtypes.float32)]

    require_length(name, "vectors_per_class", vectors_per_class, classes)
    require_length(name, "rho", rho, classes * (classes - 1) // 2)
    kernel = _kernel(name, x, support_vectors, sum(vectors_per_class), kernel_type, kernel_params)
    weights = _pair_weights(name, coefficients, vectors_per_class).astype(kernel.dtype)
    margins = kernel @ ops.constant(weights).mT + ops.asarray(list(rho), kernel.dtype)
    votes = ops.sum(_by_class((margins > 0).astype(dtypes.int32), classes), 2)
    if prob_a or prob_b:
        for what, values in (("prob_a", prob_a), ("prob_b", prob_b)):
            require_length(name, what, values, len(rho))
        wins = ops.sigmoid(-(margins * ops.asarray(list(prob_a)) + ops.asarray(list(prob_b))))
        wins = ops.clip(wins, _LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
        scores = transformed(name, _coupled(_by_class(wins, classes), classes), post_transform)
    elif classes == 2:
        scores = both_classes(name, margins, post_transform, is_probability=False)
    else:
        scores = transformed(name, margins, post_transform)
    return [looked_up(labels, ops.argmax(votes, 1)), scores.astype(dtypes.float32)]
