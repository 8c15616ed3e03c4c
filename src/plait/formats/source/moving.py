"""The operators that only move elements about, and so serve for strings and narrow types as they are."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from plait import ops
from plait.errors import DTypeError
from plait.formats.source.element_types import STRING
from plait.formats.source.graph import SourceNode
from plait.formats.source.values import Coded, Either, Value, codes_of, described, typed
from plait.ir.dtypes import DType

_FIRST, _FIRST_AND_THIRD = slice(1), slice(0, 3, 2)
#: Which inputs hold the elements.
_DATA = {
    **dict.fromkeys(("CenterCropPad", "Compress", "DepthToSpace", "Expand", "Flatten", "Gather"), _FIRST),
    **dict.fromkeys(("GatherElements", "GatherND", "Reshape", "ReverseSequence", "Slice", "SpaceToDepth"), _FIRST),
    **dict.fromkeys(("Split", "Squeeze", "Tile", "Transpose", "Trilu", "Unsqueeze"), _FIRST),
    **dict.fromkeys(("Pad", "Scatter", "ScatterElements", "ScatterND"), _FIRST_AND_THIRD),
    **dict.fromkeys(("RandomNormalLike", "RandomUniformLike", "Shape", "Size", "NonZero"), _FIRST),
    **dict.fromkeys(("Equal", "TensorScatter"), slice(2)),
    "Concat": slice(None),
    "OneHot": slice(2, 3),
    "Where": slice(1, 3),
}
#: Those whose results are not made of the elements.
_READERS = frozenset({"Equal", "NonZero", "RandomNormalLike", "RandomUniformLike", "Shape", "Size"})
#: A narrow float has two zeros, and a NaN that differs from itself, so its codes cannot be compared.
_COMPARERS = frozenset({"Equal", "NonZero"})

Inputs = Sequence[Value | None]


def moves_codes(node: SourceNode, inputs: Inputs) -> bool:
    if node.domain or node.op_type not in _DATA or node.attrs.get("reduction", "none") != "none":
        return False
    coded = (x for x in inputs[_DATA[node.op_type]] if isinstance(x, Coded))
    return any(x.dtype == STRING or node.op_type not in _COMPARERS for x in coded)


def on_codes(node: SourceNode, inputs: Inputs, convert: Callable[[Inputs], Sequence[Value]]) -> Sequence[Value]:
    """Converts a node for which `moves_codes` holds."""
    positions = [i for i in range(len(inputs))[_DATA[node.op_type]] if inputs[i] is not None]
    data = [x for i in positions if isinstance(x := inputs[i], Coded)]
    if len(data) < len(positions) or len({x.dtype for x in data}) > 1:
        given = (described(x) for i in positions if (x := inputs[i]) is not None)
        raise ops.complain(node.op_type, "one element type", *given, kind=DTypeError)
    bare = dict(zip(positions, map(codes_of, data), strict=True))
    results = convert([bare.get(i, x) for i, x in enumerate(inputs)])
    if node.op_type in _READERS:
        return results
    return [_retyped(y, data[0].dtype) for y in results]


def _retyped(codes: Any, dtype: DType) -> Value:
    if isinstance(codes, Either):
        return replace(codes, options=(_retyped(codes.options[0], dtype), _retyped(codes.options[1], dtype)))
    return typed(codes, dtype)
