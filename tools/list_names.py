"""Writes docs/reference.md from the docstrings and the command line's help: python tools/list_names.py

With --pin it also writes the list of names and signatures to which the tests hold plait.
"""

import enum
import functools
import inspect
import pkgutil
import re
import sys
import textwrap
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import typer

import plait
from plait.cli.app import app

ROOT = Path(__file__).resolve().parent.parent
PAGE, PINNED = ROOT / "docs" / "reference.md", ROOT / "tests" / "manual" / "public_names.txt"
MODULES = ["plait", *sorted(f"plait.{name}" for name in (*plait._SUBMODULES, "nn.init"))]
#: Classes that users are given, but neither import nor make.
RESULTS = [
    "plait.model.compiled:CompiledModel",
    "plait.model.compiled_file:CompiledFile",
    "plait.quantization.models:TrainableModel",
    "plait.quantization.report:Report",
    "plait.quantization.report:LayerReport",
    "plait.quantization.report:DecisionReport",
    "plait.inspection.comparing:Comparison",
    "plait.inspection.inspecting:Inspection",
    "plait.inspection.profiling:Profile",
    "plait.training.history:History",
]
#: Those that they may import too, for annotations and `isinstance`.
NEVER_MADE = (plait.Model, plait.Stream, plait.Tensor)
INTRODUCTION = """\
# Reference

`python tools/list_names.py` writes this page from the docstrings and the help of the `plait` command.

These names and signatures are public, and later releases keep them. So are the attributes that the manual describes.
Everything else is private, even without an underscore, and that includes every other module. A class lists only the
members that it does not take from another class on this page. Names that share an entry have the same parameters.
"""
#: What opens the sections that are not modules.
ABOUT = {
    "results": "What calls return. These classes are not imported.",
    "commands": "[Running models](models.md#the-command-line) describes their inputs, JSON and exit statuses.",
}


class Entry(NamedTuple):
    name: str
    #: In brackets, or empty for what users do not call.
    parameters: str
    doc: str
    members: tuple["Entry", ...] = ()


class _Spelt(str):
    __repr__ = str.__str__


def _parameters(item: Any) -> str:
    """Without annotations, which name private types, and are spelt differently by each Python."""

    def bare(parameter: inspect.Parameter) -> inspect.Parameter:
        default = _Spelt(parameter.default.__name__) if inspect.isfunction(parameter.default) else parameter.default
        return parameter.replace(annotation=parameter.empty, default=default)

    return str(inspect.Signature([bare(p) for p in inspect.signature(item).parameters.values() if p.name != "self"]))


def _is_own(item: Any) -> bool:
    return getattr(item, "__module__", "").startswith("plait")


def _doc(item: Any) -> str:
    """A class may leave it to a private base. Dataclasses and named tuples make up one of their own."""
    docs = [vars(base).get("__doc__") for base in item.__mro__ if _is_own(base)] if inspect.isclass(item) else []
    doc = next(filter(None, docs or [item.__doc__]), "")
    if doc.startswith(f"{getattr(item, '__name__', '')}("):
        return ""
    return "\n".join(" ".join(paragraph.split()) for paragraph in re.split(r"\n\s*\n", doc.strip()))


def _field_comments(kind: type) -> dict[str, str]:
    """The `#:` comment above each field of a class."""
    found = re.findall(r"((?:^    #: .*\n)+)    (\w+):", inspect.getsource(kind), re.MULTILINE)
    return {name: " ".join(comment.replace("#:", "").split()) for comment, name in found}


def _members(kind: type, public: list[Any]) -> Iterator[Entry]:
    if issubclass(kind, enum.Enum):
        yield from (Entry(name, "", "") for name in kind.__members__)
        return
    listed = {base for other in kind.__mro__[1:] if any(other is x for x in public) for base in other.__mro__}
    bases = [base for base in kind.__mro__ if _is_own(base) and base not in listed]
    for name in sorted({name for base in bases for name in (*vars(base), *inspect.get_annotations(base))}):
        member = getattr(kind, name, None)
        if not name.startswith("_"):
            is_method = inspect.isroutine(member) and not isinstance(member, functools.cached_property)
            has_doc = is_method or isinstance(member, property | functools.cached_property)
            yield Entry(name, _parameters(member) if is_method else "", _doc(member) if has_doc else "")


