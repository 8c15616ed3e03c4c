"""The arguments that several commands share."""

from typing import Annotated

import typer

ModelArgument = Annotated[str, typer.Argument(metavar="MODEL", help="An ONNX file, or hf://owner/repo/file.onnx.")]
InputsOption = Annotated[
    list[str] | None,
    typer.Option(
        "--input",
        "-i",
        metavar="INPUT",
        help="NAME=FILE.npy, NAME=LITERAL such as sr=16000, or FILE.npz with several inputs. Repeatable.",
    ),
]
