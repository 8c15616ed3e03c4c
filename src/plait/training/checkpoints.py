"""Checkpoints. docs/training.md describes the file, and every release must read every earlier version of it."""

import json
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

import plait
from plait.formats import weights
from plait.formats.files import remove_leftovers
from plait.optim import Optimizer
from plait.optim.misfits import kind_of, misfits
from plait.state.module import Module
from plait.training.history import History, Table, length

FILE, FORMAT, VERSION = "checkpoint.safetensors", "plait.checkpoint", 1
#: The columns of the history that hold integers, though the file has only floats.
_COUNTS = ("size", "step")
Arrays: TypeAlias = dict[str, NDArray[Any]]


class State(NamedTuple):
    """The variables of a network and its optimiser."""

    model: Arrays
    optimizer: Arrays
    optimizer_kind: str


class RankState(NamedTuple):
    """What is different in each rank."""

    random: list[int]
    #: The shapes of each batch for which the step was compiled.
    shapes: list[list[list[int]]]
    #: Of the last batch taken in this epoch, if there is one.
    digest: int | None


class Checkpoint(NamedTuple):
    state: State
    history: History
    ranks: Sequence[RankState]


def state_of(net: Module, opt: Optimizer) -> State:
    return State(_arrays(net.variables()), _arrays(opt.state_dict(net)), type(opt).__name__)


def restore(net: Module, opt: Optimizer, state: State, source: str) -> None:
    faults = misfits({name: kind_of(x) for name, x in net.variables().items()}, state.model, "model.")
    if state.optimizer_kind != type(opt).__name__:
        faults.append(f"its optimiser is {state.optimizer_kind!r}, but this one is {type(opt).__name__!r}")
    else:
        faults += opt._misfits(net, state.optimizer, "optimizer.")
    if faults:
        raise plait.ArgumentError("\n  ".join([f"{source} does not fit this run, so nothing has changed:", *faults]))
    opt.load_state_dict(net, state.optimizer)
    assign(net, state.model)


def assign(net: Module, arrays: Arrays) -> None:
    """A variable that already has its value is left alone, so that code in which it is frozen stays good."""
    variables = net.variables()
    for name, array in arrays.items():
        if np.asarray(variables[name]).tobytes() != array.tobytes():
            variables[name].value = array


@contextmanager
def undone(net: Module, opt: Optimizer) -> Iterator[None]:
    """Takes back whatever training is done inside."""
    state, random = state_of(net, opt), plait.random.get_state()
    try:
        yield
    finally:
        restore(net, opt, state, "the earlier state")
        plait.random.set_state(random)


def non_finite(state: State) -> set[str]:
    return {name for name, array in _entries(state).items() if not np.isfinite(array).all()}


def write(folder: Path, checkpoint: Checkpoint) -> None:
    history = {
        f"history.{table}.{name}": np.array(column, np.float64)
        for table, columns in vars(checkpoint.history).items()
        for name, column in columns.items()
    }
    metadata = {
        "format": FORMAT,
        "version": str(VERSION),
        "optimizer": checkpoint.state.optimizer_kind,
        "ranks": json.dumps([rank._asdict() for rank in checkpoint.ranks]),
    }
    weights.write(folder / FILE, _entries(checkpoint.state) | history, metadata)


def read(folder: Path) -> Checkpoint | None:
    """Also makes the folder ready, so that a bad one is found before any work is done."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise plait.ArgumentError(f"cannot keep checkpoints in {str(folder)!r}: {error.strerror}.") from None
    remove_leftovers(folder)
    if not (path := folder / FILE).exists():
        return None
    arrays, metadata = weights.read(path)
    if metadata.get("format") != FORMAT or not re.fullmatch("[0-9]{1,9}", version := metadata.get("version", "")):
        raise plait.FormatError(f"{str(path)!r} is not a checkpoint of plait's.")
    if int(version) > VERSION:
        raise plait.UnsupportedError(
            f"{str(path)!r} has version {version} of the format, and this plait reads up to {VERSION}. Upgrade plait."
        )
    try:
        return _parsed(arrays, metadata)
    except (KeyError, TypeError, ValueError, OverflowError, RecursionError) as error:
        raise plait.FormatError(f"the checkpoint {str(path)!r} is damaged: {type(error).__name__}: {error}") from None


def _parsed(arrays: Arrays, metadata: Mapping[str, str]) -> Checkpoint:
    def under(prefix: str) -> Arrays:
        return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}

    tables = [
        {
            name: list(map(int if name in _COUNTS else float, column))
            for name, column in under(f"history.{table}.").items()
        }
        for table in ("steps", "epochs")
    ]
    ranks = [
        RankState(
            np.array(rank["random"], np.uint64).reshape(2).tolist(),
            [[list(map(int, shape)) for shape in shapes] for shapes in rank["shapes"]],
            rank["digest"],
        )
        for rank in json.loads(metadata["ranks"])
    ]
    if not ranks or not _tells_the_place(*tables):
        raise ValueError("it does not say where the run had got to.")
    if not all(0 <= size <= sys.maxsize for rank in ranks for shapes in rank.shapes for size in chain(*shapes)):
        raise ValueError("a batch has a negative or overflowing size.")
    return Checkpoint(State(under("model."), under("optimizer."), metadata["optimizer"]), History(*tables), ranks)


def _tells_the_place(steps: Table, epochs: Table) -> bool:
    if "size" not in steps or (epochs and "step" not in epochs):
        return False
    is_even = all(len(column) == length(table) for table in (steps, epochs) for column in table.values())
    return is_even and all(0 <= end <= length(steps) for end in epochs.get("step", ()))


def _entries(state: State) -> Arrays:
    parts = {"model": state.model, "optimizer": state.optimizer}
    return {f"{part}.{name}": array for part, arrays in parts.items() for name, array in arrays.items()}


def _arrays(values: Mapping[str, Any]) -> Arrays:
    return {name: np.asarray(value) for name, value in values.items()}
