"""What the converters of `ai.onnx.ml` share."""

import math
from collections.abc import Sequence, Sized
from functools import partial
from typing import Any

import numpy as np

from plait import ops
from plait.errors import FormatError
from plait.formats.source import converters
from plait.formats.source.arguments import chosen, require_rank
from plait.formats.source.element_types import STRING
from plait.formats.source.values import AnyTensor, moved, stored
from plait.ir import dtypes
from plait.ir.dtypes import Array, DType
from plait.ops import Complaint, Tensor

converts = partial(converters.converts, domain="ai.onnx.ml")

Ints = Sequence[int]
Floats = Sequence[float]
Strings = Sequence[str]

#: In the order in which TreeEnsemble numbers them.
TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")
# The constant of Winitzki's approximation of the inverse of erf.
_WINITZKI = 0.147


def malformed(operation: str, need: str, got: object) -> Exception:
    return ops.complain(operation, need, got, kind=FormatError)


def rows_of(operation: str, x: Tensor) -> Tensor:
    """The features as floats, [row, feature]. A vector is one row."""
    require_rank(operation, x, 1, 2)
    x = ops.widened(x) if dtypes.is_float(x.dtype) else x.astype(dtypes.float32)
    return x if x.ndim == 2 else x[None]


def matrix(operation: str, what: str, values: Sequence[float], rows: int, dtype: DType) -> Array:
    """A flat attribute as `rows` rows."""
    if rows < 1 or not values or len(values) % rows:
        raise malformed(operation, f"{what} that make {rows} equal rows", f"{len(values)} of them")
    return np.array(values, dtype).reshape(rows, -1)


def with_features(operation: str, rows: Tensor, count: int) -> Tensor:
    return ops.conform(rows, (rows.shape[0], count), Complaint(operation, f"{count} features", (rows.type,)))


def one_of(operation: str, **choices: Any) -> Array:
    """The one list that is given, of several whose names tell their types."""
    given = {name: values for name, values in choices.items() if values is not None and len(values)}
    if len(given) != 1:
        raise malformed(operation, f"exactly one of {', '.join(choices)}", ", ".join(given) or "none")
    ((_, values),) = given.items()
    return as_array(values)


def as_array(values: Sequence[Any] | Array) -> Array:
    """An attribute's elements, in the type that the file stores them in."""
    if isinstance(values, np.ndarray):
        return values.reshape(-1)
    return np.array(values, {int: dtypes.int64, float: dtypes.float32, str: STRING}[type(values[0])])


def require_equal_lengths(operation: str, **lists: Sized) -> None:
    if len({len(values) for values in lists.values()}) > 1:
        lengths = ", ".join(f"{len(values)} {name}" for name, values in lists.items())
        raise malformed(operation, "lists of one length", lengths)


def looked_up(table: Array, places: Tensor) -> AnyTensor:
    """Elements of a vector of numbers or strings."""
    return moved(lambda codes: ops.lookup(codes, places.astype(dtypes.int64), 0), stored(table))


def _probit(p: Tensor) -> Tensor:
    """The approximation, good to about 0.2%, that both ONNX's reference and onnxruntime mean by the name."""
    centred = 2 * p - 1
    logarithm = ops.log1p(-centred * centred)
    half = 2 / (math.pi * _WINITZKI) + logarithm / 2
    # The root of `half**2 + excess`, less `half`, without the cancellation.
    excess = -logarithm / _WINITZKI
    root = ops.sqrt(half * half + excess)
    return ops.sign(centred) * ops.sqrt(2 * ops.where(half > 0, excess / (root + half), root - half))


def transformed(operation: str, scores: Tensor, post_transform: str) -> Tensor:
    match chosen(operation, "post_transform", post_transform, TRANSFORMS):
        case "SOFTMAX":
            return ops.softmax(scores)
        case "LOGISTIC":
            return ops.sigmoid(scores)
        case "SOFTMAX_ZERO":
            return ops.softmax(ops.where(abs(scores) > 1e-7, scores, -np.inf))
        case "PROBIT":
            return _probit(scores)
    return scores


def both_classes(operation: str, score: Tensor, post_transform: str, *, is_probability: bool) -> Tensor:
    """Two columns of scores, from one that speaks for the second class: as its probability, or as a margin."""
    return transformed(operation, ops.concat([1 - score if is_probability else -score, score], 1), post_transform)
