"""`plait compare`: the first node at which a model departs from a reference."""

from pathlib import Path
from typing import Annotated, Any

import typer

import plait
from plait.cli.files import has_suffix, read_npz
from plait.cli.given_inputs import read_inputs
from plait.cli.options import (
    AllowInfOption,
    CheckFiniteOption,
    InputsOption,
    JsonOption,
    ModelArgument,
    SeedOption,
    SettingsOption,
    ThreadsOption,
)
from plait.cli.random_inputs import chosen_sizes, completed
from plait.cli.run import guarded
from plait.cli.terminal import labelled, say, say_json, say_lines

DEPARTS = 3

AgainstOption = Annotated[
    str, typer.Option(metavar="REFERENCE", help="interpreter, onnxruntime, a FILE.npz of tensors, or a second model.")
]
ToleranceOption = Annotated[
    float | None, typer.Option(metavar="ERROR", help="For operators that round, as a share of a tensor's scale.")
]


def compare(
    source: ModelArgument,
    against: AgainstOption = "interpreter",
    inputs: InputsOption = None,
    settings: SettingsOption = None,
    seed: SeedOption = 0,
    tolerance: ToleranceOption = None,
    check_finite: CheckFiniteOption = False,
    allow_inf: AllowInfOption = False,
    threads: ThreadsOption = None,
    as_json: JsonOption = False,
) -> int:
    """Find the first node that departs from a reference."""
    model = plait.load(source)
    given = read_inputs(inputs or (), model.inputs)
    reference: Any = against
    if has_suffix(against, ".npz"):
        reference = read_npz(Path(against))
        given = {name: reference[name] for name in model.inputs if name in reference} | given
    feeds = completed(model, given, chosen_sizes(model, settings or (), given), seed)
    if (checked := guarded(model, check_finite, allow_inf)) is not model:
        checked.compile(threads=threads).run(feeds.values)
    found = plait.debug.compare(model, feeds.values, reference, tolerance=tolerance, threads=threads)
    if as_json:
        say_json(feeds.to_dict() | found.to_dict())
    else:
        for label, text in feeds.notes():
            say(labelled(label, text))
        say_lines("\n" * bool(feeds.made) + str(found))
    return DEPARTS if found.first else 0
