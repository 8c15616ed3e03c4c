"""`plait stream`: an offline model as one that takes a chunk a call."""

from typing import Annotated

import typer

import plait
from plait.cli.files import require_destination
from plait.cli.options import JsonOption, ModelArgument, OnnxOutputOption
from plait.cli.terminal import say, say_json
from plait.ir.graph import quoted

AxisOption = Annotated[
    list[str], typer.Option("--axis", metavar="AXIS", help="A free size such as T, or INPUT=NUMBER. Repeatable.")
]
ChunkOption = Annotated[int, typer.Option("--chunk", min=1, help="The input frames that one call takes.")]


def stream(
    source: ModelArgument,
    axis: AxisOption,
    output: OnnxOutputOption,
    chunk: ChunkOption = 1,
    as_json: JsonOption = False,
) -> None:
    """Save a model that runs frame by frame, with explicit state."""
    from plait.streaming.explicit import explicit_model
    from plait.streaming.plan import Plan

    require_destination(output, source)
    plan = Plan(plait.load(source), parsed_axes(axis), chunk)
    explicit_model(plan).save(output)
    facts = {"chunk": plan.chunk, "delay": plan.delay, "states": len(plan.state_types)}
    if as_json:
        say_json(facts)
    else:
        say("{chunk} frames a call, {delay} of look-ahead, {states} states".format(**facts))


def parsed_axes(given: list[str]) -> str | dict[str, int]:
    if len(given) == 1 and "=" not in given[0]:
        return given[0]
    axes = {}
    for text in given:
        name, _, number = text.rpartition("=")
        if not name or not number.removeprefix("-").isdecimal():
            raise plait.ArgumentError(
                f"--axis needs one free size, or INPUT=NUMBER for each input, but got {quoted(text)}."
            )
        axes[name] = int(number)
    return axes
