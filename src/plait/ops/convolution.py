"""Convolution and its transpose, on [batch, channel, *space]."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from plait.errors import ArgumentError
from plait.ir import dtypes, sizes
from plait.ir.dtypes import Array
from plait.ir.graph import Attrs, TensorType, type_of
from plait.ir.sizes import Size
from plait.ops.axes import replaced
from plait.ops.checks import conform, require_at_most, require_equal
from plait.ops.composite import composite
from plait.ops.linear import bilinear
from plait.ops.loops import member_by_member
from plait.ops.origins import Complaint, complain
from plait.ops.primitive import NUMBER, Accuracy, Example, Primitive, Site, Tangents, example
from plait.ops.shapes import moveaxis, permute_dims, reshape
from plait.ops.slicing import Padding, Span, pad, strided_slice
from plait.ops.sources import all_batched
from plait.ops.tensor import Tensor
from plait.ops.tracing import apply
from plait.ops.windows import Window, require_fit, require_steps


class Slide(NamedTuple):
    """How a kernel moves along one spatial axis: a `Window` whose size is the kernel's."""

    stride: int = 1
    dilation: int = 1
    low: Size = 0
    high: Size = 0


def windows_of(kernel_shape: Sequence[Size], slides: Sequence[Slide]) -> list[Window]:
    return [Window(size, *slide) for size, slide in zip(kernel_shape[2:], slides, strict=True)]


