"""The rewrites that bring a graph to the forms for which the CPU has kernels."""

from plait import ops
from plait.backends.cpu.products import Products
from plait.ir import sizes
from plait.kernel.target import Target
from plait.lowering.planning import typical
from plait.lowering.spread import SPREAD
from plait.ops import Tensor
from plait.ops.axes import touched
from plait.ops.convolution import CONV
from plait.ops.linear import MATMUL
from plait.ops.reductions import Reduce
from plait.ops.windows import FOLD
from plait.passes.engine import Call, Rules

# A reduction with fewer results than this cannot be shared well among threads.
_FEW_RESULTS = 1024
_LONG_REDUCTION = 1024


def layout_rules(target: Target, *, use_winograd: bool = True) -> Rules:
    rules, products = Rules(), Products(target, use_winograd)
    rules.on(MATMUL)(products.lower_matmul)
    rules.on(CONV)(products.lower_conv)
    rules.on(FOLD)(lower_fold)
    rules.on(where=lambda op: isinstance(op, Reduce))(reduce_in_two_steps)
    return rules


def lower_fold(call: Call) -> Tensor:
    return ops.sum(ops.apply(SPREAD, *call.operands, **call.attrs), call.attrs["axis"] + 1)


def reduce_in_two_steps(call: Call) -> Tensor | None:
    """Keeping the first reduced axis for a second step gives threads something to divide."""
    assert isinstance(call.op, Reduce)
    (x,), axes = call.operands, touched(call.attrs["axes"])
    first, *rest = axes
    if not rest or typical(sizes.product(x.shape[axis] for axis in axes)) < _LONG_REDUCTION:
        return None
    before = sizes.product(x.shape[:first])
    across_rows = axes[-1] < x.ndim - 1 and x.shape[-1] != 1
    if not (across_rows or before == 1) or typical(before) >= _FEW_RESULTS:
        return None
    return call.op(call.op(ops.widened(x), rest, keepdims=True), first, keepdims=True).astype(x.dtype)
