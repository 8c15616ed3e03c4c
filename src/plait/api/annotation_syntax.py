"""Reads the element types and named sizes in an annotation, which is jaxtyping's or an `Annotated` tensor."""

import re
from typing import Annotated, Any, NamedTuple, get_args, get_origin

from plait.errors import ArgumentError
from plait.ir.dtypes import DType
from plait.ir.graph import TensorType
from plait.ops import Tensor, complain
from plait.state.variable import Variable

_TOKEN = re.compile(r"([*#?_]*)(?:\w+=)?([*#?_]*)(.*)")


class Axis(NamedTuple):
    #: A name, a number or arithmetic on them. It is empty where any size will do.
    size: str
    #: Whether it stands for any number of axes.
    many: bool
    #: Whether a size of 1 will do as well.
    broadcasts: bool


class Layout(NamedTuple):
    spelling: str
    axes: tuple[Axis, ...]
    #: Names of element types, or patterns for them. None allows all.
    dtypes: tuple[str | re.Pattern[str], ...] | None

    def takes_dtype(self, dtype: DType) -> bool:
        return self.dtypes is None or any(re.fullmatch(pattern, dtype.name) for pattern in self.dtypes)

    def takes_rank(self, type: TensorType) -> bool:
        single = sum(not axis.many for axis in self.axes)
        return type.ndim == single or (type.ndim > single and single < len(self.axes))


def layout_of(annotation: Any) -> Layout | None:
    """What an annotation demands of one tensor, if anything."""
    if get_origin(annotation) is Annotated:
        base, *notes = get_args(annotation)
        text = next((note for note in notes if isinstance(note, str)), None)
        if text is not None and isinstance(base, type) and issubclass(base, Tensor | Variable):
            return Layout(f"[{text}]", _axes(text), None)
    # jaxtyping's annotations are classes, known here by their attributes so that it need not be installed.
    elif isinstance(annotation, type) and isinstance(text := getattr(annotation, "dim_str", None), str):
        dtypes = getattr(annotation, "dtypes", None)
        kind = annotation.__name__.partition("[")[0]
        return Layout(f"{kind}[{text}]", _axes(text), dtypes if isinstance(dtypes, tuple) else None)
    return None


def _axes(text: str) -> tuple[Axis, ...]:
    axes = []
    for token in text.split():
        match = _TOKEN.fullmatch("*_" if token == "..." else token)
        assert match is not None
        marks = match[1] + match[2]
        axes.append(Axis("" if "_" in marks else match[3], "*" in marks, "#" in marks))
    several = [axis.size for axis in axes if axis.many]
    if (
        "," in re.sub(r"\(\S*\)", "", text)
        or len(several) > 1
        or not all(name.isidentifier() for name in several if name)
    ):
        need = "sizes with spaces between them, and at most one `*name` or `...`"
        raise complain("a shape annotation", need, repr(text), kind=ArgumentError)
    return tuple(axes)
