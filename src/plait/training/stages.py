"""What a checkpoint knows of the calls of `fit` that have led to it.

A program may call `fit` several times on one folder, each time for more epochs and perhaps with other settings. Each
such call is a stage. When the program runs again, a call is either recognised as a stage that is over, or it trains on.

A setting may differ from the checkpoint's for two reasons. If `after_epoch` has changed it, the checkpoint is right. If
the user has, the program is. So a stage records both what it was given and what that has become.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import plait
from plait.optim import Optimizer
from plait.state.module import Module, dotted, set_frozen
from plait.training.fingerprints import Reading

Value: TypeAlias = float | list[float] | list[str] | None
Values: TypeAlias = Mapping[str, Value]
#: The start of the names of modules' attributes. There are many, so only those that change in a run are recorded.
_NET = "net"
SEED, _FROZEN = "plait.random.seed", "the frozen parameters"
_OPTIONAL = ("clip_norm", "clip_value")


@dataclass
class Setting:
    #: Each value by which a call has meant "as before".
    given: list[Value]
    current: Value


@dataclass
class Fingerprint:
    """Of the functions and the data that one rank was given."""

    #: Of plait itself. Another release may trace the same function to another graph.
    release: str
    #: Of the batch for which the loss was traced.
    shapes: list[list[int]]
    loss: str
    schedule: str | None
    data: Reading
    validation: Reading | None


@dataclass
class Stage:
    epochs: int
    ending: Literal["finished", "stopped"] | None
    #: Empty for what version 1 has written.
    settings: dict[str, Setting]
    #: For each rank. None if it has had no batch.
    fingerprints: list[Fingerprint | None]

    def has_answered(self, epochs: int) -> bool:
        """Whether a call for that many epochs may be the one that this stage has seen to its end."""
        return self.ending is not None and (epochs == self.epochs if self.settings else epochs <= self.epochs)

    def changes(self, values: Values, *, is_live: bool) -> list[str]:
        """How `values` differ. Those of a live optimiser, which has been through the stage, are the current ones."""
        found = []
        for name, setting in self.settings.items():
            value = values.get(name, setting.given[0])
            is_same = value in setting.given or (is_live and value == setting.current)
            if not is_same and not name.endswith(".training"):  # `fit` switches the mode itself.
                found.append(name if name in (SEED, _FROZEN) else f"{name} (was {setting.given[0]}, is {value})")
        return found

    def caught_up(self, values: Values) -> dict[str, Value]:
        """`values`, after the changes that the run has made to those that are as they were given."""
        same = {name: x.current for name, x in self.settings.items() if name in values and values[name] in x.given}
        return {**values, **same}


def continued(before: Stage | None, values: Values, *, is_live: bool) -> dict[str, Setting]:
    """The settings with which a call that is given `values` trains on."""
    settings = {name: Setting([value], value) for name, value in values.items()}
    if before is None:
        return settings
    for name in before.settings.keys() & values.keys():
        earlier, value = before.settings[name], values[name]
        # After a stage is over, a live optimiser is back at its first rate only if the program has put it there.
        is_repeated = value in earlier.given and not (is_live and before.ending)
        if is_repeated or (is_live and value == earlier.current):
            given = earlier.given[:1] if before.ending else earlier.given
            settings[name] = Setting(given if value in given else [*given, value], earlier.current)
    return settings


def worth_recording(settings: Mapping[str, Setting]) -> dict[str, Setting]:
    return {name: x for name, x in settings.items() if not name.startswith(f"{_NET}.") or x.given != [x.current]}


def get_values(net: Module, opt: Optimizer) -> dict[str, Value]:
    values: dict[str, Any] = {name: getattr(*attribute) for name, attribute in _attributes(net, opt).items()}
    return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()} | {
        "lr": float(opt.lr),
        _FROZEN: sorted(net.parameters().keys() - net.trainable_parameters().keys()),
        # Drawing numbers advances only the first word.
        SEED: plait.random.get_state().tolist()[1],
    }


def set_values(net: Module, opt: Optimizer, values: Mapping[str, Any]) -> None:
    """Assigns those that differ, so that compiled code stays good. The seed is part of the random state."""
    attributes = _attributes(net, opt) | {"lr": (opt, "lr")}
    for name, old in get_values(net, opt).items():
        new = values.get(name, old)
        if new == old or name == SEED:
            continue
        if not _can_be(name, new):
            raise plait.FormatError(f"the checkpoint is damaged: it says that {name} is {new!r}.")
        if name == _FROZEN:
            set_frozen(net.unfreeze(), {p for key, p in net.parameters().items() if key in new}, frozen=True)
        else:
            owner, attribute = attributes[name]
            setattr(owner, attribute, tuple(new) if isinstance(new, list) else new)


@contextmanager
def as_first_given(net: Module, opt: Optimizer, settings: Mapping[str, Setting]) -> Iterator[None]:
    """Takes back for a while what the run has changed, so that the loss traces alike at any point of it."""
    values = get_values(net, opt)
    try:
        set_values(net, opt, {name: setting.given[0] for name, setting in settings.items()})
        yield
    finally:
        set_values(net, opt, values)


def _can_be(name: str, value: Any) -> bool:
    match value:
        case [*_] if name == _FROZEN:
            return True
        case [int() | float(), int() | float()]:
            return name == "betas"
        case None:
            return name in _OPTIONAL
    return isinstance(value, int | float) and name not in (_FROZEN, "betas")


def _attributes(net: Module, opt: Optimizer) -> dict[str, tuple[Module, str]]:
    """The owner and the name of each number that `after_epoch` can set."""
    found: dict[str, tuple[Module, str]] = {name: (opt, name) for name in _OPTIONAL}
    for name, value in vars(opt).items():
        if not name.startswith("_") and (isinstance(value, int | float) or name == "betas"):
            found[name] = opt, name
    for path, module in net.modules().items():
        numbers = [name for name, x in vars(module).items() if isinstance(x, int | float) and not name.startswith("_")]
        found |= {f"{_NET}.{dotted(path, name)}": (module, name) for name in ("training", *numbers)}
    return found
