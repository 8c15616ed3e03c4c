"""Why an input's free size has the value to which some node objects."""

from collections.abc import Mapping

from plait.ir import sizes
from plait.ir.graph import Graph
from plait.ir.sizes import Size, Symbol
from plait.ops.checks import CHECK

_MOST_CAUSES = 3


def causes(graph: Graph, solved: Mapping[Symbol, Size]) -> list[str]:
    """A line for each earlier demand that bears on the first of the graph's checks which `solved` breaks."""
    checks = [node for node in graph.nodes if node.op is CHECK]
    margins = [sizes.substitute(node.attrs["margin"], solved) for node in checks]
    broken = [
        isinstance(n, int) and (n < 0 or (n and check.attrs["zero"])) for n, check in zip(margins, checks, strict=True)
    ]
    if not any(broken):
        return []
    first = next(i for i, is_broken in enumerate(broken) if is_broken)
    involved, lines = sizes.symbols_in([checks[first].attrs["margin"]]), []
    for check, margin in zip(checks[::-1], margins[::-1], strict=True):
        symbols = sizes.symbols_in([check.attrs["margin"]])
        if check.attrs["zero"] and margin == 0 and (shared := symbols & involved & solved.keys()):
            symbol, complaint = min(shared, key=str), check.attrs["complaint"]
            lines.append(
                f"  {symbol} is {solved[symbol]}, since {complaint.operation} {check.origin} needs {complaint.need}."
            )
            involved |= symbols
    return lines[::-1][:_MOST_CAUSES]
