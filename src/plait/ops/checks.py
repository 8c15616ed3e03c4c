"""What operators demand of sizes. What can be proved costs nothing; the rest is checked in each run."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from plait.errors import Error
from plait.ir import dtypes, sizes
from plait.ir.dtypes import Array
from plait.ir.graph import Attrs, TensorType
from plait.ir.sizes import Shape, Size, Symbol
from plait.ops.axes import AlongAxes, Axes
from plait.ops.origins import Complaint, complain
from plait.ops.primitive import Example, Primitive, Sample, Site, Tangents, example
from plait.ops.sources import asarray, iota
from plait.ops.tensor import Tensor
from plait.ops.tracing import apply, apply_all, current_trace, known

#: No size that comes from data may exceed this, so that products of a few sizes cannot wrap round unseen.
GREATEST_SIZE = 1 << 48
# Enough for the length of a slice, or of a convolution's result, whose relations to other sizes are worth keeping.
_LONGEST_FORMULA = 4


class Check(Primitive):
    """Stops the run unless `margin` is zero, or without `zero`, at least zero."""

    has_effect = True

    def infer(self, *, margin: Size, zero: bool, complaint: Complaint) -> tuple[()]:
        return ()

    def reference(self, *, margin: int, zero: bool, complaint: Complaint) -> tuple[()]:
        if margin < 0 or (zero and margin):
            raise complaint.error()
        return ()

    def examples(self) -> Sequence[Example]:
        def checked(x: Tensor) -> Tensor:
            complaint = Complaint("example", "at least two elements", (x.type,))
            apply_all(self, (), {"margin": x.type.size - 2, "zero": False, "complaint": complaint})
            return x

        return [example(checked, (3,))]


class Assumed(NamedTuple):
    size: Size

    def length(self, length: Size) -> Size:
        return self.size


class Retype(AlongAxes):
    """Spells sizes differently, after a check has shown the two spellings to be equal."""

    moves_only = True

    def reference(self, x: Array, *, axes: Axes) -> Array:
        return x

    def transpose(self, site: Site, cotangent: Tensor) -> Tangents:
        return [retype(cotangent, site.operands[0].type.shape)]

    def examples(self) -> Sequence[Example]:
        return [example(lambda x: apply(self, x, axes=(None, Assumed(5))), (3, 5))]


class BindSize(Primitive):
    """Gives a symbol the value of an int64 scalar. The result has no elements: its shape is the point."""

    binds_sizes = True

    def infer(self, count: TensorType, *, symbol: Symbol) -> TensorType:
        assert count == TensorType(dtypes.int64, ())
        return TensorType(dtypes.bool_, (symbol, 0))

    def new_symbols(self, attrs: Attrs) -> Iterable[Symbol]:
        return [attrs["symbol"]]

    def reference(self, count: Array, *, symbol: Symbol) -> Array:
        return np.empty((_as_size(int(count)), 0), dtypes.bool_)

    def batch(self, site: Site, size: Size) -> Sequence[Tensor]:
        raise ragged()

    def examples(self) -> Sequence[Example]:
        return [example(lambda count: iota(as_size(count)), Sample((), 0, 40, "int64"))]


CHECK, RETYPE, BIND_SIZE = Check("check"), Retype("retype"), BindSize("bind_size")


def ragged() -> Error:
    return complain("vmap", "results of one size for the whole batch", "a size that depends on batched data")


def bad_size(count: Size) -> Complaint:
    return Complaint("a size computed", "to be from 0 to 2**48", (count,))


def _as_size(count: int) -> int:
    if not 0 <= count <= GREATEST_SIZE:
        raise bad_size(count).error()
    return count


def as_size(count: Tensor, name: str = "n") -> Size:
    """An integer scalar as a size: a new symbol, unless its value is known already."""
    if count.type.size != 1 or not dtypes.is_integer(count.dtype):
        raise complain("a size computed", "to be one integer", count.type)
    if (element := known(count)) is not None:
        size: Size = element.item()
        require_at_most(0, size, bad_size(element.item()))
        return _as_size(size) if isinstance(size, int) else size
    symbol = Symbol(name, from_data=True)
    apply(BIND_SIZE, count.astype(dtypes.int64)[(0,) * count.ndim], symbol=symbol)
    return symbol


def _require(answer: bool | None, margin: Size, zero: bool, complaint: Complaint) -> None:
    if answer is False:
        raise complaint.error()
    if answer is None:
        trace, margin = current_trace(), sizes.plain(margin)
        assert trace is not None, "sizes are symbolic only while tracing"
        if trace.learn(margin, zero=zero):
            trace.apply(CHECK, (), {"margin": margin, "zero": zero, "complaint": complaint})


def require_equal(a: Size, b: Size, complaint: Complaint) -> None:
    _require(sizes.equal(a, b), a - b, True, complaint)


def require_at_most(a: Size, b: Size, complaint: Complaint) -> None:
    _require(sizes.at_most(a, b), b - a, False, complaint)


def common_size(candidates: Iterable[Size], complaint: Complaint) -> Size:
    """Requires the sizes to be equal, and returns the simplest spelling."""
    distinct = list(dict.fromkeys(candidates))
    if len(distinct) == 1:
        return distinct[0]
    simplest = min(distinct, key=lambda size: (not isinstance(size, int), len(str(size))))
    for size in distinct:
        require_equal(size, simplest, complaint)
    return simplest


def retype(x: Tensor, shape: Shape) -> Tensor:
    """`x` with a shape that is already known, or has been required, to equal its own."""
    if x.type.shape == shape:
        return x
    return apply(
        RETYPE, x, axes=tuple(None if a == b else Assumed(b) for a, b in zip(x.type.shape, shape, strict=True))
    )


def with_short_sizes(x: Tensor) -> Tensor:
    """`x` with a symbol for each long formula of sizes from data. A detector's would grow to thousands of terms."""

    def short(size: Size) -> Size:
        if not sizes.comes_from_data(size) or sizes.written_length(size) <= _LONGEST_FORMULA:
            return size
        trace = current_trace()
        assert trace is not None, "sizes are symbolic only while tracing"
        if (symbol := next((each.named[size] for each in trace.enclosing() if size in each.named), None)) is not None:
            return symbol
        trace.named[size] = symbol = Symbol("n", from_data=True)
        apply(BIND_SIZE, asarray(size), symbol=symbol)
        return symbol

    return retype(x, tuple(map(short, x.type.shape)))


def conform(x: Tensor, shape: Sequence[Size], complaint: Complaint) -> Tensor:
    """Requires `x` to have `shape`, and spells it so."""
    if x.ndim != len(shape):
        raise complaint.error()
    for have, want in zip(x.type.shape, shape, strict=True):
        require_equal(have, want, complaint)
    return retype(x, tuple(shape))
