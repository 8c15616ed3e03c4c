"""The transforms along one axis and along several."""

import math
from collections.abc import Sequence
from typing import TypeAlias

from plait import ops
from plait.array.arguments import require_choice
from plait.errors import ArgumentError, DTypeError
from plait.fft.pairs import Complex, is_complex, parts
from plait.ir.sizes import Size
from plait.ops import Tensor
from plait.ops.axes import as_integer
from plait.ops.fourier import fourier
from plait.ops.sources import TensorLike, floating

Lengths: TypeAlias = Sequence[Size | None] | None
Axes: TypeAlias = Sequence[int] | None
#: The real part, and the imaginary one unless the signal is real.
_Signal: TypeAlias = list[Tensor]

# The power of the length by which the forward transform is divided. The inverse takes the rest.
_NORMS = {"backward": 0, "ortho": 0.5, "forward": 1}


def fft(x: TensorLike, n: Size | None = None, axis: int = -1, norm: str | None = None) -> Complex:
    """The transform along `axis`, which is first cut or padded with zeros to a length of `n`.

    `norm` says which direction is divided by the length: "backward" (the default), "forward", or "ortho"
    for its square root in both.
    """
    return Complex(*_transform("fft", x, [n], [axis], norm))


def ifft(x: TensorLike, n: Size | None = None, axis: int = -1, norm: str | None = None) -> Complex:
    """The inverse of `fft`."""
    return Complex(*_transform("ifft", x, [n], [axis], norm, inverse=True))


def rfft(x: TensorLike, n: Size | None = None, axis: int = -1, norm: str | None = None) -> Complex:
    """The first `n // 2 + 1` bins of `fft` for a real signal. The others are their conjugates."""
    return Complex(*_transform("rfft", x, [n], [axis], norm, half=True))


def irfft(x: TensorLike, n: Size | None = None, axis: int = -1, norm: str | None = None) -> Tensor:
    """The inverse of `rfft`: a real signal of length `n`, which by default is even."""
    return _transform("irfft", x, [n], [axis], norm, inverse=True, half=True)[0]


def fftn(x: TensorLike, s: Lengths = None, axes: Axes = None, norm: str | None = None) -> Complex:
    """`fft` along each of `axes`, at the lengths `s`. By default those are the last `len(s)` axes, or all."""
    return Complex(*_transform("fftn", x, s, axes, norm))


def ifftn(x: TensorLike, s: Lengths = None, axes: Axes = None, norm: str | None = None) -> Complex:
    """The inverse of `fftn`."""
    return Complex(*_transform("ifftn", x, s, axes, norm, inverse=True))


def rfftn(x: TensorLike, s: Lengths = None, axes: Axes = None, norm: str | None = None) -> Complex:
    """`rfft` along the last of `axes`, and `fft` along the others."""
    return Complex(*_transform("rfftn", x, s, axes, norm, half=True))


def irfftn(x: TensorLike, s: Lengths = None, axes: Axes = None, norm: str | None = None) -> Tensor:
    """The inverse of `rfftn`."""
    return _transform("irfftn", x, s, axes, norm, inverse=True, half=True)[0]


def _transform(
    name: str,
    x: TensorLike,
    lengths: Lengths,
    axes: Axes,
    norm: str | None,
    *,
    inverse: bool = False,
    half: bool = False,
) -> _Signal:
    """With `half`, the spectrum has only the bins up to the middle along the last of `axes`."""
    norm = "backward" if norm is None else norm
    require_choice(name, "norm", norm, list(_NORMS))
    signal = list(parts(x)) if is_complex(x) else [floating(x)]
    if half and not inverse and len(signal) == 2:
        raise ops.complain(name, "a real signal", "a complex one", kind=DTypeError)
    dtype, plan = signal[0].dtype, _plan(name, signal[0], lengths, axes, from_half=half and inverse)
    signal, last = list(map(ops.widened, signal)), list(plan)[-1]
    # A real signal is halved first and restored last, so that the other axes have less to do.
    for axis in plan if inverse else reversed(plan):
        rows = [ops.moveaxis(part, axis, -1) for part in signal]
        rows = _along_last(rows, plan[axis], inverse, half and axis == last)
        signal = [ops.moveaxis(part, -1, axis) for part in rows]
    scale = math.prod(plan.values()) ** (1 - _NORMS[norm] if inverse else _NORMS[norm])
    return [(part if scale == 1 else part / scale).astype(dtype) for part in signal]


def _plan(name: str, x: Tensor, lengths: Lengths, axes: Axes, *, from_half: bool) -> dict[int, int]:
    """The length of the transform along each axis. It decides the algorithm, so it cannot stay symbolic."""
    if not isinstance(lengths, Sequence | None):
        raise ops.complain(name, "a sequence of lengths", lengths, kind=ArgumentError)
    chosen = ops.normalize_axes(name, range(-len(lengths), 0) if axes is None and lengths else axes, x)
    lengths = [None] * len(chosen) if lengths is None else lengths
    if not chosen or len(lengths) != len(chosen):
        raise ops.complain(name, "at least one axis, and a length for each", f"axes {list(chosen)}", lengths)
    plan = {}
    for axis, given in zip(chosen, lengths, strict=True):
        own = 2 * (x.type.shape[axis] - 1) if from_half and axis == chosen[-1] else x.type.shape[axis]
        plan[axis] = length = as_integer(name, own if given is None else given)
        if length < 1:
            raise ops.complain(name, "a length of at least 1", f"{length} for axis {axis} of {x.type}")
    return plan


def _along_last(signal: _Signal, length: int, inverse: bool, half: bool) -> _Signal:
    bins = length // 2 + 1
    if half and inverse:
        # Each bin but the first, and the middle one of an even length, stands for its mirror image too.
        mirrored = (ops.iota(bins) > 0) & (2 * ops.iota(bins) < length)
        signal = [_fitted(part, bins) * ops.where(mirrored, 2, 1) for part in signal]
    real, imag = fourier(*(_fitted(part, length) for part in signal), inverse=inverse)
    if half:
        return [real] if inverse else [real[..., :bins], imag[..., :bins]]
    return [real, imag]


def _fitted(x: Tensor, length: int) -> Tensor:
    x = x[..., :length]
    return ops.pad(x, {x.ndim - 1: ops.Padding(0, length - x.type.shape[-1])})
