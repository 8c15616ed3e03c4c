"""What all optimisers share: the rate, clipping, accumulation, and state that is made on first use."""

import contextvars
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any, TypeAlias, TypedDict

import numpy as np

import plait
from plait import Tensor, Variable
from plait.optim.gradients import Gradients, clipped, named, paired, working_type
from plait.optim.misfits import Kind, kind_of, misfits
from plait.settings import amount, count
from plait.state.module import Module

#: From the optimiser's rate and the number of updates so far, both float64 scalars, to the rate of the next.
Schedule: TypeAlias = Callable[[Tensor, Tensor], Any]
#: What is kept for one parameter, by PyTorch's names.
State: TypeAlias = dict[str, Variable]


class Options(TypedDict, total=False):
    schedule: Schedule | None
    clip_norm: float | None
    clip_value: float | None
    accumulate: int


class Optimizer(Module):
    """The base of the optimisers, which all take these keywords.

    `schedule(lr, steps)` gives the rate of each update. `clip_value` bounds each element of the gradients, and
    then `clip_norm` their joint length. With `accumulate=n`, every nth call updates, by the mean of n gradients.
    """

    def __init__(
        self,
        lr: float,
        weight_decay: float,
        *,
        schedule: Schedule | None = None,
        clip_norm: float | None = None,
        clip_value: float | None = None,
        accumulate: int = 1,
    ) -> None:
        if not (schedule is None or callable(schedule)):
            raise plait.ArgumentError(f"schedule must be a function of the rate and the step, but got {schedule!r}.")
        self.weight_decay, self.schedule = amount("weight_decay", weight_decay), schedule
        self.clip_norm = None if clip_norm is None else amount("clip_norm", clip_norm)
        self.clip_value = None if clip_value is None else amount("clip_value", clip_value)
        self.accumulate = count("accumulate", accumulate)
        self._lr, self._steps, self._waiting = Variable(np.float64(amount("lr", lr))), Variable(0), Variable(0)
        self._states: dict[Variable, State] = {}
        self._birthplace = contextvars.copy_context()
        #: A setting that changes when state is replaced, so that jit drops the code for the old variables.
        self._generation = 0

    @property
    def lr(self) -> Tensor:
        """The rate, before the schedule. Assigning to it compiles nothing."""
        return self._lr.value

    @lr.setter
    def lr(self, rate: Any) -> None:
        self._lr.value = rate.astype(plait.float64) if isinstance(rate, Tensor) else np.float64(amount("lr", rate))

    @property
    def steps(self) -> Tensor:
        """How many updates have been made."""
        return self._steps.value

    def update(self, net: Any, grads: Any) -> None:
        """Moves `net` against `grads`. It is a module, a Parameter, or tuples, lists and dicts of them."""
        gradients = paired(net, grads)
        # jit compiles in what a function only reads.
        self._lr.value = self._lr.value
        self._make_state(list(gradients))
        if self.accumulate == 1:
            self._apply(gradients)
            return
        sums = {p: self._states[p]["accumulated"] for p in gradients}
        for p, total in sums.items():
            total += gradients[p]
        self._waiting += 1

        def flush() -> None:
            self._apply({p: total * (1 / self.accumulate) for p, total in sums.items()})
            for variable in (*sums.values(), self._waiting):
                variable.value = plait.zeros_like(variable.value)

        plait.cond(self._waiting >= self.accumulate, flush, lambda: None)

    def state_dict(self, net: Any) -> dict[str, Tensor]:
        """The rate, the counts, and "state.<parameter>.<moment>" for each parameter of `net` that has been updated."""
        return {name: variable.value for name, variable in self._named(net).items()}

    def load_state_dict(self, net: Any, state: Mapping[str, Any]) -> None:
        """Goes back to what `state_dict` gave. If that does not fit, nothing changes."""
        if not isinstance(state, Mapping):
            raise plait.DTypeError(f"load_state_dict needs what state_dict gave, but got a {type(state).__name__}.")
        arrays = {name: np.asarray(value) for name, value in state.items()}
        if faults := misfits(self._expected(net, arrays), arrays):
            raise plait.ArgumentError("\n  ".join([f"the state does not fit the {type(self).__name__}:", *faults]))
        parameters = _by_key(net)
        steps = {p: int(arrays[key]) for name, p in parameters.items() if (key := f"{name}.step") in arrays}
        clocks = {p: self._states[p]["step"] for p in parameters.values() if p in self._states}
        # Compiled steps stay good if the variables stay, which they can unless they are other or otherwise shared.
        if (
            clocks.keys() != steps.keys()
            or len({(clocks[p], steps[p]) for p in steps}) != len(set(clocks.values()))
            or self._named(net).keys() != arrays.keys()
        ):
            self._generation += 1
            self._states = {p: kept for p, kept in self._states.items() if p not in clocks}
            for step in set(steps.values()):
                self._make_state([p for p in steps if steps[p] == step])
        for name, variable in self._named(net).items():
            variable.value = arrays[name]

    def _named(self, net: Any) -> dict[str, Variable]:
        states = {name: self._states.get(p, {}) for name, p in _by_key(net).items()}
        kinds = ("step", *self._fills())
        moments = {f"{name}.{kind}": x for name in states for kind, x in states[name].items() if kind in kinds}
        return self._counters() | moments

    def _counters(self) -> dict[str, Variable]:
        return {"lr": self._lr, "steps": self._steps, "waiting": self._waiting}

    def _expected(self, net: Any, names: Iterable[str]) -> dict[str, Kind]:
        """What a state dict must hold, given that it says something of the parameters in `names`."""
        expected = {name: kind_of(variable) for name, variable in self._counters().items()}
        present = {name.rpartition(".")[0] for name in names}
        for name, p in _by_key(net).items():
            if name in present:
                expected[f"{name}.step"] = kind_of(self._steps)
                expected |= {f"{name}.{moment}": Kind(working_type(p), p.shape) for moment in self._fills()}
        return expected

    def _apply(self, gradients: Gradients) -> None:
        rate = self.lr
        if self.schedule is not None:
            rate = plait.asarray(self.schedule(rate, self.steps.astype(plait.float64)), dtype=plait.float64)
            if rate.ndim:
                raise plait.ShapeError(f"a schedule must give one rate, but gave a {rate.type}.")
        for clock in dict.fromkeys([self._steps, *(self._states[p]["step"] for p in gradients)]):
            clock += 1

        @cache
        def scalars(clock: Variable, dtype: Any) -> list[Tensor]:
            return [x.astype(dtype) for x in self._scalars(rate, clock.value.astype(plait.float64))]

        for p, g in clipped(gradients, self.clip_norm, self.clip_value).items():
            state = self._states[p]
            p.value = self._moved(p.value.astype(g.dtype), g, state, scalars(state["step"], g.dtype)).astype(p.dtype)

    def _make_state(self, parameters: Sequence[Variable]) -> None:
        """State is as old as the optimiser, so the trace that first needs it is no different from the next.

        Parameters that start together share one count of steps, and so their bias corrections.
        """
        fills = self._fills()
        lacking = [
            (p, name, p.shape) for p in parameters for name in ("step", *fills) if name not in self._states.get(p, ())
        ]

        def make() -> None:
            clock = Variable(0)
            for p, name, shape in lacking:
                # A broadcast takes no memory, which the first update would only replace.
                made = clock if name == "step" else Variable(plait.full(shape, fills[name], dtype=working_type(p)))
                self._states.setdefault(p, {})[name] = made

        if lacking:
            self._birthplace.copy().run(make)

    def _fills(self) -> dict[str, float]:
        return self._moments() | ({"accumulated": 0} if self.accumulate > 1 else {})

    def _decayed(self, p: Tensor, g: Tensor) -> Tensor:
        return g + self.weight_decay * p if self.weight_decay else g

    def _moments(self) -> dict[str, float]:
        """The first value of each tensor that the rule keeps for a parameter."""
        return {}

    def _scalars(self, rate: Tensor, step: Tensor) -> Sequence[Tensor]:
        """What `_moved` needs that is the same for every element. `step` counts from 1."""
        return [rate]

    def _moved(self, p: Tensor, g: Tensor, state: State, scalars: Sequence[Tensor]) -> Tensor:
        """The parameter's next value. Advances `state`."""
        raise plait.UnsupportedError("Optimizer is only a base. Use one of its kinds, such as plait.optim.AdamW.")

    def _members(self) -> Mapping[str, Any]:
        # To jit, an optimiser stays the same argument when it gains state.
        return {name: item for name, item in vars(self).items() if name not in ("_states", "_birthplace")}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_birthplace": None}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        vars(self).update(state, _birthplace=contextvars.copy_context())

    def __repr__(self) -> str:
        settings = [f"{name}={item!r}" for name, item in vars(self).items() if not name.startswith("_")]
        return f"{type(self).__name__}(lr={float(self.lr)}, {', '.join(settings)})"


def _by_key(net: Any) -> dict[str, Variable]:
    """Each parameter, under the start of its keys in a state dict. One that stands alone has no name."""
    return {f"state.{name}" if name else "state": p for name, p in named(net, frozen_too=True)}
