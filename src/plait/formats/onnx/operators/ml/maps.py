"""Operators between tensors and maps."""

import numpy as np

from plait import ops
from plait.formats.onnx.operators.casts import cast
from plait.formats.onnx.operators.ml.domain import Ints, Strings, converts, one_of, with_features
from plait.formats.onnx.operators.ml.encoders import places_in
from plait.formats.onnx.operators.strings import for_each
from plait.formats.source.arguments import chosen, require_at_least, require_rank
from plait.formats.source.element_types import STRING, element_code
from plait.formats.source.values import AnyTensor, Map, codes_of, moved, stored
from plait.ir import dtypes
from plait.ir.dtypes import Array, DType
from plait.ops import Tensor

_TARGETS = {"TO_FLOAT": dtypes.float32, "TO_INT64": dtypes.int64, "TO_STRING": STRING}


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
