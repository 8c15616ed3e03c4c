"""Linear classifiers and regressors."""

from plait import ops
from plait.formats.onnx.operators.ml.domain import (
    Floats,
    Ints,
    Strings,
    both_classes,
    converts,
    looked_up,
    matrix,
    one_of,
    rows_of,
    transformed,
    with_features,
)
from plait.formats.source.arguments import require_length
from plait.formats.source.values import AnyTensor
from plait.ir import dtypes
from plait.ops import Tensor


def linear_scores(operation: str, x: Tensor, coefficients: Floats, intercepts: Floats, count: int) -> Tensor:
    rows = rows_of(operation, x)
    weights = matrix(operation, "coefficients", coefficients, count, rows.dtype)
    scores = with_features(operation, rows, weights.shape[1]) @ ops.constant(weights).mT
    if not intercepts:
        return scores
    require_length(operation, "intercepts", intercepts, count)
    return scores + ops.asarray(list(intercepts), rows.dtype)


@converts("LinearRegressor")
def linear_regressor(
    x: Tensor, *, coefficients: Floats = (), intercepts: Floats = (), post_transform: str = "NONE", targets: int = 1
) -> Tensor:
    scores = linear_scores("LinearRegressor", x, coefficients, intercepts, targets)
    return transformed("LinearRegressor", scores, post_transform).astype(dtypes.float32)


@converts("LinearClassifier")
def linear_classifier(
    x: Tensor,
    *,
    coefficients: Floats,
    classlabels_ints: Ints = (),
    classlabels_strings: Strings = (),
    intercepts: Floats = (),
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> list[AnyTensor]:
    """`multi_class` tells how the model was fitted. What follows from that is in `post_transform`."""
    name = "LinearClassifier"
    labels = one_of(name, classlabels_ints=classlabels_ints, classlabels_strings=classlabels_strings)
    if len(intercepts) == 1 and len(labels) == 2:
        score = linear_scores(name, x, coefficients, intercepts, 1)
        winners = score[:, 0] > 0
        scores = both_classes(name, score, post_transform, is_probability=post_transform in ("NONE", "PROBIT"))
    else:
        raw = linear_scores(name, x, coefficients, intercepts, len(labels))
        winners, scores = ops.argmax(raw, 1), transformed(name, raw, post_transform)
    return [looked_up(labels, winners), scores.astype(dtypes.float32)]
