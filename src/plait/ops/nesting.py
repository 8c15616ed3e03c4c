"""What the primitives that hold graphs share."""

from collections.abc import Iterable, Sequence

from plait.ir import dtypes
from plait.ir.graph import Attrs, Graph, TensorType, quiet
from plait.ops.primitive import Accuracy, Primitive, Site, Sparse
from plait.ops.sources import dense
from plait.ops.tensor import Tensor


class HoldsGraphs(Primitive):
    """A primitive whose last operands are what its graphs have captured, and are those graphs' last inputs."""

    accuracy = Accuracy.ROUNDING

    def own_operands(self, attrs: Attrs) -> int:
        """How many operands come before the captured ones."""
        return 0


def pushed(site: Site, graph: Graph, operands: Sequence[Tensor], tangents: Sparse) -> list[Tensor]:
    """The tangents of a graph's float outputs, written out, for a node that repeats the graph to get them."""
    results, found = site.transforms.push(quiet(graph), operands, tangents)
    return [dense(tangent, x.type) for x, tangent in zip(results, found, strict=True) if dtypes.is_float(x.dtype)]


def pulled(site: Site, graph: Graph, operands: Sequence[Tensor | TensorType], cotangents: Sparse) -> list[Tensor]:
    """The cotangents of a graph's linear inputs, written out."""
    found = site.transforms.pull(graph, operands, cotangents)
    return [dense(c, x) for x, c in zip(operands, found, strict=True) if isinstance(x, TensorType)]


def spread(tensors: Iterable[Tensor], places: Iterable[bool]) -> list[Tensor | None]:
    """The tensors in turn where `places` is true, and None elsewhere."""
    remaining = iter(tensors)
    return [next(remaining) if place else None for place in places]


def floats_among(tensors: Iterable[Tensor]) -> list[bool]:
    return [dtypes.is_float(x.dtype) for x in tensors]
