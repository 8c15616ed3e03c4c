"""Convolution over the last one to three axes, as functions and as layers."""

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from plait import ops
from plait.array import pad
from plait.array.arguments import require_choice
from plait.errors import ArgumentError
from plait.ir.sizes import Shape, Size
from plait.nn import init
from plait.nn.arguments import PerAxis, Space, divisor, of_rank, strict
from plait.ops import Slide, Tensor
from plait.ops.elementwise import promoted
from plait.ops.sources import TensorLike
from plait.settings import count
from plait.state.module import Module
from plait.state.variable import Parameter

#: NumPy's name for each of PyTorch's ways of padding.
_MODES = {"zeros": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def _apply(
    space: Space,
    op: Callable[..., Tensor],
    x: Tensor,
    kernel: Tensor,
    bias: TensorLike | None,
    slides: Sequence[Slide],
    groups: int,
) -> Tensor:
    batched = space.axes(x)[0] == 2
    result = op(x if batched else x[None], kernel, slides, count("groups", groups))
    if bias is not None:
        shift = ops.asarray(bias)
        complaint = ops.Complaint(space.name, "one bias for each output channel", (shift.type, result.type))
        result = result + ops.expand_dims(
            ops.conform(shift, result.type.shape[1:2], complaint), range(1, space.rank + 1)
        )
    return result if batched else result[0]


def conv(
    space: Space,
    input: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """Cross-correlation with a weight [outputs, inputs / groups, *taps]. `padding` may be "same" or "valid"."""
    x, kernel = promoted(input, weight)
    amounts = margins(space, kernel.type.shape[2:], stride, padding, dilation)
    steps = zip(space.each("stride", stride), space.each("dilation", dilation), amounts, strict=False)
    return _apply(space, ops.conv, x, kernel, bias, [Slide(a, b, *amount) for a, b, amount in steps], groups)


def margins(
    space: Space, taps: Shape, stride: PerAxis, padding: PerAxis | str, dilation: PerAxis
) -> list[tuple[Size, Size]]:
    """What a convolution's `padding` adds before and after each spatial axis."""
    if not isinstance(padding, str):
        return [(amount, amount) for amount in space.each("padding", padding, 0)]
    require_choice(space.name, "padding", padding, ("same", "valid"))
    if padding == "valid":
        return [(0, 0)] * space.rank
    if set(space.each("stride", stride)) != {1}:
        raise ops.complain(space.name, 'a stride of 1 with padding "same"', stride, kind=ArgumentError)
    totals = (step * (n - 1) for step, n in zip(space.each("dilation", dilation), taps, strict=False))
    return [(total // 2, total - total // 2) for total in totals]


def conv_transpose(
    space: Space,
    input: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> Tensor:
    """The transpose of a convolution, with a weight [inputs, outputs / groups, *taps]."""
    (x, kernel), lows = promoted(input, weight), space.each("padding", padding, 0)
    highs = [low - extra for low, extra in zip(lows, space.each("output_padding", output_padding, 0), strict=True)]
    slides = list(map(Slide, space.each("stride", stride), space.each("dilation", dilation), lows, highs))
    return _apply(space, ops.conv_transpose, x, kernel, bias, slides, groups)


conv1d, conv2d, conv3d = of_rank(1, conv), of_rank(2, conv), of_rank(3, conv)
conv_transpose1d, conv_transpose2d = of_rank(1, conv_transpose), of_rank(2, conv_transpose)
conv_transpose3d = of_rank(3, conv_transpose)


class _Filters(Module):
    _rank: ClassVar[int]

    def __init__(self, in_channels: int, out_channels: int, kernel_size: PerAxis, groups: int) -> None:
        self.in_channels, self.out_channels, self.kernel_size = in_channels, out_channels, kernel_size
        self.groups = divisor(self._space.name, "groups", groups, in_channels=in_channels, out_channels=out_channels)

    @property
    def _space(self) -> Space:
        return Space(type(self).__name__, self._rank)

    def _initialize(self, sides: tuple[int, int], bias: bool, dtype: Any) -> None:
        """`sides` are the channels along the weight's first two axes, before the second is divided into groups."""
        shape = (sides[0], sides[1] // self.groups, *self._space.each("kernel_size", self.kernel_size))
        fan = math.prod(shape[1:])
        self.weight = Parameter(init.by_fan(shape, fan, dtype))
        self.bias = Parameter(init.by_fan(self.out_channels, fan, dtype)) if bias else None


class _Conv(_Filters):
    """A convolution with a `weight` [out_channels, in_channels / groups, *kernel_size]."""

    @strict
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis | str = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        *,
        dtype: Any = None,
    ) -> None:
        require_choice(self._space.name, "padding_mode", padding_mode, list(_MODES))
        super().__init__(in_channels, out_channels, kernel_size, groups)
        self.stride, self.padding, self.dilation, self.padding_mode = stride, padding, dilation, padding_mode
        self._initialize((out_channels, in_channels), bias, dtype)

    def forward(self, input: TensorLike) -> Tensor:
        space, x, padding = self._space, ops.asarray(input), self.padding
        if self.padding_mode != "zeros":
            amounts = margins(space, self.weight.shape[2:], self.stride, padding, self.dilation)
            x, padding = pad(x, [(0, 0)] * space.axes(x)[0] + amounts, _MODES[self.padding_mode]), 0
        return conv(space, x, self.weight, self.bias, self.stride, padding, self.dilation, self.groups)


class _ConvTranspose(_Filters):
    """A transposed convolution with a `weight` [in_channels, out_channels / groups, *kernel_size]."""

    @strict
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        output_padding: PerAxis = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: PerAxis = 1,
        *,
        dtype: Any = None,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, groups)
        self.stride, self.padding, self.output_padding, self.dilation = stride, padding, output_padding, dilation
        self._initialize((in_channels, out_channels), bias, dtype)

    @strict
    def forward(self, input: TensorLike) -> Tensor:
        settings = self.stride, self.padding, self.output_padding, self.groups, self.dilation
        return conv_transpose(self._space, input, self.weight, self.bias, *settings)


class Conv1d(_Conv):
    _rank = 1


class Conv2d(_Conv):
    _rank = 2


class Conv3d(_Conv):
    _rank = 3


class ConvTranspose1d(_ConvTranspose):
    _rank = 1


class ConvTranspose2d(_ConvTranspose):
    _rank = 2


class ConvTranspose3d(_ConvTranspose):
    _rank = 3
