"""Cutting, joining and padding."""

from collections.abc import Mapping, Sequence

from plait import ops
from plait.errors import ArgumentError
from plait.formats.source.arguments import as_sizes, chosen, require_length, require_one_type, static_ints
from plait.formats.source.converters import converts
from plait.ir import sizes
from plait.ir.sizes import Size
from plait.ops import Padding, Tensor
from plait.ops.padding import continued, filled


@converts("Slice")
def slice_by_attributes(
    x: Tensor, *, starts: Sequence[int], ends: Sequence[int], axes: Sequence[int] | None = None
) -> Tensor:
    return _slice(x, starts, ends, axes, None)


@converts("Slice", since=10)
def slice_by_inputs(
    x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None = None, steps: Tensor | None = None
) -> Tensor:
    return _slice(
        x,
        as_sizes(starts, "starts", signed=True),
        as_sizes(ends, "ends", signed=True),
        None if axes is None else static_ints(axes, "axes"),
        None if steps is None else static_ints(steps, "steps"),
    )


def _slice(
    x: Tensor, starts: Sequence[Size], ends: Sequence[Size], axes: Sequence[int] | None, steps: Sequence[int] | None
) -> Tensor:
    axes = ops.normalize_axes("Slice", range(len(starts)) if axes is None else axes, x)
    steps = (1,) * len(starts) if steps is None else steps
    for what, items in (("ends", ends), ("axes", axes), ("steps", steps)):
        require_length("Slice", what, items, len(starts))
    spans = {}
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        if step < 0 and not sizes.at_most(-1, start):
            # Unlike in Python, a start before the first element still takes that element.
            start = sizes.maximum(start, -x.shape[axis])
        spans[axis] = ops.span(x.shape[axis], start, end, step)
    return ops.strided_slice(x, spans)


@converts("Split")
def split(
    x: Tensor,
    lengths: Tensor | None = None,
    *,
    axis: int = 0,
    split: Sequence[Size] = (),
    num_outputs: int | None = None,
    outputs: int,
) -> list[Tensor]:
    whole = x.shape[ops.normalize_axis("Split", axis, x)]
    if lengths is not None and lengths.size != 0:
        split = as_sizes(lengths, "split")
    if num_outputs is not None:
        if split or num_outputs != outputs:
            need = f"either split, or num_outputs to be {outputs}"
            raise ops.complain("Split", need, f"num_outputs {num_outputs}", kind=ArgumentError)
        piece = sizes.ceil_divide(whole, outputs)
        ends = [sizes.minimum(piece * i, whole) for i in range(outputs)] + [whole]
        split = [ends[i + 1] - ends[i] for i in range(outputs)]
    split = split or [whole // outputs] * outputs
    require_length("Split", "split", split, outputs)
    return ops.split(x, split, axis)


@converts("Concat")
def concat(*pieces: Tensor, axis: int = 1) -> Tensor:
    require_one_type("Concat", *pieces)
    return ops.concat(pieces, axis)


@converts("Pad")
def first_pad(x: Tensor, *, paddings: Sequence[int], mode: str = "constant", value: float = 0.0) -> Tensor:
    return _pad(x, paddings, range(x.ndim), mode, ops.asarray(value))


@converts("Pad", since=2)
def pad_by_attributes(x: Tensor, *, pads: Sequence[int], mode: str = "constant", value: float = 0.0) -> Tensor:
    return _pad(x, pads, range(x.ndim), mode, ops.asarray(value))


@converts("Pad", since=11)
def pad(
    x: Tensor, pads: Tensor, fill: Tensor | None = None, axes: Tensor | None = None, *, mode: str = "constant"
) -> Tensor:
    padded = ops.normalize_axes("Pad", None if axes is None else static_ints(axes, "axes"), x)
    fill = ops.asarray(0) if fill is None or fill.size == 0 else fill
    return _pad(x, as_sizes(pads, "pads", signed=True), padded, mode, fill)


def _pad(x: Tensor, pads: Sequence[Size], axes: Sequence[int], mode: str, fill: Tensor) -> Tensor:
    require_length("Pad", "pads", pads, 2 * len(axes))
    paddings = {axis: Padding(pads[i], pads[len(axes) + i]) for i, axis in enumerate(axes)}
    paddings = {axis: padding for axis, padding in paddings.items() if padding != Padding()}
    if chosen("Pad", "mode", mode, ("constant", "reflect", "edge", "wrap")) == "constant":
        return _filled(x, paddings, ops.reshape(fill, ()).astype(x.dtype))
    for axis, padding in paddings.items():
        x = continued(x, axis, padding, mode)
    return x


def _filled(x: Tensor, paddings: Mapping[int, Padding], fill: Tensor) -> Tensor:
    if (value := ops.known(fill)) is not None and value.dtype != object:
        return ops.pad(x, paddings, value)
    return filled(x, paddings, fill)


@converts("CenterCropPad")
def center_crop_pad(x: Tensor, shape: Tensor, *, axes: Sequence[int] | None = None) -> Tensor:
    wanted, axes = as_sizes(shape, "the shape"), ops.normalize_axes("CenterCropPad", axes, x)
    require_length("CenterCropPad", "a shape", wanted, len(axes))
    paddings = {}
    for axis, length in zip(axes, wanted, strict=True):
        growth = length - x.shape[axis]
        low = sizes.maximum(growth, 0) // 2 - sizes.maximum(-growth, 0) // 2
        paddings[axis] = Padding(low, growth - low)
    return ops.pad(x, paddings)
