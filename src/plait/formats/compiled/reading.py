"""Maps the code of a compiled file that suits this processor. It needs NumPy alone."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from plait.backends.cpu.image import Failure, Image
from plait.backends.cpu.running import Runner, imports_from
from plait.errors import ArgumentError, MissingFileError, UnsupportedError
from plait.formats.compiled.container import Reader
from plait.formats.compiled.formulas import Decoder
from plait.ir.graph import TensorType, quoted
from plait.ir.sizes import Symbol
from plait.kernel import processor
from plait.kernel.code import Code


class Form(NamedTuple):
    #: It serves the calls in which all these sizes are 1. Of the forms that serve a call, the last is the best.
    ones: Sequence[Symbol]
    runner: Runner


class Contents(NamedTuple):
    inputs: dict[str, TensorType]
    outputs: dict[str, TensorType]
    metadata: dict[str, Any]
    target: str
    forms: Sequence[Form]


def read(path: str, target: str | None, threads: int, *, mapped: bool) -> Contents:
    try:
        file = open(path, "rb")  # noqa: SIM115
    except (OSError, ValueError) as error:
        raise MissingFileError(f"cannot read {quoted(path)}: {getattr(error, 'strerror', error)}.") from None
    with file:
        manifest = (reader := Reader(file, quoted(path))).manifest
        build, decoder = _chosen(manifest, target, quoted(path)), Decoder(manifest["atoms"])
        blobs = reader.blobs([blob for form in build["forms"] for _, blob in form["constants"]], mapped=mapped)
        imports, forms = imports_from(_code(build["runtime"], reader)), []
        for form in build["forms"]:
            constants = {word: blobs[blob] for word, blob in form["constants"]}
            runner = Runner(_image(form, _code(form["code"], reader), decoder), constants, imports, threads)
            forms.append(Form(list(map(decoder.symbol, form["ones"])), runner))
    inputs, outputs = ({name: decoder.type(x) for name, x in manifest[side].items()} for side in ("inputs", "outputs"))
    return Contents(inputs, outputs, manifest["metadata"], build["name"], forms)


def _chosen(manifest: Mapping[str, Any], wanted: str | None, name: str) -> Any:
    """Of the targets that this processor runs, the last is the best."""
    if manifest["system"] != sys.platform:
        raise UnsupportedError(f"{name} holds code for {manifest['system']}, but this system is {sys.platform}.")
    builds = [build for build in manifest["targets"] if wanted in (None, build["name"])]
    names = ", ".join(build["name"] for build in builds or manifest["targets"])
    if not builds:
        raise ArgumentError(f"{name} holds no code for the target {wanted!r}, only for {names}.")
    if not (own := [build for build in builds if build["architecture"] == processor.architecture()]):
        fault = f"is {processor.architecture() or 'a 32-bit one'}"
    elif usable := [build for build in own if processor.features().issuperset(build["features"])]:
        return usable[-1]
    else:
        fault = f"lacks {', '.join(sorted(set(own[0]['features']) - processor.features()))}"
    raise UnsupportedError(
        f"{name} holds code for {names}, but this processor {fault}.\n"
        "  Compile it for this one too, with `plait compile --target`."
    )


def _code(code: Mapping[str, Any], reader: Reader) -> Code:
    [text] = reader.blobs([code["text"]]).values()
    return Code(text.tobytes(), code["imports"], code["exports"], code["zeros"])


def _image(form: Mapping[str, Any], code: Code, decoder: Decoder) -> Image:
    return Image(
        code,
        form["words"],
        given={decoder.symbol(atom): (position, axis) for atom, position, axis in form["given"]},
        symbols={decoder.symbol(atom): word for atom, word in form["symbols"]},
        outputs=[(word, decoder.type(type)) for word, type in form["outputs"]],
        provided=form["provided"],
        blocks=form["blocks"],
        failures=[failure and Failure(*failure) for failure in form["failures"]],
        storage=np.empty(0, np.uint8), stored={}, borrowed={}, python_steps=(), timers={}, timed_graph=None,
        uses_amx=False,
    )  # fmt: skip
