"""The states of the random generators from which data may draw its order and its augmentations."""

import random
import sys
from typing import Any, TypeAlias

import numpy as np

import plait

#: By where each generator was found. The states are plain JSON.
States: TypeAlias = dict[str, Any]
_WORDS_OF_MERSENNE_TWISTER = 624


def get_states(data: Any) -> States:
    return {name: _state(generator) for name, generator in _generators(data).items()}


def set_states(data: Any, states: States) -> None:
    for name, generator in _generators(data).items():
        if name in states:
            try:
                _set_state(generator, states[name])
            except (LookupError, OverflowError, RuntimeError, TypeError, ValueError) as error:
                raise plait.FormatError(
                    f"the checkpoint's state of the generator {name!r} is damaged: {error}"
                ) from None


def _generators(data: Any) -> dict[str, Any]:
    """The global ones, and those that are attributes of `data`, of its sampler or of its dataset."""
    found: dict[str, Any] = {"plait": plait.random, "random": random, "numpy": np.random}
    kinds: tuple[type, ...] = (random.Random, np.random.RandomState, np.random.Generator)
    if torch := sys.modules.get("torch"):
        found["torch"], kinds = torch.default_generator, (*kinds, torch.Generator)
    holders = {"data": data} | {part: getattr(data, part, None) for part in ("sampler", "dataset", "_source")}
    for part, holder in holders.items():
        for name, item in getattr(holder, "__dict__", {}).items():
            if isinstance(item, kinds) and not isinstance(item, random.SystemRandom):
                # With the kind in the name, no generator gets the state of another that the program has replaced.
                kind = type(getattr(item, "bit_generator", item)).__name__
                found[f"{part}.{name}: {kind}"] = item
    return found


def _state(generator: Any) -> Any:
    if generator is random or isinstance(generator, random.Random):
        return generator.getstate()
    if generator is np.random or isinstance(generator, np.random.RandomState):
        return _plain(generator.get_state(legacy=False))
    if isinstance(generator, np.random.Generator):
        return _plain(generator.bit_generator.state)
    state = generator.get_state()
    return state.tolist() if generator is plait.random else state.numpy().tobytes().hex()


def _set_state(generator: Any, state: Any) -> None:
    if generator is random or isinstance(generator, random.Random):
        version, words, gaussian = state
        generator.setstate((version, tuple(words), gaussian))
    elif generator is np.random or isinstance(generator, np.random.RandomState):
        generator.set_state(_within_bounds(state))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = _within_bounds(state)
    elif generator is plait.random:
        generator.set_state(np.array(state, np.uint64))
    else:
        generator.set_state(sys.modules["torch"].tensor(list(bytes.fromhex(state))).byte())


def _plain(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _plain(part) for key, part in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


def _within_bounds(state: Any) -> Any:
    """NumPy indexes with these positions, and does not check them."""
    positions = dict(state["state"]).get("pos", 0), state.get("buffer_pos", 0)
    if not all(0 <= position <= _WORDS_OF_MERSENNE_TWISTER for position in positions):
        raise ValueError("its position is out of range.")
    return state
