"""The settings of `config.json`. Each is checked as a model reads it, and any that none has read is refused."""

import math
import reprlib
from collections.abc import Callable, Collection, Mapping
from typing import Any

import plait


class Config:
    """A setting that is null counts as absent. One that is read without a default must be there."""

    def __init__(self, settings: Mapping[str, Any], prefix: str = "") -> None:
        self._settings = {name: value for name, value in settings.items() if value is not None}
        self._prefix, self._unread = prefix, set(self._settings)

    def __contains__(self, name: str) -> bool:
        return name in self._settings

    def size(self, name: str, default: int | None = None, *, least: int = 1) -> int:
        return self.get(name, default, f"a whole number from {least}", lambda x: type(x) is int and x >= least)

    def number(self, name: str, default: float | None = None) -> float:
        return float(self.get(name, default, "a positive number", _is_positive))

    def probability(self, name: str, default: float = 0.0) -> float:
        return float(self.get(name, default, "a number from 0 to 1", lambda x: x == 0 or (_is_positive(x) and x <= 1)))

    def flag(self, name: str, default: bool) -> bool:
        return self.get(name, default, "true or false", lambda x: isinstance(x, bool))

    def numbers(self, name: str, count: int) -> list[float]:
        return self.get(name, None, f"{count} positive numbers", lambda x: is_list(x, _is_positive) and len(x) == count)

    def sizes(self, name: str) -> list[int]:
        need = "a list of positive whole numbers"
        return self.get(name, None, need, lambda x: x and is_list(x, lambda n: type(n) is int and n > 0))

    def divisor(self, name: str, of: int, default: int | None = None) -> int:
        return self.get(name, default, f"a divisor of {of}", lambda x: type(x) is int and x > 0 and of % x == 0)

    def group(self, name: str) -> dict[str, Any]:
        return self.get(name, {}, "an object", lambda x: isinstance(x, dict))

    def choice(self, name: str, supported: Collection[Any], default: Any = None) -> Any:
        value = self.get(name, default, "", lambda _: True)
        if value not in list(supported):
            raise plait.UnsupportedError(
                f"config.json sets {self._prefix}{name} to {reprlib.repr(value)}, "
                f"but plait supports only {', '.join(map(repr, supported))}."
            )
        return value

    def only(self, **supported: Any) -> None:
        """These settings must be absent, or have these values."""
        for name, value in supported.items():
            self.choice(name, [value], value)

    def skip(self, *names: str) -> None:
        """These settings have no bearing on what the model computes."""
        self._unread.difference_update(names)

    def get(self, name: str, default: Any, need: str, is_valid: Callable[[Any], object]) -> Any:
        self.skip(name)
        if (value := self._settings.get(name, default)) is None:
            raise plait.FormatError(f"config.json lacks the setting {self._prefix}{name}.")
        if not is_valid(value):
            raise plait.FormatError(f"config.json needs {self._prefix}{name} to be {need}, not {reprlib.repr(value)}.")
        return value

    def refuse_unread(self) -> None:
        if self._unread:
            listed = (f"{self._prefix}{name} = {reprlib.repr(self._settings[name])}" for name in sorted(self._unread))
            raise plait.UnsupportedError(
                f"config.json has settings that plait does not support: {', '.join(listed)}.\n"
                "  If one has no effect on the model, set it to null in `settings`."
            )


def is_list(value: Any, is_item: Callable[[Any], object]) -> bool:
    return isinstance(value, list) and all(map(is_item, value))


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < math.inf
