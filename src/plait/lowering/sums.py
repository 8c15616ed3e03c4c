"""The rewrites that bring folds and long reductions to forms for which every device has kernels."""

from plait import ops
from plait.ir import sizes
from plait.ir.sizes import typical
from plait.lowering.col2im import COL2IM
from plait.ops import Tensor
from plait.ops.axes import touched
from plait.ops.reductions import Reduce
from plait.ops.shapes import RESHAPE
from plait.ops.slicing import SLICE
from plait.ops.windows import FOLD
from plait.passes.engine import Call, Rules, producer

# A reduction with fewer results than this cannot be shared well among threads.
_FEW_RESULTS = 1024
_LONG_REDUCTION, _SHORT_ROW = 1024, 40

RULES = Rules()


def _as_sum_of_taps(x: Tensor) -> tuple[Tensor, list[int]]:
    """If `x` is a lowered fold, its terms and which of their axes are those of `x`. Else `x` and all its axes."""
    squeezed = producer(x, RESHAPE)
    summed = squeezed and producer(squeezed.operands[0], ops.sum)
    if summed:
        (terms,), kept = summed.operands, [axis for axis, entry in enumerate(summed.attrs["axes"]) if entry is None]
        uncut = terms
        while cut := producer(uncut, SLICE):
            (uncut,) = cut.operands
        if producer(uncut, COL2IM) and x.shape == tuple(terms.shape[axis] for axis in kept):
            return terms, kept
    return x, list(range(x.ndim))


@RULES.on(FOLD)
def lower_fold(call: Call) -> Tensor:
    """Folds along several axes become one sum, so that nothing is stored between them."""
    (x,), axis = call.operands, call.attrs["axis"]
    terms, kept = _as_sum_of_taps(x)
    if kept[axis + 1] != kept[axis] + 1:
        terms, kept = x, list(range(x.ndim))
    spread = ops.apply(COL2IM, terms, **{**call.attrs, "axis": kept[axis]})
    return ops.sum(spread, [i for i in range(terms.ndim) if i not in kept or i == kept[axis + 1]])


@RULES.on(SLICE, optional=True)
def cut_before_folding(call: Call) -> Tensor | None:
    """What would fall in the padding is then neither added up nor copied."""
    (x,), axes = call.operands, call.attrs["axes"]
    terms, kept = _as_sum_of_taps(x)
    if terms is x:
        return None
    needed = ops.strided_slice(terms, {kept[axis]: axes[axis] for axis in touched(axes)})
    return ops.sum(needed, [axis for axis in range(terms.ndim) if axis not in kept])


@RULES.on(where=lambda op: isinstance(op, Reduce), optional=True)
def reduce_in_two_steps(call: Call) -> Tensor | None:
    """Keeping the first reduced axis for a second step gives threads something to divide."""
    assert isinstance(call.op, Reduce)
    (x,), axes = call.operands, touched(call.attrs["axes"])
    first, *rest = axes
    if not rest or typical(sizes.product(x.shape[axis] for axis in axes)) < _LONG_REDUCTION:
        return None
    before, outer = sizes.product(x.shape[:first]), [axis for axis in axes if axis < x.ndim - 2]
    if axes[-1] == x.ndim - 1 and axes[-2] < x.ndim - 2 and x.shape[-2] != 1 and sizes.at_most(x.shape[-1], _SHORT_ROW):
        # Left for last, a short axis fills vectors together with the one before it.
        return call.op(call.op(ops.widened(x), outer, keepdims=True), -1, keepdims=True).astype(x.dtype)
    across_rows = axes[-1] < x.ndim - 1 and x.shape[-1] != 1
    if not (across_rows or before == 1) or typical(before) >= _FEW_RESULTS:
        return None
    return call.op(call.op(ops.widened(x), rest, keepdims=True), first, keepdims=True).astype(x.dtype)
