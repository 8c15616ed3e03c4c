"""Where the page puts each box.

A network is far taller than it is wide, and Graphviz takes minutes over thousands of nodes at once. So it lays out
a section at a time, and the sections are set in columns, like a newspaper. An arrow between two sections leaves one
by its exit, and comes into the other by its entrance.
"""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from plait.inspection.drawing import Arrow, Drawing, rendered

#: Lengths are in points.
BOX_WIDTH, BOX_HEIGHT = 180, 42
_GUTTER, _GAP, _POINTS_PER_INCH = 90, 50, 72
_FEWEST_IN_SECTION, _MOST_IN_SECTION = 18, 72
# The lengths of a section's arrows, as differences of positions, may add up to this many times its boxes.
_ARROW_LENGTH_PER_BOX = 8


@dataclass
class Section:
    width: int
    height: int
    #: These are measured from its own top left corner: the x of its entrance and exit, and the centre of each box.
    entrance: int
    exit: int
    centres: list[tuple[int, int]]
    #: Each arrow's two boxes, with -1 for the entrance or the exit, and then the x and y of its spline.
    curves: list[list[int]]
    #: The arrows that have no curve here. The page shows them for the chosen box.
    omitted: list[Arrow]
    left: int = 0
    top: int = 0
    #: The x of the gutter beside its column.
    gutter: int = 0


def laid_out(drawing: Drawing) -> list[Section]:
    sections = [_section(drawing.arrows, range(start, end)) for start, end in pairwise(_breaks(drawing))]
    tallest = math.sqrt(sum((section.width + _GUTTER) * section.height for section in sections))
    columns: list[list[Section]] = [[]]
    top = left = 0
    for section in sections:
        if top and top + section.height / 2 > tallest:
            columns.append([])
            top = 0
        columns[-1].append(section)
        section.top, top = top, top + section.height + _GAP
    for column in columns:
        width = max(section.width for section in column)
        for section in column:
            section.left, section.gutter = left + (width - section.width) // 2, left + width + _GUTTER // 2
        left += width + _GUTTER
    return sections


def _breaks(drawing: Drawing) -> Iterator[int]:
    """Where sections start and end: at about even distances, and where the fewest tensors pass."""
    count = len(drawing.boxes)
    usual = min(max(round(2.5 * math.sqrt(count)), _FEWEST_IN_SECTION), _MOST_IN_SECTION)
    reach: dict[int, int] = {}
    for arrow in drawing.arrows:
        reach[min(arrow)] = max(reach.get(min(arrow), 0), *arrow)
    changes = [0] * (count + 1)
    for first, last in reach.items():
        changes[first + 1] += 1
        changes[last + 1] -= 1
    passing, start = list(accumulate(changes)), 0
    yield start
    while count - start > usual * 3 // 2:
        aim = start + usual
        yield (start := min((passing[i], abs(i - aim), i) for i in range(aim - usual // 3, aim + usual // 3))[2])
    yield count


def _section(arrows: Sequence[Arrow], boxes: range) -> Section:
    routed, omitted = _affordable(arrows, boxes)
    ends = dict.fromkeys((a if a in boxes else "entrance", b if b in boxes else "exit") for a, b in routed)
    source = [
        "digraph { graph [nodesep=0.22, ranksep=0.26]; edge [dir=none];",
        'node [label="", fixedsize=true, shape=point, width=0.01];',
        "{ rank=source; entrance } { rank=sink; exit }",
        f"node [shape=box, width={BOX_WIDTH / _POINTS_PER_INCH}, height={BOX_HEIGHT / _POINTS_PER_INCH}];",
        *(f"{box};" for box in boxes),
        *(f"{a} -> {b};" for a, b in ends),
        "}",
    ]
    # Graphviz's plain format counts in inches from the bottom.
    header, *lines = (line.split() for line in rendered("\n".join(source), "plain").replace("\\\n", "").splitlines())
    width, height = (round(float(inches) * _POINTS_PER_INCH) for inches in header[2:4])

    def point(x: str, y: str) -> tuple[int, int]:
        return round(float(x) * _POINTS_PER_INCH), height - round(float(y) * _POINTS_PER_INCH)

    places = {words[1]: point(*words[2:4]) for words in lines if words[0] == "node"}
    curves = []
    for _, start, end, count, *numbers in (words for words in lines if words[0] == "edge"):
        spline = (coordinate for i in range(int(count)) for coordinate in point(*numbers[2 * i : 2 * i + 2]))
        curves.append([*(int(name) if name.isdecimal() else -1 for name in (start, end)), *spline])
    centres = [places[str(box)] for box in boxes]
    return Section(width, height, places["entrance"][0], places["exit"][0], centres, curves, omitted)


def _affordable(arrows: Sequence[Arrow], boxes: range) -> tuple[list[Arrow], list[Arrow]]:
    """A section's arrows: those to route, and the longest, which would make it wide and slow to lay out."""
    own = (arrow for arrow in arrows if arrow[0] in boxes or arrow[1] in boxes)
    lengths = {arrow: min(max(arrow), boxes.stop) - max(min(arrow), boxes.start) for arrow in own}
    ordered = sorted(lengths, key=lengths.__getitem__)
    count = bisect_right(list(accumulate(map(lengths.__getitem__, ordered))), _ARROW_LENGTH_PER_BOX * len(boxes))
    return sorted(ordered[:count]), ordered[count:]
