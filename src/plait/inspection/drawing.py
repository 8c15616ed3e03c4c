"""A graph as boxes and arrows, and in Graphviz's language."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from plait.errors import UnsupportedError
from plait.inspection.costs import Cost
from plait.inspection.rows import Row
from plait.inspection.text import shortened
from plait.text import printable

_LONGEST_LABEL = 60
#: From and to positions in a list of boxes.
Arrow: TypeAlias = tuple[int, int]


class Drawing(NamedTuple):
    #: The nodes, among rows for the inputs and outputs, which cover nothing.
    boxes: list[Row]
    arrows: list[Arrow]


def connected(inputs: Mapping[str, Any], rows: Sequence[Row], outputs: Mapping[str, tuple[str, Any]]) -> Drawing:
    """`outputs` gives the tensor and the type of each. An input comes just before its first use."""
    boxes: list[Row] = []
    arrows: dict[Arrow, None] = {}
    makers: dict[str, int] = {}
    holders: dict[str, int] = {}
    unused = {name: Row(name, "input", (), {name: type}, Cost(), ()) for name, type in inputs.items()}
    ends = (Row(name, "output", (tensor,), {name: type}, Cost(), ()) for name, (tensor, type) in outputs.items())
    for row in [*rows, *ends]:
        for name in row.inputs:
            if name in unused:
                makers[name] = len(boxes)
                boxes.append(unused.pop(name))
        position = holders[row.name] = len(boxes)
        boxes.append(row)
        arrows |= {(makers[name], position): None for name in row.inputs if name in makers}
        if row.within and not row.outputs.keys().isdisjoint(boxes[holder := holders[row.within[-1]]].yields):
            arrows[position, holder] = None
        makers |= dict.fromkeys(row.outputs, position)
    return Drawing([*boxes, *unused.values()], list(arrows))


def dot(drawing: Drawing) -> str:
    lines = [
        "digraph {",
        '  graph [nodesep=0.25, ranksep=0.3]; edge [color="#7b8494", arrowsize=0.6];',
        '  node [shape=box, style="rounded,filled", color="#7b8494", fontname=Helvetica, fontsize=10];',
    ]
    for position, box in enumerate(drawing.boxes):
        label = r"\n".join(map(_escaped, [box.op, *(box.covers[:1] or [box.name]), box.result]))
        colour = "#fde0dc" if box.problem else "#f4f5f7" if box.covers else "#dbe8fb"
        lines.append(f'  {position} [label="{label}", fillcolor="{colour}"];')
    lines += [f"  {start} -> {end};" for start, end in drawing.arrows]
    return "\n".join([*lines, "}", ""])


def _escaped(text: str) -> str:
    """In a label, Graphviz gives a meaning to backslashes, and to HTML's entities."""
    return printable(shortened(text, _LONGEST_LABEL)).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")


def rendered(source: str, format: str) -> str:
    try:
        import pygraphviz
    except ImportError:
        raise UnsupportedError("drawing a graph needs Graphviz: pip install 'pygraphviz>=2.0'.") from None
    return str(pygraphviz.AGraph(string=source).draw(format=format, prog="dot").decode())
