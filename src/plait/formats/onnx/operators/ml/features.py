"""Operators that prepare numeric features."""

import math

from plait import ops
from plait.formats.onnx.operators.ml.domain import Floats, Ints, converts, one_of
from plait.formats.onnx.operators.reductions import euclidean_norm
from plait.formats.source.arguments import chosen, require_at_least, require_length, require_rank
from plait.formats.source.values import AnyTensor, codes_of, moved
from plait.ir import dtypes, sizes
from plait.ops import Complaint, Padding, Tensor


def _per_feature(operation: str, values: Tensor, x: Tensor) -> Tensor:
    """One value for all the features, or one for each."""
    require_rank(operation, x, 1)
    if values.size != 1:
        ops.require_equal(x.shape[-1], values.size, Complaint(operation, f"{values.size} features", (x.type,)))
    return values.astype(x.dtype)


@converts("ArrayFeatureExtractor")
def array_feature_extractor(x: AnyTensor, indices: Tensor) -> AnyTensor:
    require_rank("ArrayFeatureExtractor", codes_of(x), 1)
    return moved(lambda x: ops.take(x[None] if x.ndim == 1 else x, ops.reshape(indices, (indices.size,)), -1), x)


@converts("Binarizer")
def binarizer(x: Tensor, *, threshold: float = 0.0) -> Tensor:
    return (ops.widened(x) > threshold).astype(x.dtype)


@converts("FeatureVectorizer")
def feature_vectorizer(*inputs: Tensor, inputdimensions: Ints = ()) -> Tensor:
    """Each input is cut, or padded with zeros, to its number of features."""
    name = "FeatureVectorizer"
    require_length(name, "inputdimensions", inputdimensions, len(inputs))
    require_at_least(name, "inputdimensions", min(inputdimensions), 0)
    pieces = []
    for x, width in zip(inputs, inputdimensions, strict=True):
        require_rank(name, x, 1)
        rows = x[None] if x.ndim == 1 else ops.reshape(x, (x.shape[0], sizes.product(x.shape[1:])))
        kept = rows[:, :width].astype(dtypes.float32)
        pieces.append(ops.pad(kept, {1: Padding(high=width - kept.shape[1])}))
    return ops.concat(pieces, 1)


@converts("Imputer")
def imputer(
    x: Tensor,
    *,
    imputed_value_floats: Floats = (),
    imputed_value_int64s: Ints = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Tensor:
    values = one_of("Imputer", imputed_value_floats=imputed_value_floats, imputed_value_int64s=imputed_value_int64s)
    replaced = replaced_value_float if imputed_value_floats else replaced_value_int64
    missing = ops.isnan(x) if math.isnan(replaced) else x == replaced
    return ops.where(missing, _per_feature("Imputer", ops.constant(values), x), x)


@converts("Normalizer")
def normalizer(x: Tensor, *, norm: str = "MAX") -> Tensor:
    require_rank("Normalizer", x, 1, 2)
    x = x if x.dtype == dtypes.float64 else x.astype(dtypes.float32)
    if chosen("Normalizer", "norm", norm, ("MAX", "L1", "L2")) == "L2":
        divisor = euclidean_norm(x, (x.ndim - 1,))
    else:
        divisor = ops.max(x, -1, keepdims=True) if norm == "MAX" else ops.sum(abs(x), -1, keepdims=True)
    return (x / ops.where(divisor == 0, 1, divisor)).astype(dtypes.float32)


@converts("Scaler")
def scaler(x: Tensor, *, offset: Floats = (), scale: Floats = ()) -> Tensor:
    x = x if x.dtype == dtypes.float64 else x.astype(dtypes.float32)
    centre, factor = (_per_feature("Scaler", ops.asarray(list(v)), x) for v in (offset or [0.0], scale or [1.0]))
    return ((x - centre) * factor).astype(dtypes.float32)
