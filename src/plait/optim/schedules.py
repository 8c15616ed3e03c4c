"""Rates as functions of the number of updates made. They are traced, so a schedule is part of the compiled step."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import plait
from plait import Tensor
from plait.optim.optimizer import Schedule
from plait.settings import amount, count


@dataclass(frozen=True)
class StepLR:
    """Multiplies the rate by `gamma` after every `step_size` updates."""

    step_size: int
    gamma: float = 0.1

    def __post_init__(self) -> None:
        count("step_size", self.step_size)
        amount("gamma", self.gamma)

    def __call__(self, lr: Tensor, step: Tensor) -> Tensor:
        return lr * self.gamma ** (step // self.step_size)


@dataclass(frozen=True)
class MultiStepLR:
    """Multiplies the rate by `gamma` at each of `milestones`."""

    milestones: Sequence[int]
    gamma: float = 0.1

    def __post_init__(self) -> None:
        object.__setattr__(self, "milestones", _milestones(self.milestones))
        amount("gamma", self.gamma)

    def __call__(self, lr: Tensor, step: Tensor) -> Tensor:
        for milestone in self.milestones:
            lr = plait.where(step < milestone, lr, lr * self.gamma)
        return lr


@dataclass(frozen=True)
class ExponentialLR:
    """Multiplies the rate by `gamma` after every update."""

    gamma: float

    def __post_init__(self) -> None:
        amount("gamma", self.gamma)

    def __call__(self, lr: Tensor, step: Tensor) -> Tensor:
        return lr * self.gamma**step


@dataclass(frozen=True)
class LinearLR:
    """Takes the rate's factor from `start_factor` to `end_factor` in `total_iters` updates, and leaves it there."""

    start_factor: float = 1 / 3
    end_factor: float = 1.0
    total_iters: int = 5

    def __post_init__(self) -> None:
        amount("start_factor", self.start_factor)
        amount("end_factor", self.end_factor)
        count("total_iters", self.total_iters)

    def __call__(self, lr: Tensor, step: Tensor) -> Tensor:
        done = plait.minimum(step / self.total_iters, 1)
        return lr * (self.start_factor + (self.end_factor - self.start_factor) * done)


@dataclass(frozen=True)
class CosineAnnealingLR:
    """Follows a cosine that reaches `eta_min` after `T_max` updates, and then rises again."""

    T_max: int
    eta_min: float = 0.0

    def __post_init__(self) -> None:
        count("T_max", self.T_max)
        amount("eta_min", self.eta_min)

    def __call__(self, lr: Tensor, step: Tensor) -> Tensor:
        return self.eta_min + (lr - self.eta_min) * (1 + plait.cos(step * (math.pi / self.T_max))) / 2


@dataclass(frozen=True)
class SequentialLR:
    """Goes on to the next of `schedulers` at each of `milestones`. Each counts its updates from 0."""

    schedulers: Sequence[Schedule]
    milestones: Sequence[int]

    def __post_init__(self) -> None:
        if not isinstance(self.schedulers, Iterable):
            raise plait.ArgumentError(f"schedulers must be a list of schedules, but got {self.schedulers!r}.")
        object.__setattr__(self, "schedulers", tuple(self.schedulers))
        object.__setattr__(self, "milestones", _milestones(self.milestones))
        if len(self.schedulers) != len(self.milestones) + 1 or not all(map(callable, self.schedulers)):
            raise plait.ArgumentError(f"SequentialLR needs one more schedule than milestones, but got {self}.")

    def __call__(self, lr: Tensor, step: Tensor) -> Tensor:
        rate = plait.asarray(self.schedulers[0](lr, step), dtype=lr.dtype)
        for schedule, milestone in zip(self.schedulers[1:], self.milestones, strict=True):
            rate = plait.where(step < milestone, rate, schedule(lr, step - milestone))
        return rate


def _milestones(given: Sequence[int]) -> tuple[int, ...]:
    if not isinstance(given, Sequence):
        raise plait.ArgumentError(f"milestones must be a list of whole numbers, but got {given!r}.")
    return tuple(sorted(count("each of milestones", milestone, least=0) for milestone in given))
