"""Batch and instance normalisation, which may keep running statistics for eval mode."""

from typing import Any, ClassVar

import numpy as np

from plait import ops
from plait.errors import ArgumentError, DTypeError
from plait.ir import sizes
from plait.layers.normalization import moments
from plait.nn import init
from plait.nn.arguments import Space, per_channel, require_channels, strict
from plait.nn.normalization import Normalization, by_channel
from plait.ops import Tensor
from plait.ops.sources import TensorLike, floating
from plait.settings import count
from plait.state.variable import Variable


@strict
def batch_norm(
    input: TensorLike,
    running_mean: TensorLike | None,
    running_var: TensorLike | None,
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    training: bool = False,
    momentum: TensorLike = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalises each channel by the running statistics or, in `training`, by the batch's, and then moves those."""
    x, running = floating(input), (running_mean, running_var)
    y = _normalized("batch_norm", x, (0, *range(2, x.ndim)) if training else None, running, momentum, eps)
    return by_channel("batch_norm", y, weight, bias).astype(x.dtype)


@strict
def instance_norm(
    input: TensorLike,
    running_mean: TensorLike | None = None,
    running_var: TensorLike | None = None,
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    use_input_stats: bool = True,
    momentum: TensorLike = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """`batch_norm` for each sample by itself."""
    x, running = floating(input), (running_mean, running_var)
    y = _normalized("instance_norm", x, tuple(range(2, x.ndim)) if use_input_stats else None, running, momentum, eps)
    return by_channel("instance_norm", y, weight, bias).astype(x.dtype)


def _normalized(
    name: str, x: Tensor, axes: tuple[int, ...] | None, running: tuple[Any, Any], momentum: TensorLike, eps: float
) -> Tensor:
    """`x`, widened, by its own statistics along `axes`, or without any, by the running mean and variance."""
    require_channels(name, x)
    wide = ops.widened(x)
    if axes is None:
        if any(values is None for values in running):
            raise ops.complain(name, "running statistics outside training", None, kind=ArgumentError)
        mean, variance = (ops.widened(per_channel(name, values, x)) for values in running)
        return (wide - mean) * (1 / ops.sqrt(variance + eps))
    n = sizes.product(x.type.shape[axis] for axis in axes)
    ops.require_at_most(2, n, ops.Complaint(name, "more than one value for each channel in training", (x.type,)))
    mean, variance = moments(wide, axes)
    unbiased = variance * n / (n - 1)
    for variable, new in zip(running, (mean, unbiased), strict=True):
        if isinstance(variable, Variable):
            old = per_channel(name, variable, x)
            moved = old + momentum * (ops.mean(ops.stop_gradient(new), 0) - old)
            variable.value = ops.reshape(moved, variable.shape).astype(variable.dtype)
        elif variable is not None:
            need = "running statistics that are Variables in training"
            raise ops.complain(name, need, f"a {type(variable).__name__}", kind=DTypeError)
    return ops.standardize(wide, axes, eps)


class _Running(Normalization):
    _rank: ClassVar[int]

    def __init__(
        self, num_features: int, eps: float, momentum: float | None, affine: bool, tracks: bool, dtype: Any
    ) -> None:
        self.num_features, self.eps, self.momentum = count("num_features", num_features, least=0), eps, momentum
        super().__init__(num_features, affine, True, dtype)
        self.running_mean = Variable(init.zeros(num_features, dtype=dtype)) if tracks else None
        self.running_var = Variable(init.ones(num_features, dtype=dtype)) if tracks else None
        self.num_batches_tracked = Variable(np.int64(0)) if tracks else None

    def _arguments(self, momentum: TensorLike) -> tuple[Any, ...]:
        """Those of `batch_norm` after its input."""
        uses_batch = self.training or self.running_mean is None
        return self.running_mean, self.running_var, self.weight, self.bias, uses_batch, momentum, self.eps


class _BatchNorm(_Running):
    """`batch_norm` as a layer. With `momentum=None`, the running statistics are plain means over all batches."""

    @strict
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        *,
        dtype: Any = None,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, dtype)

    def forward(self, input: TensorLike) -> Tensor:
        x, ranks = ops.asarray(input), (2, 3) if self._rank == 1 else (self._rank + 2,)
        if x.ndim not in ranks:
            raise ops.complain(type(self).__name__, f"an input of rank {' or '.join(map(str, ranks))}", x.type)
        momentum: TensorLike = self.momentum
        if self.training and (batches := self.num_batches_tracked) is not None:
            batches.value += 1
            momentum = 1 / batches.value.astype(ops.widened(floating(x)).dtype) if momentum is None else momentum
        return batch_norm(x, *self._arguments(momentum))


class _InstanceNorm(_Running):
    """`instance_norm` as a layer."""

    @strict
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        *,
        dtype: Any = None,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, dtype)

    def forward(self, input: TensorLike) -> Tensor:
        x = ops.asarray(input)
        batched = Space(type(self).__name__, self._rank).axes(x)[0] == 2
        y = instance_norm(x if batched else x[None], *self._arguments(self.momentum))
        return y if batched else y[0]


class BatchNorm1d(_BatchNorm):
    _rank = 1


class BatchNorm2d(_BatchNorm):
    _rank = 2


class BatchNorm3d(_BatchNorm):
    _rank = 3


class InstanceNorm1d(_InstanceNorm):
    _rank = 1


class InstanceNorm2d(_InstanceNorm):
    _rank = 2


class InstanceNorm3d(_InstanceNorm):
    _rank = 3
