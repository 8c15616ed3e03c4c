"""Einstein summation, as matrix products taken from left to right."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from plait.errors import ArgumentError
from plait.ir import sizes
from plait.ir.graph import quoted
from plait.ir.sizes import Shape
from plait.ops import reductions
from plait.ops.checks import common_size
from plait.ops.gathering import lookup
from plait.ops.origins import Complaint
from plait.ops.shapes import broadcast_shapes, broadcast_to, moveaxis, permute_dims, reshape
from plait.ops.slicing import Span, strided_slice
from plait.ops.sources import iota
from plait.ops.tensor import Tensor

_TERM = r"[a-zA-Z]*(?:\.\.\.[a-zA-Z]*)?"
_EQUATION = re.compile(rf"({_TERM}(?:,{_TERM})*)(?:->({_TERM}))?")


class _Labelled(NamedTuple):
    tensor: Tensor
    #: One for each axis. Those of an ellipsis are numbers, counted from its end.
    labels: list[str]

    def sizes_of(self, labels: Sequence[str]) -> Shape:
        return tuple(self.tensor.type.shape[self.labels.index(label)] for label in labels)

    def arranged(self, labels: Sequence[str]) -> Tensor:
        return permute_dims(self.tensor, map(self.labels.index, labels))

    def summed_to(self, kept: Collection[str]) -> "_Labelled":
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        return _Labelled(reductions.sum(self.tensor, axes), [label for label in self.labels if label in kept])


def einsum(equation: str, *operands: Tensor) -> Tensor:
    """As in NumPy, for operands of one element type."""
    given = (quoted(equation), *(x.type for x in operands))
    complaint = Complaint("einsum", "an equation that fits its operands", given, ArgumentError)
    match = _EQUATION.fullmatch(equation.replace(" ", ""))
    if not match or len(terms := match[1].split(",")) != len(operands):
        raise complaint.error()
    spans = [max(x.ndim - len(term) + 3, 0) * ("..." in term) for x, term in zip(operands, terms, strict=True)]
    labelled = [_Labelled(x, _labels(term, span)) for x, term, span in zip(operands, terms, spans, strict=True)]
    once = sorted(letter for letter, count in Counter(match[1]).items() if count == 1 and letter.isalpha())
    wanted = _labels("..." + "".join(once) if match[2] is None else match[2], max(spans))
    uses = Counter(label for item in labelled for label in set(item.labels))
    if any(x.ndim != len(labels) for x, labels in labelled) or len(uses.keys() & wanted) != len(wanted):
        raise complaint.error()

    uses.update(wanted)
    result = None
    for item in map(_diagonals, labelled):
        uses -= Counter(item.labels)
        result = item if result is None else _contracted(result, item, uses)
    assert result is not None
    return result.summed_to(wanted).arranged(wanted).astype(operands[0].dtype)


def _labels(term: str, span: int) -> list[str]:
    before, ellipsis, after = term.partition("...")
    return [*before, *(map(str, range(span, 0, -1)) if ellipsis else ()), *after]


def _diagonals(item: _Labelled) -> _Labelled:
    """Leaves one axis for each label."""
    x, labels = item.tensor, list(item.labels)
    while twice := next((label for label in labels if labels.count(label) > 1), None):
        pair = [axis for axis, label in enumerate(labels) if label == twice][:2]
        x = moveaxis(x, pair, (-2, -1))
        length = common_size(x.type.shape[-2:], Complaint("einsum", "equal sizes under one label", (item.tensor.type,)))
        flat = reshape(x, (*x.type.shape[:-2], length * length))
        if isinstance(length, int):
            x = strided_slice(flat, {flat.ndim - 1: Span(0, length, length + 1)})
        else:
            x = lookup(flat, iota(length) * (length + 1), flat.ndim - 1)
        labels = [label for axis, label in enumerate(labels) if axis not in pair] + [twice]
    return _Labelled(x, labels)


def _contracted(a: _Labelled, b: _Labelled, later: Collection[str]) -> _Labelled:
    """The product of two operands, summed over the labels that nothing `later` needs."""
    a, b = a.summed_to({*later, *b.labels}), b.summed_to({*later, *a.labels})
    batch = [label for label in a.labels if label in b.labels and label in later]
    inner = [label for label in a.labels if label in b.labels and label not in later]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    complaint = Complaint("einsum", "sizes under one label that are equal or 1", (a.tensor.type, b.tensor.type))
    depth = broadcast_shapes([a.sizes_of(inner), b.sizes_of(inner)], complaint)

    def matrices(item: _Labelled, own: list[str]) -> Tensor:
        whole = broadcast_to(item.arranged([*batch, *own, *inner]), (*item.sizes_of(batch + own), *depth))
        return reshape(whole, (*item.sizes_of(batch), sizes.product(item.sizes_of(own)), sizes.product(depth)))

    left, right = matrices(a, rows), matrices(b, columns).mT
    product = left @ right if inner else left * right
    shape = (*product.type.shape[:-2], *a.sizes_of(rows), *b.sizes_of(columns))
    return _Labelled(reshape(product, shape), [*batch, *rows, *columns])
