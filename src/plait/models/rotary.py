"""Rotary position embeddings, and the scalings that stretch them over longer texts."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

import plait
from plait import Tensor
from plait.models.attention import Span
from plait.models.config import Config

Rotation: TypeAlias = Callable[[Tensor], Tensor]
_ORIGINAL = "original_max_position_embeddings"
# Older files keep these beside the rest of the model's settings.
_SHARED = ("rope_theta", "partial_rotary_factor", _ORIGINAL)


class Rotary:
    """Turns each pair of elements, half a head apart, by the token's position times the pair's frequency."""

    def __init__(self, config: Config, head_size: int, *, share: float = 1.0) -> None:
        shared = {name: config.number(name) for name in _SHARED if name in config}
        prefix = "rope_scaling." if "rope_scaling" in config else "rope_parameters."
        own = Config(shared | config.group("rope_parameters") | config.group("rope_scaling"), prefix)
        self._size = int(head_size * own.number("partial_rotary_factor", share))
        if self._size % 2 or not 0 < self._size <= head_size:
            raise plait.FormatError(f"config.json asks to rotate {self._size} of a head's {head_size} elements.")
        self.context_length = config.size("max_position_embeddings")
        self._original = own.number(_ORIGINAL, self.context_length)
        self._theta = own.number("rope_theta", 10000)
        self._frequencies: NDArray[Any] = self._theta ** -(np.arange(0, self._size, 2) / self._size)
        self._amplitude = 1.0
        #: What divides the frequencies, for a text of a given length.
        self._slowing: Callable[[Tensor], Tensor] = plait.ones_like
        #: The length past which a text has another set of frequencies, from its first token on.
        self.switch_length = math.inf
        scalings = {
            "default": lambda _: None,
            "linear": self._linear,
            "dynamic": self._dynamic,
            "llama3": self._llama3,
            "yarn": self._yarn,
            "longrope": self._longrope,
            "su": self._longrope,
        }
        scalings[own.choice("rope_type", scalings, own.choice("type", scalings, "default"))](own)
        own.refuse_unread()

    def at(self, span: Span) -> Rotation:
        """The function that rotates the heads of the span's queries or keys."""
        frequencies = plait.asarray(self._frequencies, plait.float32) / self._slowing(plait.asarray(span.extent))
        angles = span.positions[:, None, None] * frequencies
        cos = plait.cos(angles) * self._amplitude
        signed_sin = plait.sin(angles) * plait.asarray([[-self._amplitude], [self._amplitude]])

        def rotate(x: Tensor) -> Tensor:
            pairs = x[..., : self._size].reshape(*x.shape[:-1], 2, self._size // 2)
            turned = (pairs * cos + plait.flip(pairs, -2) * signed_sin).reshape(*x.shape[:-1], self._size)
            return turned if self._size == x.shape[-1] else plait.concat([turned, x[..., self._size :]], -1)

        return rotate

    def _linear(self, config: Config) -> None:
        self._frequencies /= config.number("factor")

    def _dynamic(self, config: Config) -> None:
        factor, trained = config.number("factor"), self.context_length
        self._slowing = partial(_growing_base, factor, trained, self._size // 2)
        self.context_length = int(factor * trained)

    def _llama3(self, config: Config) -> None:
        """Pairs that turned often in training stay as they are, and those that hardly did are slowed."""
        turns = self._original * self._frequencies / (2 * math.pi)
        ends = config.number("low_freq_factor"), config.number("high_freq_factor")
        self._frequencies *= np.interp(turns, ends, (1 / config.number("factor"), 1))

    def _yarn(self, config: Config) -> None:
        """Likewise, but blending by the pair's index, and with sharper attention (Peng and others, 2023)."""
        factor = config.number("factor", self.context_length / self._original)
        turns = config.number("beta_fast", 32), config.number("beta_slow", 1)
        first, last = (self._size / 2 * math.log(self._original / (2 * math.pi * n), self._theta) for n in turns)
        if config.flag("truncate", True):
            first, last = math.floor(first), math.ceil(last)
        ends = max(first, 0), min(last, self._size - 1)
        self._frequencies *= np.interp(np.arange(self._size // 2), ends, (1, 1 / factor))
        self._amplitude = config.number("attention_factor", 1 + 0.1 * math.log(max(factor, 1)))
        self.context_length = max(self.context_length, int(factor * self._original))

    def _longrope(self, config: Config) -> None:
        short, long = (config.numbers(name, self._size // 2) for name in ("short_factor", "long_factor"))
        self._slowing = partial(_by_length, short, long, self._original)
        self.switch_length = self._original
        factor = max(config.number("factor", self.context_length / self._original), 1)
        self._amplitude = config.number("attention_factor", math.sqrt(1 + math.log(factor, self._original)))


def _growing_base(factor: float, trained: int, pairs: int, extent: Tensor) -> Tensor:
    """The base grows with a text that is longer than those of training."""
    return (1 + factor * plait.maximum(extent - trained, 0) / trained) ** plait.linspace(0, 1, pairs)


def _by_length(short: list[float], long: list[float], original: float, extent: Tensor) -> Tensor:
    """Each pair has one factor for texts within the original length, and one for longer ones."""
    return plait.where(extent > original, long, short)
