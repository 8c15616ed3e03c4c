"""The report as one page, which holds its own style, script and data."""

import json
from collections.abc import Sequence
from importlib import resources
from string import Template
from typing import Any, TypeAlias

from plait.inspection import drawing, layout
from plait.inspection.costs import Cost
from plait.inspection.profiling import Profile
from plait.inspection.rows import Row
from plait.inspection.text import plain
from plait.ir import sizes
from plait.text import printable

# To be ranked and coloured, a formula needs values for its free sizes.
_ASSUMED_SIZE = 100
Facts: TypeAlias = Sequence[tuple[str, str]]


def page(title: str, stage: str, headline: Facts, facts: Facts, graph: drawing.Drawing, profile: Profile | None) -> str:
    seconds = _seconds(graph.boxes, stage, profile) if profile else {}
    data = {
        "title": title,
        "stage": stage,
        "headline": [*headline, *(profile._headline() if profile else ())],
        "facts": [*facts, *(profile._facts() if profile else ())],
        "box": [layout.BOX_WIDTH, layout.BOX_HEIGHT],
        "nodes": [_node(row, seconds.get(row.name)) for row in graph.boxes],
        "arrows": graph.arrows,
        "sections": list(map(vars, layout.laid_out(graph))),
        "assumed": _ASSUMED_SIZE,
        "kernels": profile and profile.to_dict()["kernels"],
    }
    files = resources.files(__package__)
    parts = {kind: files.joinpath(f"report.{kind}").read_text(encoding="utf-8") for kind in ("html", "css", "js")}
    # Without a "<", no name can end the script element that holds the data.
    text = json.dumps(_printable(data), separators=(",", ":")).replace("<", "\\u003c")
    return Template(parts["html"]).substitute(style=parts["css"], script=parts["js"], data=text)


def _node(row: Row, seconds: float | None) -> dict[str, Any]:
    return {
        "name": row.name,
        "op": row.op,
        "result": row.result,
        "estimate": _estimate(row)._asdict(),
        "seconds": seconds if row.covers else None,
        "operations": row.cost and plain(row.cost.operations),
        "traffic": row.cost and plain(row.cost.traffic),
        "covers": row.covers,
        "problem": row.problem,
    }


def _estimate(row: Row) -> Cost:
    cost = row.cost or Cost()
    return cost.at(dict.fromkeys(sizes.symbols_in(cost), _ASSUMED_SIZE))


def _seconds(rows: Sequence[Row], stage: str, profile: Profile) -> dict[str, float]:
    """The time of each row. Where several came from one source, its time is split by their arithmetic."""
    if stage == "fused":
        return {kernel.name: kernel.seconds for kernel in profile.kernels}
    work: dict[str, dict[str, int]] = {}
    for row in rows:
        for source in row.covers:
            work.setdefault(source, {})[row.name] = 1 + int(_estimate(row).operations)
    totals = {source: sum(shares.values()) for source, shares in work.items()}
    return {
        name: node.seconds * share / totals[node.name]
        for node in profile.nodes
        for name, share in work.get(node.name, {}).items()
    }


def _printable(data: Any) -> Any:
    if isinstance(data, dict):
        return {key: _printable(item) for key, item in data.items()}
    if isinstance(data, list | tuple):
        return list(map(_printable, data))
    return printable(data) if isinstance(data, str) else data
