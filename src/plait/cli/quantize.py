"""`plait quantize`: a smaller model that keeps to an error budget."""

import math
import os
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

import plait
from plait.cli.files import read_npz, require_destination
from plait.cli.options import JsonOption, ModelArgument, OnnxOutputOption, ThreadsOption
from plait.cli.terminal import say_json, say_lines
from plait.ir.graph import quoted

SamplesOption = Annotated[
    Path, typer.Option(metavar="FILE.npz", help="An array for each input, with the samples along its first axis.")
]
MaxErrorOption = Annotated[float, typer.Option(metavar="E", help="The relative L2 error that each output may have.")]
MethodOption = Annotated[
    str,
    typer.Option(metavar="NAME", help="auto, static or dynamic; for weights alone int8, int4, float16 or bfloat16."),
]
CalibrationOption = Annotated[str, typer.Option(metavar="NAME", help="least-error, percentile or min-max.")]


def quantize(
    source: ModelArgument,
    samples: SamplesOption,
    output: OnnxOutputOption,
    max_error: MaxErrorOption = 0.05,
    method: MethodOption = "auto",
    calibration: CalibrationOption = "least-error",
    threads: ThreadsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Quantise a model to an error budget, and report on it."""
    require_destination(output, source)
    if os.path.realpath(output) == os.path.realpath(samples):
        raise plait.ArgumentError(f"writing {quoted(output)} would destroy the samples.")
    small, report = plait.quantize(
        plait.load(source), read_npz(samples), max_error, method=method, calibration=calibration, threads=threads
    )
    small.save(output)
    if as_json:
        # JSON has no infinity.
        figures = {name: None if value == math.inf else value for name, value in asdict(report).items()}
        say_json({"file": str(output), **figures})
    else:
        say_lines(str(report))
