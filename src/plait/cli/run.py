"""`plait run`: one run of a model, from files to a file."""

from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from numpy.typing import NDArray

import plait
from plait.cli.files import in_numpy_type, require_npz_destination, write_npz
from plait.cli.given_inputs import read_inputs
from plait.cli.options import InputsOption, ModelArgument
from plait.cli.terminal import say_table, type_text

MOST_VALUES_SHOWN = 8

OutputOption = Annotated[
    Path | None, typer.Option("--output", "-o", metavar="FILE.npz", help="Save the outputs, and print no summary.")
]


def run(source: ModelArgument, inputs: InputsOption = None, output: OutputOption = None) -> None:
    """Run a model once, and summarise or save its outputs."""
    if output is not None:
        require_npz_destination(output)
    model = plait.load(source)
    results = model.run(read_inputs(inputs or (), model.inputs))
    if output is not None:
        write_npz(output, results)
    else:
        say_table([(name, type_text(array), _summary(array)) for name, array in results.items()])


def _summary(array: NDArray[Any]) -> str:
    values = in_numpy_type(array).ravel()
    if values.size <= MOST_VALUES_SHOWN:
        return " ".join(map(_number, values)) or "empty"
    if values.dtype.kind == "b":
        return f"{np.count_nonzero(values)} of {values.size} true"
    finite = values[np.isfinite(values)]
    parts = []
    if finite.size:
        with np.errstate(all="ignore"):
            figures = {"min": finite.min(), "mean": finite.mean(dtype=np.float64), "max": finite.max()}
        parts += [f"{label} {_number(figure)}" for label, figure in figures.items()]
    counts = {"NaN": np.count_nonzero(np.isnan(values)), "infinite": np.count_nonzero(np.isinf(values))}
    return ", ".join(parts + [f"{count} {label}" for label, count in counts.items() if count])


def _number(value: np.generic) -> str:
    return f"{value:.6g}" if value.dtype.kind == "f" else str(value).lower()
