"""Excess precision: between operators, a float16 value is held in float32.

float16 ends at 65,504, so the square of 256 overflows, and files made for onnxruntime count on the steps of a norm
not doing so. A value is rounded when it leaves a graph or Python reads it, when it is assigned to a variable or
compared, and when it is joined to values that are rounded already, as in a KV cache. A cast to float16 rounds too.

`Primitive.takes_excess` says which operators pass the excess on. The interpreter then keeps a float32 array for a
float16 value, and for compiling, `with_excess` writes the same choices out as casts.
"""

from collections.abc import Sequence
from typing import NamedTuple

from plait.ir import dtypes
from plait.ir.dtypes import DType
from plait.ir.graph import Graph, Node, map_attr, subgraphs
from plait.ops.composite import Composite
from plait.ops.elementwise import CAST, astype
from plait.ops.interpreter import NARROW_NAME
from plait.ops.origins import originating
from plait.ops.primitive import FLOAT, Primitive, Sample, example
from plait.ops.tensor import Tensor
from plait.ops.tracing import apply, apply_all, record

NARROW = Composite(
    NARROW_NAME,
    lambda x, *, dtype: astype(x, dtype),
    [example(lambda x: narrowed(x, dtypes.float16), Sample((37,), dtype="float32"))],
    FLOAT,
)


def narrowed(x: Tensor, dtype: DType) -> Tensor:
    """Undoes `widened` for an operator's result. Unlike a cast to float16, it keeps the excess precision."""
    keeps_excess = (x.dtype, dtype) == (dtypes.float32, dtypes.float16)
    return NARROW(x, dtype=dtype) if keeps_excess else astype(x, dtype)


NARROW.define_jvp(lambda tangent, result, x, *, dtype: narrowed(tangent, dtype))


def without_excess(x: Tensor) -> Tensor:
    """`x` as it would be stored."""
    is_stored = x._trace is None and x._thunk is None
    return x if is_stored or x.dtype != dtypes.float16 else apply(CAST, x, dtype=x.dtype)


class _Held(NamedTuple):
    rounded: Tensor
    #: The same value in float32, if it has excess precision.
    wide: Tensor | None = None


def with_excess(graph: Graph) -> Graph:
    """An equal graph that does no arithmetic in float16."""
    if not any(map(_has_float16, graph.nodes)):
        return graph

    def rebuilt(*inputs: Tensor) -> list[Tensor]:
        held = dict(zip(graph.inputs, map(_Held, inputs), strict=True))
        for node in graph.nodes:
            with originating(node.origin):
                results = _applied(node, [held[value] for value in node.operands])
            held.update(zip(node.results, results, strict=True))
        return [held[value].rounded for value in graph.outputs]

    return record(rebuilt, graph.input_types)


def _has_float16(node: Node) -> bool:
    types = (*node.types, *(value.type for value in node.operands))
    inner = (inner for graph in subgraphs(node) for inner in graph.nodes)
    return any(type.dtype == dtypes.float16 for type in types) or any(map(_has_float16, inner))


def _applied(node: Node, operands: Sequence[_Held]) -> list[_Held]:
    assert isinstance(node.op, Primitive)
    has_excess = [x.wide is not None for x in operands if x.rounded.dtype == dtypes.float16]
    if has_excess and node.op.takes_excess(has_excess):
        given = [_in_float32(x) for x in operands]
    else:
        given = [x.rounded for x in operands]
    attrs = {name: map_attr(attr, lambda size: size, with_excess) for name, attr in node.attrs.items()}
    results = given if node.op is NARROW else apply_all(node.op, given, attrs)
    return [
        _Held(x) if x.dtype == type.dtype else _Held(astype(x, type.dtype), x)
        for x, type in zip(results, node.types, strict=True)
    ]


def _in_float32(x: _Held) -> Tensor:
    if x.wide is not None:
        return x.wide
    return astype(x.rounded, dtypes.float32) if x.rounded.dtype == dtypes.float16 else x.rounded
