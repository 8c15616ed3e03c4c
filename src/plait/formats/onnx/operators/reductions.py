"""The ten reductions, and the positions of extremes."""

from collections.abc import Callable, Sequence

from plait import ops
from plait.formats.source.arguments import static_ints
from plait.formats.source.converters import Converter, converts
from plait.ir import dtypes, sizes
from plait.ops import Tensor

#: Reduces the given axes, and keeps them.
Reduction = Callable[[Tensor, tuple[int, ...]], Tensor]


def _sum(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    return ops.sum(x, axes, keepdims=True)


def _real(x: Tensor) -> Tensor:
    return ops.widened(x) if dtypes.is_float(x.dtype) else x.astype(dtypes.float64)


def _square(x: Tensor) -> Tensor:
    return x * x


def _mean(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    if dtypes.is_float(x.dtype):
        return ops.mean(x, axes, keepdims=True)
    wide = x if x.dtype == dtypes.uint64 else x.astype(dtypes.int64)
    return ops.truncate_divide(_sum(wide, axes), sizes.product(x.shape[axis] for axis in axes))


def root(squares: Tensor) -> Tensor:
    """The square root that ends a norm, with the subgradient 0 at zero."""
    is_zero = squares == 0
    return ops.where(is_zero, 0, ops.sqrt(ops.where(is_zero, 1, squares)))


def euclidean_norm(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    # The squares of float32 values overflow and underflow long before the norm does.
    wide = x.astype(dtypes.float32 if x.dtype == dtypes.float16 else dtypes.float64)
    return ops.narrowed(root(_sum(_square(wide), axes)), x.dtype)


_REDUCTIONS: dict[str, Reduction] = {
    "ReduceL1": lambda x, axes: _sum(abs(x), axes),
    "ReduceL2": euclidean_norm,
    "ReduceLogSum": lambda x, axes: ops.log(_sum(_real(x), axes)),
    "ReduceLogSumExp": lambda x, axes: ops.logsumexp(_real(x), axes, keepdims=True),
    "ReduceMax": lambda x, axes: ops.max(x, axes, keepdims=True),
    "ReduceMean": _mean,
    "ReduceMin": lambda x, axes: ops.min(x, axes, keepdims=True),
    "ReduceProd": lambda x, axes: ops.prod(x, axes, keepdims=True),
    "ReduceSum": _sum,
    "ReduceSumSquare": lambda x, axes: _sum(_square(ops.widened(x)), axes),
}


def _reducing(name: str, reduction: Reduction) -> Converter:
    def converter(
        x: Tensor,
        axes_input: Tensor | None = None,
        *,
        axes: Sequence[int] = (),
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Tensor:
        if axes_input is not None and axes_input.size != 0:
            axes = static_ints(axes_input, "axes")
        reduced = ops.normalize_axes(name, axes if axes or noop_with_empty_axes else None, x)
        result = ops.narrowed(reduction(x, reduced), x.dtype)
        return result if keepdims else ops.squeeze(result, reduced)

    return converter


for _name, _reduction in _REDUCTIONS.items():
    converts(_name)(_reducing(_name, _reduction))


@converts("ArgMax")
def argmax(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    return ops.argmax(x, axis, bool(keepdims), last=bool(select_last_index))


@converts("ArgMin")
def argmin(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    return ops.argmin(x, axis, bool(keepdims), last=bool(select_last_index))
