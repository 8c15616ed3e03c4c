"""The values that `-i` names."""

import json
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import numpy as np

import plait
from plait.cli.files import has_suffix, read_npy, read_npz, read_pb
from plait.ir.graph import quoted


def read_inputs(arguments: Iterable[str], names: Collection[str]) -> dict[str, Any]:
    """The values by name, for a model whose inputs are `names`. A later value replaces an earlier one."""
    values: dict[str, Any] = {}
    for argument in arguments:
        # An input's name may itself hold "=", and so may a path.
        known = [name for name in names if argument.startswith(f"{name}=")]
        if not known and has_suffix(argument, ".npz"):
            values.update(read_npz(Path(argument)))
        elif not known and has_suffix(argument, ".pb") and ("=" not in argument or Path(argument).exists()):
            name, array = read_pb(Path(argument))
            if not name:
                raise plait.ArgumentError(f"the tensor in {quoted(argument)} has no name: write -i NAME=FILE.pb.")
            values[name] = array
        elif "=" in argument:
            name = max(known, key=len, default=argument.partition("=")[0])
            values[name] = _value(name, argument.removeprefix(f"{name}="))
        else:
            raise plait.ArgumentError(
                "-i needs NAME=FILE.npy, NAME=FILE.pb, NAME=LITERAL, FILE.npz or FILE.pb,"
                f" but got {quoted(argument)}.\n"
                f"  The model's inputs are {', '.join(map(quoted, names)) or 'none'}."
            )
    return values


def input_files(arguments: Iterable[str] | None) -> list[Path]:
    """Every path that the arguments may mean, before the model tells which "=" ends an input's name."""
    tails = (text.split("=", count)[-1] for text in arguments or () for count in range(text.count("=") + 1))
    return [Path(tail) for tail in tails if any(has_suffix(tail, suffix) for suffix in (".npy", ".npz", ".pb"))]


def _value(name: str, text: str) -> Any:
    if has_suffix(text, ".npy"):
        return read_npy(Path(text))
    if has_suffix(text, ".pb"):
        return read_pb(Path(text))[1]
    if has_suffix(text, ".npz"):
        raise plait.ArgumentError(f"an .npz file names its own arrays: write -i {quoted(text)}, with no name.")
    try:
        literal = json.loads(text)
        numeric = np.asarray(literal).dtype.kind in "biuf"
    except (ValueError, RecursionError):
        numeric = False
    if not numeric:
        raise plait.ArgumentError(
            f"input {quoted(name)} needs an .npy or .pb file, or a literal such as 3, 0.5, true or [[1, 2], [3, 4]],"
            f" but got {quoted(text)}."
        )
    # Left as Python numbers, which take the type of the input.
    return literal
