"""`plait compile`: a model as a compiled file."""

from pathlib import Path
from typing import Annotated

import typer

import plait
from plait.cli.files import require_destination
from plait.cli.options import JsonOption, ModelArgument, PrecisionOption, SettingsOption
from plait.cli.random_inputs import parsed_settings
from plait.cli.terminal import say_json, say_table
from plait.ir.graph import quoted
from plait.kernel.target import STANDARD
from plait.model.model import definition_of
from plait.options import CompileOptions

OutputOption = Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The file to write, as x.plait.")]
TargetsOption = Annotated[
    list[str] | None,
    typer.Option(
        "--target",
        metavar="CPU",
        help=f"One of {', '.join(STANDARD)}; by default the best that this machine runs. Repeatable.",
    ),
]


def compile(
    source: ModelArgument,
    output: OutputOption,
    targets: TargetsOption = None,
    precision: PrecisionOption = "float32",
    settings: SettingsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Compile a model into a file that plait.load_compiled starts at once."""
    from plait.model.shipping import save_compiled

    require_destination(output, source)
    model = plait.load(source, sizes=parsed_settings(settings or []))
    save_compiled(definition_of(model), {}, output, targets or None, CompileOptions(precision=precision))
    if as_json:
        say_json({"file": str(output), "bytes": output.stat().st_size})
    else:
        say_table([("compiled", f"{quoted(output)}, {output.stat().st_size:,} bytes")])
