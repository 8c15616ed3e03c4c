"""`plait inspect`: what a model holds, what it costs, and what can be done with it."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import plait
from plait.cli.files import require_destination, write_text
from plait.cli.given_inputs import input_files, read_inputs
from plait.cli.options import InputsOption, JsonOption, ModelArgument, SettingsOption, ThreadsOption
from plait.cli.random_inputs import chosen_sizes, completed, image_sizes, parsed_settings, unset_note
from plait.cli.terminal import complain, labelled, say_json, say_lines

StageOption = Annotated[
    Literal["loaded", "simplified", "fused"],
    typer.Option(help="The graph as in the file, as primitives, or as kernels."),
]
SummaryOption = Annotated[bool, typer.Option("--summary", help="Leave out the table of nodes.")]
DotOption = Annotated[Path | None, typer.Option(metavar="FILE", help="Write the graph for Graphviz.")]
HtmlOption = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Time the model, and write a page with its graph.")
]


def inspect(
    source: ModelArgument,
    settings: SettingsOption = None,
    stage: StageOption = "loaded",
    summary: SummaryOption = False,
    dot: DotOption = None,
    html: HtmlOption = None,
    inputs: InputsOption = None,
    threads: ThreadsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show a model's nodes, types and cost."""
    for path in filter(None, (dot, html)):
        require_destination(path, source, input_files(inputs))
    if dot and html and os.path.realpath(dot) == os.path.realpath(html):
        raise plait.ArgumentError("--dot and --html need a file each.")
    if threads is not None and html is None:
        raise plait.ArgumentError("--threads is for the timed run of --html.")
    sizes, profile = parsed_settings(settings or ()), None
    model = _loaded(source)
    if model is not None and (inputs or html):
        given = read_inputs(inputs or (), model.inputs)
        sizes = chosen_sizes(model, settings or (), given)
        if html is not None:
            sizes, profile = _profiled(model, given, sizes, threads)
    # Strides make formulas in an image's size that only a program can read.
    if model is not None and not (as_json or html) and (realistic := image_sizes(model.inputs, sizes)):
        sizes |= realistic
        complain(labelled(*unset_note(realistic)))
    found = plait.debug.inspect(source if model is None else model, sizes=sizes, stage=stage)
    if dot is not None:
        write_text(dot, found.to_dot())
    if html is not None:
        write_text(html, found.to_html(profile, title=source if source.startswith("hf://") else Path(source).name))
    if as_json:
        say_json({key: item for key, item in found.to_dict().items() if not (summary and key == "nodes")})
    else:
        say_lines(found.summary() if summary or dot or html else str(found))


def _loaded(source: str) -> plait.Model | None:
    """None for a file that does not load. Inspecting it says why."""
    try:
        return plait.load(source)
    except plait.Error:
        return None


def _profiled(
    model: plait.Model, given: dict[str, Any], sizes: dict[str, int], threads: int | None
) -> tuple[dict[str, int], Any]:
    try:
        inputs = completed(model, given, sizes)
        profile = plait.debug.profile(model, inputs.values, threads=threads)
    except plait.Error as error:
        complain(f"The page has no times, since the model does not run: {error}\n  Choose inputs with -i and --set.")
        return sizes, None
    for label, text in inputs.notes():
        complain(labelled(label, text))
    return inputs.sizes, profile