def _entry(name: str, item: Any, public: list[Any], *, made: bool = True) -> Entry:
    if not inspect.isclass(item):
        return Entry(name, _parameters(item), _doc(item)) if callable(item) else Entry(name, "", "")
    made = made and item not in NEVER_MADE and not issubclass(item, enum.Enum | Exception)
    # A setting that is kept under its own name, and a layer that takes one input, go without saying.
    settings = inspect.signature(item).parameters if made and item is not plait.Variable else ()
    members = [m for m in _members(item, public) if m.doc or not (m.name in settings or m.parameters == "(input)")]
    return Entry(name, _parameters(item) if made else "", _doc(item), tuple(members))


def _result(kind: type, public: list[Any]) -> Entry:
    entry = _entry(kind.__name__, kind, public, made=False)
    comments = _field_comments(kind)
    members = [member._replace(doc=member.doc or comments.get(member.name, "")) for member in entry.members]
    return entry._replace(members=tuple(members))


@functools.cache
def parts() -> dict[str, list[Entry]]:
    """The entries of each module, and then those of the results."""
    modules = {name: pkgutil.resolve_name(name) for name in MODULES}
    items = {title: {name: getattr(module, name) for name in module.__all__} for title, module in modules.items()}
    public = [item for part in items.values() for item in part.values()]
    found = {
        title: [_entry(name, part[name], public) for name in sorted(part) if not inspect.ismodule(part[name])]
        for title, part in items.items()
    }
    return found | {"results": [_result(kind, public) for kind in map(pkgutil.resolve_name, RESULTS)]}


def signatures() -> str:
    lines = []
    for title, entries in parts().items():
        for entry in entries:
            lines.append(f"{title}.{entry.name}{entry.parameters}\n")
            lines += [f"{title}.{entry.name}.{member.name}{member.parameters}\n" for member in entry.members]
    return "".join(lines)


def _option(option: Any) -> Entry:
    spelling = ", ".join(sorted(option.opts, key=len))
    if option.is_flag or option.count:
        return Entry(spelling, "", option.help)
    default = getattr(option.default, "value", option.default)
    note = " Required." if option.required else "" if default is None else f" Default: {default}."
    return Entry(f"{spelling} {option.metavar or option.name.upper()}", "", option.help + note)


def _command(name: str, command: Any) -> Entry:
    arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
    options = [_option(parameter) for parameter in command.params if parameter not in arguments]
    usage = " ".join([name, *(argument.metavar for argument in arguments)])
    about = " ".join([command.help, *(f"`{argument.metavar}`: {argument.help}" for argument in arguments)])
    return Entry(usage, "", about, tuple(options))


def commands() -> list[Entry]:
    """The `plait` command's own switches, and then each of its commands."""
    group: Any = typer.main.get_command(app)
    return [_command("plait", group), *(_command(f"plait {name}", each) for name, each in group.commands.items())]


def _shared(entry: Entry) -> Entry:
    """What neighbours must have in common to be listed together, as `conv1d`, `conv2d` and `conv3d` are."""
    is_reduction_method = entry.doc == f"`plait.{entry.name}` of this tensor."
    doc = "The function of that name in `plait`, applied to this tensor." if is_reduction_method else entry.doc
    return entry._replace(name="", doc=re.sub(r"[123]d`", "Nd`", doc))


def _items(entries: Iterable[Entry], indent: str = "") -> Iterator[str]:
    groups: dict[tuple[Entry, str], list[str]] = {}
    for entry in entries:
        shared = _shared(entry)
        is_method_or_bare = shared.doc.endswith("applied to this tensor.") or not (entry.doc or entry.members)
        family = "" if is_method_or_bare else re.sub(r"[123]d$", "", entry.name)
        groups.setdefault((shared, family), []).append(entry.name)
    inner = f"{indent}  "
    for (shared, _), names in groups.items():
        spelt = [*names[:-1], names[-1] + shared.parameters]
        heading = f"{indent}- " + ", ".join(f"`{name}`" for name in spelt)
        paragraphs = [_filled(paragraph, inner) for paragraph in shared.doc.splitlines()]
        yield "\\\n".join([heading, *paragraphs])
        yield from _items(shared.members, inner)


def _filled(text: str, indent: str = "") -> str:
    return textwrap.fill(text, 120, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False)


def page() -> str:
    sections = parts() | {"commands": commands()}
    lines = [INTRODUCTION, ", ".join(f"[{title}](#{title.replace('.', '')})" for title in sections)]
    for title, entries in sections.items():
        about = ABOUT.get(title) or _doc(sys.modules[title])
        lines += ["", f"## {title}", "", "\n\n".join(map(_filled, about.splitlines())), "", *_items(entries)]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
    if sys.argv[1:] == ["--pin"]:
        PINNED.write_text(signatures(), encoding="utf-8")
