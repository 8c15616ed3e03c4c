"""Operators that prepare numeric features, or take them from maps and put them into maps."""

import math

import numpy as np

from plait import ops
from plait.formats.onnx.operators.casts import cast
from plait.formats.onnx.operators.ml.domain import Floats, Ints, Strings, converts, one_of, with_features
from plait.formats.onnx.operators.ml.encoders import places_in
from plait.formats.onnx.operators.reductions import euclidean_norm
from plait.formats.onnx.operators.strings import for_each
from plait.formats.source.arguments import chosen, require_at_least, require_length, require_rank
from plait.formats.source.element_types import STRING, element_code
from plait.formats.source.values import AnyTensor, Map, codes_of, moved, stored
from plait.ir import dtypes, sizes
from plait.ir.dtypes import Array, DType
from plait.ops import Complaint, Padding, Tensor

_TARGETS = {"TO_FLOAT": dtypes.float32, "TO_INT64": dtypes.int64, "TO_STRING": STRING}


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


@converts("ZipMap")
def zip_map(x: Tensor, *, classlabels_int64s: Ints = (), classlabels_strings: Strings = ()) -> Map:
    labels = one_of("ZipMap", classlabels_int64s=classlabels_int64s, classlabels_strings=classlabels_strings)
    require_rank("ZipMap", x, 1, 2)
    return Map(stored(labels), with_features("ZipMap", x if x.ndim == 2 else x[None], len(labels)))


def _spread(operation: str, x: Map, keys: Array, fill: int | Tensor = 0) -> AnyTensor:
    """A row with the value of each of `keys`. The map's other entries go to one more place, which is dropped."""
    require_rank(operation, codes_of(x.values), 1, 1)
    places = places_in(operation, keys, x.keys)

    def row(values: Tensor) -> Tensor:
        return ops.put_along_axis(ops.full([len(keys) + 1], fill, values.dtype), places, values, 0)[None, :-1]

    return moved(row, x.values)


@converts("DictVectorizer")
def dict_vectorizer(x: Map, *, int64_vocabulary: Ints = (), string_vocabulary: Strings = ()) -> AnyTensor:
    name = "DictVectorizer"
    return _spread(name, x, one_of(name, int64_vocabulary=int64_vocabulary, string_vocabulary=string_vocabulary))


def _cast(values: AnyTensor, dtype: DType) -> AnyTensor:
    """Unlike Cast, it writes six decimals, as onnxruntime does."""
    if dtype == STRING and values.dtype != STRING:
        texts: AnyTensor = for_each("{:f}".format, STRING, values)
        return texts
    return cast(values, to=element_code(dtype), opset=1)


@converts("CastMap")
def cast_map(x: Map, *, cast_to: str = "TO_FLOAT", map_form: str = "DENSE", max_map: int = 1) -> AnyTensor:
    """A row of the values: in the order of their keys, or if `SPARSE`, each at the place that its key names."""
    name = "CastMap"
    values = _cast(x.values, _TARGETS[chosen(name, "cast_to", cast_to, _TARGETS)])
    if chosen(name, "map_form", map_form, ("DENSE", "SPARSE")) == "DENSE":
        return moved(lambda codes: ops.take(codes, ops.argsort(codes_of(x.keys)))[None], values)
    require_at_least(name, "max_map", max_map, 1)
    fill = codes_of(stored(np.array("0.f", STRING))) if values.dtype == STRING else 0
    return _spread(name, Map(x.keys, values), np.arange(max_map), fill)
