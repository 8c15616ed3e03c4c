"""`plait quantize`: a smaller model that keeps to an error budget."""

import math
import os
import re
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
MaxChangedOption = Annotated[
    float | None,
    typer.Option(metavar="SHARE", help="Of the decisions that may change; by default 0.05, or E if that is greater."),
]
ClassesOption = Annotated[
    list[str] | None,
    typer.Option(metavar="OUTPUT=AXIS", help="The axis of an output's classes, or none if it has none. Repeatable."),
]
MethodOption = Annotated[
    str,
    typer.Option(
        metavar="NAME", help="auto, static, per-row or dynamic; for weights alone int8, int4, float16 or bfloat16."
    ),
]
CalibrationOption = Annotated[str, typer.Option(metavar="NAME", help="least-error, percentile or min-max.")]


def quantize(
    source: ModelArgument,
    samples: SamplesOption,
    output: OnnxOutputOption,
    max_error: MaxErrorOption = 0.05,
    max_changed: MaxChangedOption = None,
    classes: ClassesOption = None,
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
        plait.load(source),
        read_npz(samples),
        max_error,
        max_changed=max_changed,
        classes=dict(map(_class_axis, classes or ())),
        method=method,
        calibration=calibration,
        threads=threads,
    )
    small.save(output)
    if as_json:
        # JSON has no infinity.
        figures = {name: None if value == math.inf else value for name, value in asdict(report).items()}
        say_json({"file": str(output), **figures})
    else:
        say_lines(str(report))


def _class_axis(text: str) -> tuple[str, int | None]:
    name, _, axis = text.rpartition("=")
    if not name or not re.fullmatch(r"none|-?[0-9]{1,2}", axis, re.IGNORECASE):
        raise plait.ArgumentError(f"--classes needs OUTPUT=AXIS or OUTPUT=none, but got {quoted(text)}.")
    return name, None if axis.lower() == "none" else int(axis)
