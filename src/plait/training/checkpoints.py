"""The file of a checkpoint. docs/training.md describes it, and every release must read every earlier version."""

import json
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import plait
from plait.formats import weights
from plait.training.cursor import Place
from plait.training.fingerprints import Reading
from plait.training.history import History, Table, length
from plait.training.stages import Fingerprint, Setting, Stage, Value
from plait.training.states import Arrays, State

FORMAT, VERSION = "plait.checkpoint", 2
#: The columns of the history that hold integers, though the file has only floats.
_COUNTS = ("size", "step")


class RankState(NamedTuple):
    """What is different in each rank."""

    random: list[int]
    #: The shapes of each batch for which the step was compiled.
    shapes: list[list[list[int]]]
    place: Place


class Checkpoint(NamedTuple):
    state: State
    history: History
    #: Of the loss and each metric, for each step of the epoch that has not ended.
    weights: Table
    ranks: Sequence[RankState]
    stages: Sequence[Stage]

    @property
    def epoch(self) -> int:
        return length(self.history.epochs)

    @property
    def steps_into_epoch(self) -> int:
        return length(self.weights)


def write(path: Path, checkpoint: Checkpoint) -> None:
    tables = vars(checkpoint.history) | {"weights": checkpoint.weights}
    history = {
        f"history.{table}.{name}": np.array(column, np.float64)
        for table, columns in tables.items()
        for name, column in columns.items()
    }
    ranks = [{"random": rank.random, "shapes": rank.shapes, **vars(rank.place)} for rank in checkpoint.ranks]
    metadata = {
        "format": FORMAT,
        "version": str(VERSION),
        "optimizer": checkpoint.state.optimizer_kind,
        "ranks": json.dumps(ranks),
        "stages": json.dumps([asdict(stage) for stage in checkpoint.stages]),
    }
    weights.write(path, checkpoint.state.entries() | history, metadata)


def read(path: Path) -> Checkpoint:
    arrays, metadata = weights.read(path)
    if metadata.get("format") != FORMAT or not re.fullmatch("[0-9]{1,9}", version := metadata.get("version", "")):
        raise plait.FormatError(f"{str(path)!r} is not a checkpoint of plait's.")
    if int(version) > VERSION:
        raise plait.UnsupportedError(
            f"{str(path)!r} has version {version} of the format, and this plait reads up to {VERSION}. Upgrade plait."
        )
    try:
        if int(version) < VERSION:
            arrays, metadata = _migrated(arrays, metadata)
        return _parsed(arrays, metadata)
    except (AttributeError, LookupError, TypeError, ValueError, OverflowError, RecursionError) as error:
        raise plait.FormatError(f"the checkpoint {str(path)!r} is damaged: {type(error).__name__}: {error}") from None


def _migrated(arrays: Arrays, metadata: dict[str, str]) -> tuple[Arrays, dict[str, str]]:
    """From version 1, which weighs steps by their sizes and knows nothing of its run. Masters may be left out."""
    steps, ends = _under("history.steps.", arrays), list(arrays.get("history.epochs.step", []))
    sizes = steps.pop("size")[int(ends[-1]) if ends else 0 :]
    step_weights = {f"history.weights.{name}": sizes for name in steps if len(sizes)}
    ranks = [rank | {"running_digest": None, "order": None, "generators": {}} for rank in json.loads(metadata["ranks"])]
    stages = [asdict(Stage(len(ends), "finished", {}, []))]
    return arrays | step_weights, metadata | {"ranks": json.dumps(ranks), "stages": json.dumps(stages)}


def _parsed(arrays: Arrays, metadata: Mapping[str, str]) -> Checkpoint:
    steps, epochs, step_weights = (_table(name, arrays) for name in ("steps", "epochs", "weights"))
    ranks = list(map(_rank, json.loads(metadata["ranks"])))
    stages = list(map(_stage, json.loads(metadata["stages"])))
    if not (ranks and stages and _tells_the_place(steps, epochs, step_weights)):
        raise ValueError("it does not say where the run had got to.")
    state = State(_under("model.", arrays), _under("optimizer.", arrays), metadata["optimizer"])
    return Checkpoint(state, History(steps, epochs), step_weights, ranks, stages)


def _under(prefix: str, arrays: Arrays) -> Arrays:
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}


def _table(table: str, arrays: Arrays) -> Table:
    columns = _under(f"history.{table}.", arrays)
    return {name: list(map(int if name in _COUNTS else float, column)) for name, column in columns.items()}


def _tells_the_place(steps: Table, epochs: Table, step_weights: Table) -> bool:
    if "size" not in steps or (epochs and "step" not in epochs) or not step_weights.keys() <= steps.keys():
        return False
    is_even = all(len(column) == length(table) for table in (steps, epochs, step_weights) for column in table.values())
    ends = [0, *epochs.get("step", ())]
    is_in_range = all(0 <= end <= length(steps) for end in ends)
    return is_even and is_in_range and ends[-1] + length(step_weights) == length(steps)


def _rank(entry: Any) -> RankState:
    place = Place(entry["digest"], entry["running_digest"], entry["order"], dict(entry["generators"]))
    return RankState(
        np.array(entry["random"], np.uint64).reshape(2).tolist(), list(map(_shapes, entry["shapes"])), place
    )


def _stage(entry: Any) -> Stage:
    if entry["ending"] not in ("finished", "stopped", None):
        raise ValueError(f"a stage cannot end as {entry['ending']!r}.")
    settings = {name: _setting(setting) for name, setting in entry["settings"].items()}
    fingerprints = [None if each is None else _fingerprint(each) for each in entry["fingerprints"]]
    return Stage(_count(entry["epochs"]), entry["ending"], settings, fingerprints)


def _setting(entry: Any) -> Setting:
    first, *others = map(_value, entry["given"])
    return Setting([first, *others], _value(entry["current"]))


def _value(entry: Any) -> Value:
    is_list = isinstance(entry, list) and all(isinstance(item, int | float | str) for item in entry)
    if not (is_list or isinstance(entry, int | float | None)):
        raise ValueError(f"a setting cannot be {entry!r}.")
    value: Value = entry
    return value


def _fingerprint(entry: Any) -> Fingerprint:
    data, validation = _reading(entry["data"]), None if entry["validation"] is None else _reading(entry["validation"])
    return Fingerprint(entry["release"], _shapes(entry["shapes"]), entry["loss"], entry["schedule"], data, validation)


def _reading(entry: Any) -> Reading:
    return Reading(**entry | {"epoch": _count(entry["epoch"]), "start": _count(entry["start"])})


def _shapes(entry: Any) -> list[list[int]]:
    return [list(map(_count, shape)) for shape in entry]


def _count(entry: Any) -> int:
    if not 0 <= int(entry) <= sys.maxsize:
        raise ValueError("a size or a count is negative or overflows.")
    return int(entry)
