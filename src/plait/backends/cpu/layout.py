"""Rewrites for CPUs: products and convolutions become contractions, with the channels last."""

from plait import ops
from plait.backends.cpu.byte_products import as_bytes, corrected
from plait.backends.cpu.tiles import choose_tile
from plait.ir import dtypes, sizes
from plait.kernel.target import Target
from plait.lowering.contraction import contract, words
from plait.lowering.planning import typical
from plait.lowering.spread import SPREAD
from plait.ops import Tensor
from plait.ops.axes import touched
from plait.ops.convolution import CONV, windows_of
from plait.ops.linear import MATMUL
from plait.ops.reductions import Reduce
from plait.ops.shapes import BROADCAST
from plait.ops.windows import FOLD
from plait.passes.engine import Call, Rules, producer

# A reduction with fewer results than this cannot be shared well among threads.
_FEW_RESULTS = 1024
_LONG_REDUCTION = 1024


def layout_rules(target: Target) -> Rules:
    rules = Rules()

    def product(a: Tensor, b: Tensor, batch: int) -> Tensor:
        if b.shape[-1] == 1:
            # A single column would fill one lane of each vector.
            depth = b.shape[batch:-1]
            spread = ops.reshape(b, (*b.shape[:batch], *(1,) * (a.ndim - len(depth) - batch), *depth))
            return ops.expand_dims(ops.sum(a * spread, range(a.ndim - len(depth), a.ndim)), -1)
        return contract(a, b, batch, choose_tile(b.shape[-1], a.dtype, target).columns)

    @rules.on(MATMUL)
    def lower_matmul(call: Call) -> Tensor:
        a, b = call.operands
        if (repeated := producer(b, BROADCAST)) and not any(repeated.attrs["axes"][-2:]):
            (b,) = repeated.operands
        if (right := as_bytes(b, -2, dtypes.int8)) and (left := as_bytes(a, -1, dtypes.uint8)):
            width = choose_tile(b.shape[-1], dtypes.int32, target).columns
            codes = contract(words(left.codes, -1), words(right.codes, -2), a.ndim - 2, width, of_bytes=True)
            return corrected(codes, left, right, b)
        return product(ops.widened(a), ops.widened(b), a.ndim - 2).astype(a.dtype)

    @rules.on(CONV)
    def lower_conv(call: Call) -> Tensor:
        """The transposes around it cancel with those of the next convolution."""
        x, kernel = map(ops.widened, call.operands)
        groups, rank = call.attrs["groups"], x.ndim - 2
        outputs, inputs, *taps = kernel.shape
        windows = ops.unfold(
            ops.moveaxis(x, 1, -1), dict(enumerate(windows_of(kernel.shape, call.attrs["slides"]), 1))
        )
        places = windows.shape[: rank + 1]
        if groups > 1 and inputs == 1:
            # Depthwise: a sum over the taps, a vector of channels at a time.
            windows = ops.expand_dims(ops.moveaxis(windows, rank + 1, -1), -1)
            windows = ops.broadcast_to(windows, (*places, *taps, groups, outputs // groups))
            weights = ops.moveaxis(ops.squeeze(kernel, 1), 0, -1)
            result = ops.sum(
                ops.reshape(windows, (*places, *taps, outputs)) * weights, range(rank + 1, 2 * rank + 1)
            )
        else:
            windows = ops.moveaxis(
                ops.reshape(windows, (*places, groups, inputs, *taps)), (rank + 1, rank + 2), (0, -1)
            )
            kernel = ops.moveaxis(
                ops.reshape(kernel, (groups, outputs // groups, inputs, *taps)), (2, 1), (-2, -1)
            )
            result = ops.reshape(ops.moveaxis(product(windows, kernel, 1), 0, -2), (*places, outputs))
        return ops.moveaxis(result, -1, 1).astype(call.operands[0].dtype)

    @rules.on(FOLD)
    def lower_fold(call: Call) -> Tensor:
        return ops.sum(ops.apply(SPREAD, *call.operands, **call.attrs), call.attrs["axis"] + 1)

    @rules.on(where=lambda op: isinstance(op, Reduce))
    def reduce_in_two_steps(call: Call) -> Tensor | None:
        """Keeping the first reduced axis for a second step gives threads something to divide."""
        assert isinstance(call.op, Reduce)
        (x,), axes = call.operands, touched(call.attrs["axes"])
        first, *rest = axes
        before = sizes.product(x.shape[:first])
        length = sizes.product(x.shape[axis] for axis in axes)
        across_rows = axes[-1] < x.ndim - 1 and x.shape[-1] != 1
        if (
            not rest
            or typical(length) < _LONG_REDUCTION
            or not (across_rows or before == 1)
            or typical(before) >= _FEW_RESULTS
        ):
            return None
        return call.op(call.op(ops.widened(x), rest, keepdims=True), first, keepdims=True).astype(x.dtype)

    return rules