class Conv(Primitive):
    """Cross-correlation with a kernel of shape [outputs, inputs / groups, *taps]."""

    kinds = NUMBER
    accuracy = Accuracy.ROUNDING
    widens = True

    def infer(self, x: TensorType, kernel: TensorType, *, slides: tuple[Slide, ...], groups: int) -> TensorType:
        self.check_kind(x, kernel)
        assert x.shape[1] == kernel.shape[1] * groups
        space = (window.length(n) for window, n in zip(windows_of(kernel.shape, slides), x.shape[2:], strict=True))
        return TensorType(x.dtype, (x.shape[0], kernel.shape[0], *space))

    def reference(self, x: Array, kernel: Array, *, slides: Any, groups: int) -> Array:
        shape = self.infer(type_of(x), type_of(kernel), slides=slides, groups=groups).static_shape
        assert shape is not None
        batch, outputs, *space = shape
        working = dtypes.working(x.dtype)
        margins = [(max(0, slide.low), max(0, slide.high)) for slide in slides]
        padded = np.pad(x.astype(working), [(0, 0), (0, 0), *margins])
        grouped = kernel.astype(working).reshape(groups, outputs // groups, *kernel.shape[1:])
        result = np.zeros((batch, groups, outputs // groups, math.prod(space)), working)
        for taps in itertools.product(*map(range, kernel.shape[2:])):
            seen, weights = padded, grouped
            for axis, (tap, slide) in enumerate(zip(taps, slides, strict=True)):
                first = margins[axis][0] - slide.low + tap * slide.dilation
                seen = seen.take(first + np.arange(space[axis]) * slide.stride, axis + 2)
                weights = weights[:, :, :, tap]
            result += weights @ seen.reshape(batch, groups, kernel.shape[1], result.shape[-1])
        return result.reshape(shape).astype(x.dtype)

    def jvp(self, site: Site, tangents: Tangents, result: Tensor) -> Tensor | None:
        return bilinear(self, site, tangents)

    def transpose(self, site: Site, cotangent: Tensor) -> Tangents:
        if all(site.marked):
            return super().transpose(site)
        (x, kernel), groups = site.operands, site.attrs["groups"]
        # The padding at the far end is restated as what the last window really reaches.
        slides = [
            Slide(w.stride, w.dilation, w.low, (count - 1) * w.stride + w.reach - w.low - n)
            for w, count, n in zip(
                windows_of(kernel.type.shape, site.attrs["slides"]),
                cotangent.type.shape[2:],
                x.type.shape[2:],
                strict=True,
            )
        ]
        if site.marked[0]:
            # Where padding alone fills a window, an axis may be empty, which no convolution gives. It gets a spare.
            spares = [
                0 if sizes.at_most(1, n) or sizes.at_most(w.low + w.high + 1, w.reach) else 1
                for w, n in zip(windows_of(kernel.type.shape, site.attrs["slides"]), x.type.shape[2:], strict=True)
            ]
            slides = [slide._replace(high=slide.high - spare) for slide, spare in zip(slides, spares, strict=True)]
            whole = CONV_TRANSPOSE(cotangent, kernel, slides=tuple(slides), groups=groups)
            return [
                strided_slice(whole, {2 + i: Span(0, x.type.shape[2 + i]) for i, spare in enumerate(spares) if spare}),
                None,
            ]
        # The kernel's cotangent is a convolution too, in which the batch and the channels change places.
        grouped = reshape(x, (x.type.shape[0], groups, kernel.type.shape[1], *x.type.shape[2:]))
        turned = reshape(
            moveaxis(grouped, (0, 2), (2, 0)), (kernel.type.shape[1], groups * x.type.shape[0], *x.type.shape[2:])
        )
        slides = [slide._replace(stride=slide.dilation, dilation=slide.stride) for slide in slides]
        return [None, moveaxis(conv(turned, moveaxis(cotangent, 0, 1), slides, groups), 0, 1)]

    def batch(self, site: Site, size: Size) -> Sequence[Tensor]:
        if not site.marked[1]:
            x, kernel = site.operands
            result = conv(reshape(x, (size * x.type.shape[1], *x.type.shape[2:])), kernel, **site.attrs)
            return [reshape(result, (size, x.type.shape[1], *result.type.shape[1:]))]
        if int(size) == 0:
            return member_by_member(self, site, size)
        # Each member of the batch becomes a set of groups.
        x, kernel = all_batched(site, size)
        wide = reshape(moveaxis(x, 0, 1), (x.type.shape[1], size * x.type.shape[2], *x.type.shape[3:]))
        stacked = reshape(kernel, (size * kernel.type.shape[1], *kernel.type.shape[2:]))
        result = conv(wide, stacked, site.attrs["slides"], site.attrs["groups"] * int(size))
        return [moveaxis(reshape(result, (x.type.shape[1], size, kernel.type.shape[1], *result.type.shape[2:])), 1, 0)]

    def cost(self, operands: Sequence[TensorType], results: Sequence[TensorType], attrs: Attrs) -> Size:
        return 2 * results[0].size * sizes.product(operands[1].shape[1:])

    def examples(self) -> Sequence[Example]:
        same = Slide(low=1, high=1)
        return [
            example(lambda x, w: conv(x, w, [same, Slide(2, 2, 3, 0)]), (2, 17, 5, 9), (20, 17, 3, 2)),
            example(lambda x, w: conv(x, w, [Slide(2, low=2)], groups=2), (2, 6, 19), (10, 3, 4)),
            example(lambda x, w: conv(x, w, [same, same], groups=19), (2, 19, 4, 11), (19, 1, 3, 3)),
            example(lambda x, w: conv(x, w, [same] * 3, groups=2), (1, 2, 3, 4, 5), (6, 1, 2, 3, 2)),
        ]


CONV = Conv("conv")


def _check_ranks(operation: str, x: Tensor, kernel: Tensor, slides: Sequence[Slide], groups: int) -> None:
    if not x.ndim == kernel.ndim == len(slides) + 2:
        raise complain(operation, f"an input and a kernel of rank {len(slides) + 2}", x.type, kernel.type)
    if groups < 1:
        raise complain(operation, "at least one group", groups, kind=ArgumentError)
    complaint = Complaint(operation, f"a kernel whose first size divides into {groups} groups", (kernel.type,))
    require_equal(kernel.type.shape[0] % groups, 0, complaint)


def conv(x: Tensor, kernel: Tensor, slides: Sequence[Slide], groups: int = 1) -> Tensor:
    """Convolves [batch, inputs, *space] with a kernel [outputs, inputs / groups, *taps]."""
    _check_ranks("conv", x, kernel, slides, groups)
    need = "as many input channels as its kernel takes" + (f" in {groups} groups" if groups > 1 else "")
    x = conform(
        x, replaced(x.type.shape, 1, kernel.type.shape[1] * groups), Complaint("conv", need, (x.type, kernel.type))
    )
    require_fit("conv", x, dict(enumerate(windows_of(kernel.type.shape, slides), 2)))
    return apply(CONV, x, kernel, slides=tuple(slides), groups=groups)


@composite(
    "conv_transpose",
    example(lambda x, w: conv_transpose(x, w, [Slide(2, 1, 1, 0), Slide(1, 2, 0, -1)]), (2, 5, 4, 6), (5, 7, 3, 2)),
    example(lambda x, w: conv_transpose(x, w, [Slide(3, 2, 2, 1)], groups=2), (2, 4, 9), (4, 3, 4)),
    kinds=NUMBER,
)
def CONV_TRANSPOSE(x: Tensor, kernel: Tensor, *, slides: tuple[Slide, ...], groups: int) -> Tensor:
    """With a stride of s, each of the s phases of the output is a plain convolution with every s-th tap.

    One convolution computes all the phases as extra channels, which are then interleaved. No zero is
    inserted into the input, and so none is multiplied.
    """
    rank, inputs, outputs = len(slides), kernel.type.shape[0] // groups, kernel.type.shape[1]
    reaches = [window.reach for window in windows_of(kernel.type.shape, slides)]
    strides = [slide.stride for slide in slides]
    dilations = [slide.dilation if slide.stride == 1 else 1 for slide in slides]
    kernel = pad(kernel, {2 + i: Padding(gap=slides[i].dilation // dilations[i] - 1) for i in range(rank)})
    taps = [sizes.ceil_divide(size, stride) for size, stride in zip(kernel.type.shape[2:], strides, strict=True)]
    # A kernel shorter than its stride leaves some phases with no taps: those are zeros, and are not computed.
    used = [n if sizes.at_most(n, stride) else stride for n, stride in zip(kernel.type.shape[2:], strides, strict=True)]
    kernel = pad(kernel, {2 + i: Padding(high=taps[i] * used[i] - kernel.type.shape[2 + i]) for i in range(rank)})
    kernel = reshape(kernel, (groups, inputs, outputs, *itertools.chain(*zip(taps, used, strict=True))))
    tap_axes, phase_axes = range(3, kernel.ndim, 2), range(4, kernel.ndim, 2)
    kernel = strided_slice(
        kernel, {axis: Span(count - 1, count, -1) for axis, count in zip(tap_axes, taps, strict=True)}
    )
    kernel = permute_dims(kernel, (0, *phase_axes, 2, 1, *tap_axes))
    kernel = reshape(kernel, (groups * sizes.product(used) * outputs, inputs, *taps))

    lengths = [
        (n - 1) * slide.stride + reach - slide.low - slide.high
        for n, slide, reach in zip(x.type.shape[2:], slides, reaches, strict=True)
    ]
    # Compute only the whole strides that the wanted outputs fall in.
    skipped = [slide.low // slide.stride for slide in slides]
    inner = []
    for i, slide in enumerate(slides):
        overlap = (taps[i] - 1) * dilations[i]
        end = sizes.ceil_divide(slide.low + lengths[i], slide.stride)
        inner.append(Slide(1, dilations[i], overlap - skipped[i], end - x.type.shape[2 + i]))
    phases = conv(x, kernel, inner, groups)

    space = phases.type.shape[2:]
    phases = reshape(phases, (x.type.shape[0], groups, *used, outputs, *space))
    phases = pad(phases, {2 + i: Padding(high=strides[i] - used[i]) for i in range(rank)})
    interleaved = itertools.chain(*((3 + rank + i, 2 + i) for i in range(rank)))
    phases = permute_dims(phases, (0, *interleaved, 1, 2 + rank))
    # Merging axes while the channels are last lets the back end keep them there.
    whole = reshape(phases, (x.type.shape[0], *(n * s for n, s in zip(space, strides, strict=True)), groups * outputs))
    whole = strided_slice(whole, {1 + i: Span(slide.low % slide.stride, lengths[i]) for i, slide in enumerate(slides)})
    return permute_dims(whole, (0, rank + 1, *range(1, rank + 1)))


def conv_transpose(x: Tensor, kernel: Tensor, slides: Sequence[Slide], groups: int = 1) -> Tensor:
    """The transpose of `conv` in its input, for a kernel [inputs, outputs / groups, *taps].

    Here `low` and `high` are cut from the full result; negative amounts add zeros.
    """
    _check_ranks("conv_transpose", x, kernel, slides, groups)
    complaint = Complaint("conv_transpose", "as many input channels as its kernel takes", (x.type, kernel.type))
    x = conform(x, replaced(x.type.shape, 1, kernel.type.shape[0]), complaint)
    for n, window in zip(x.type.shape[2:], windows_of(kernel.type.shape, slides), strict=True):
        require_steps("conv_transpose", window)
        length = (n - 1) * window.stride + window.reach - window.low - window.high
        require_at_most(1, length, Complaint("conv_transpose", "padding that leaves an output", (x.type, kernel.type)))
    return CONV_TRANSPOSE(x, kernel, slides=tuple(slides), groups=groups)
