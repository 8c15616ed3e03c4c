"""Convolution over the last one to three axes."""

from collections.abc import Callable, Sequence

from plait import ops
from plait.array.arguments import require_choice
from plait.errors import ArgumentError
from plait.ir.sizes import Shape, Size
from plait.nn.arguments import PerAxis, Space, of_rank
from plait.ops import Slide, Tensor
from plait.ops.elementwise import promoted
from plait.ops.sources import TensorLike
from plait.settings import count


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
