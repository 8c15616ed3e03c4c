"""Strip-mining of attention's gradient, which would else store its scores, and take memory quadratic in the length.

A shallow product that is far larger than its operands starts a region: the values of its size that follow from it, and
the reductions of their rows between them. Products and reductions that leave the region are its exits. Exits that do
not depend on each other become one loop over strips of rows, which computes the region again, a strip at a time. An
exit keeps the rows, and is stacked, or sums over them, and is accumulated. No spelling of attention is looked for.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from plait import ops
from plait.ir import sizes
from plait.ir.graph import INPUT, Graph, Node, Value, map_attr, must_run, subgraphs
from plait.ir.sizes import Size
from plait.ops import Padding, Span, Tensor
from plait.ops.axes import replaced
from plait.ops.calls import BARRIER
from plait.ops.elementwise import Elementwise
from plait.ops.linear import MATMUL
from plait.ops.loops import Tensors
from plait.ops.origins import originating
from plait.ops.reductions import Reduce
from plait.ops.shapes import BROADCAST, RESHAPE, TRANSPOSE, reshape_groups
from plait.ops.tracing import apply, apply_all, record
from plait.passes import inlining
from plait.passes.engine import rewrite

# A product is worth computing twice if it has this many elements, as many times its operands', and no greater depth.
_LARGE, _GROWTH, _DEEPEST = 1 << 23, 4, 256
# A strip has about this many elements, but enough rows to repay a pass over the totals.
_STRIP, _FEWEST_ROWS = 1 << 21, 96

#: For each operand of a node, the axis along which it is cut, or None if it is needed whole.
Cuts = tuple[int | None, ...]


class _Exit(NamedTuple):
    node: Node
    cuts: Cuts
    #: The axis of its result that holds the rows, or None if it sums over them.
    axis: int | None


def strip_mined(graph: Graph) -> Graph:
    if not _may_gain(graph):
        return graph
    return _mined(rewrite(graph, inlining.RULES, {}, folds=lambda _: False))


def _may_gain(graph: Graph) -> bool:
    """Whether a large value is multiplied from its far side, as in a gradient. Inference never has to look further."""
    large = {node.result.type.size for node in graph.nodes if _is_seed(node)}
    turned = (
        value for node in graph.nodes if node.op is MATMUL for value in node.operands if value.node.op is TRANSPOSE
    )
    is_turned = bool(large) and any(value.type.size in large for value in turned)
    return is_turned or any(_may_gain(inner) for node in graph.nodes for inner in subgraphs(node))


def _is_seed(node: Node) -> bool:
    if node.op is not MATMUL or not sizes.at_most(node.operands[0].type.shape[-1], _DEEPEST):
        return False
    type = node.result.type
    if not any(isinstance(size, int) for size in type.shape[-2:]):
        return True
    operands = sum(value.type.size for value in node.operands)
    return bool(sizes.at_most(_LARGE, type.size) and sizes.at_most(_GROWTH * operands, type.size))


def _cuts(node: Node, axis: int) -> Cuts | None:
    """What makes a strip of a node's result along an axis. None if that takes all of an operand's rows."""
    if isinstance(node.op, Elementwise) or node.op is BARRIER:
        return (axis,) * len(node.operands)
    if isinstance(node.op, Reduce):
        return None if node.attrs["axes"][axis] else (axis,)
    if node.op is BROADCAST:
        return (None if node.attrs["axes"][axis] else axis,)
    if node.op is TRANSPOSE:
        return (node.attrs["order"][axis],)
    if node.op is RESHAPE:
        groups = reshape_groups(node.operands[0].type.shape, node.result.type.shape)
        return next(((old[0],) for old, new in groups if new == [axis] and len(old) == 1), None)
    if node.op is MATMUL:
        from_end = node.result.type.ndim - axis
        return (None if from_end == 1 else axis, None if from_end == 2 else axis)
    return None


def _ways_out(node: Node, position: int) -> list[_Exit]:
    """The ways to cut an exit along one of the last two axes of an operand."""
    last = node.operands[position].type.ndim - 1
    if node.op is MATMUL:
        kept = _Exit(node, (last - 1, None), last - 1) if position == 0 else _Exit(node, (None, last), last)
        return [kept, _Exit(node, (last, last - 1), None)]
    if isinstance(node.op, Reduce):
        return [
            _Exit(node, (axis,), None if node.attrs["axes"][axis] else axis) for axis in (last - 1, last) if axis >= 0
        ]
    return []


class _Region:
    """All the large values of one size in a graph, and the exits from those that can be cut."""

    def __init__(self, graph: Graph, size: Size) -> None:
        self.size = size
        reached: set[Node] = set()
        for node in graph.nodes:
            follows = node.op is not MATMUL and any(value.node in reached for value in node.operands)
            is_local = isinstance(node.op, Elementwise | Reduce) or node.op in (BARRIER, BROADCAST, TRANSPOSE, RESHAPE)
            if (follows and is_local) or (_is_seed(node) and node.result.type.size == size):
                reached.add(node)
        self.nodes: set[Node] = set()
        for node in reversed(graph.nodes):
            if node in reached and (node in self.nodes or node.result.type.size == size):
                self.nodes.update((node, *(value.node for value in node.operands if value.node in reached)))

        #: The axis along which each node is cut.
        self._axes: dict[Node, int] = {}
        self.exits: list[_Exit] = []
        needed_outside = {value.node for value in graph.outputs}
        for node in reversed(graph.nodes):
            if node not in self.nodes or node in needed_outside:
                large = [i for i, x in enumerate(node.operands) if x.node in self.nodes and x.type.size == size]
                if large and (way := next(filter(self._take, _ways_out(node, large[0])), None)):
                    self.exits.append(way)
                else:
                    needed_outside.update(value.node for value in node.operands)
        #: Whether the loops would spare nothing, since some large value is stored all the same.
        self.is_stored = any(node.result.type.size == size for node in needed_outside & self.nodes)

    def _take(self, way: _Exit) -> bool:
        """Cuts all that leads to an exit, if that agrees with the earlier ones."""
        axes: dict[Node, int] = {}
        pending = list(zip(way.node.operands, way.cuts, strict=True))
        while pending:
            (node, _), axis = pending.pop()
            if node not in self.nodes or axes.get(node, -1) == axis:
                continue
            if axis is None or node in axes or self._axes.get(node, axis) != axis or not (cuts := _cuts(node, axis)):
                return False
            axes[node] = axis
            pending += zip(node.operands, cuts, strict=True)
        self._axes |= axes
        return True


def _mined(graph: Graph) -> Graph:
    regions = (_Region(graph, size) for size in dict.fromkeys(n.result.type.size for n in graph.nodes if _is_seed(n)))
    exits = {
        way.node: (way, region)
        for region in regions
        if not region.is_stored and any(way.axis is None for way in region.exits)
        for way in region.exits
    }

    # Exits with equally many before them on their longest paths cannot depend on each other.
    needs: dict[Node, list[Node]] = {}
    depth: dict[Node, int] = {}
    groups: defaultdict[tuple[int, _Region, Size], list[_Exit]] = defaultdict(list)
    barrier: list[Node] = []
    for node in graph.nodes:
        needs[node] = [*(value.node for value in node.operands if value.node.op is not INPUT), *barrier]
        depth[node] = max((depth[other] for other in needs[node]), default=0) + (node in exits)
        barrier = [node] if must_run(node) or node.op.binds_sizes else barrier
        if node in exits:
            way, region = exits[node]
            groups[depth[node], region, _rows(way)].append(way)
    # A single product that keeps the rows is attention itself, which has a kernel of its own.
    loops = {
        way.node: (ways, region)
        for (_, region, _), ways in groups.items()
        if len(ways) > 1 or ways[0].axis is None or ways[0].node.op is not MATMUL
        for way in ways
    }

    # Each node keeps its place, unless it has to wait for the last exit of a loop.
    time = {node: position for position, node in enumerate(graph.nodes)}
    in_depth_order = sorted(graph.nodes, key=lambda node: (depth[node], node not in exits))
    for node in in_depth_order:
        members = [way.node for way in loops[node][0]] if node in loops else [node]
        time[node] = max(time[other] for member in members for other in (member, *needs[member]))

    def rebuilt(*inputs: Tensor) -> list[Tensor]:
        tensors = dict(zip(graph.inputs, inputs, strict=True))
        for node in sorted(in_depth_order, key=time.__getitem__):
            with originating(node.origin):
                if node not in loops:
                    attrs = {name: map_attr(attr, lambda size: size, _mined) for name, attr in node.attrs.items()}
                    results = apply_all(node.op, [tensors[value] for value in node.operands], attrs)
                    tensors.update(zip(node.results, results, strict=True))
                elif node is loops[node][0][-1].node:
                    ways, region = loops[node]
                    tensors.update(zip((way.node.result for way in ways), _loop(ways, region, tensors), strict=True))
        return [tensors[value] for value in graph.outputs]

    return record(rebuilt, graph.input_types) if loops or any(map(subgraphs, graph.nodes)) else graph


def _rows(way: _Exit) -> Size:
    return next(x.type.shape[axis] for x, axis in zip(way.node.operands, way.cuts, strict=True) if axis is not None)


def _strip_height(rows: Size, size: Size) -> Size:
    if not isinstance(rows, int) or not isinstance(size, int):
        wanted = sizes.maximum(_STRIP // sizes.maximum(size // sizes.maximum(rows, 1), 1), _FEWEST_ROWS)
        return sizes.maximum(sizes.minimum(rows, wanted), 1)
    wanted = max(_STRIP * rows // size, _FEWEST_ROWS)
    # A height that divides the rows is the same in every iteration, and so is known to the kernels.
    return next((height for height in range(wanted, 2 * wanted) if rows % height == 0), min(wanted, rows))


def _loop(ways: Sequence[_Exit], region: _Region, outside: dict[Value, Tensor]) -> list[Tensor]:
    rows = _rows(ways[0])
    height = _strip_height(rows, region.size)
    count = sizes.ceil_divide(rows, height)
    summed = [way.node for way in ways if way.axis is None]
    reductions = [node.op if isinstance(node.op, Reduce) else ops.sum for node in summed]

    def step(totals: Tensors, number: Tensors) -> tuple[Tensors, Tensors]:
        start = ops.as_size(number[0] * height, "start")
        is_even = sizes.exact_quotient(rows, height) is not None
        length = height if is_even else ops.as_size(ops.minimum(ops.asarray(rows - start), height), "rows")
        strips = _Strips(region, outside, Span(start, length))
        parts = {way.node: strips.applied(way.node, way.cuts, way.axis) for way in ways}
        totals = [op.combine(parts[node], total) for op, node, total in zip(reductions, summed, totals, strict=True)]
        kept = [(parts[way.node], way.axis) for way in ways if way.axis is not None]
        return totals, [ops.pad(part, {axis: Padding(high=height - length)}) for part, axis in kept]

    types = [node.result.type for node in summed]
    first = [ops.full(t.shape, op.identity(t.dtype), t.dtype) for op, t in zip(reductions, types, strict=True)]
    totals, stacks = map(iter, ops.scan(step, first, [ops.iota(count)], count))

    def joined(stack: Tensor, axis: int) -> Tensor:
        whole = ops.reshape(ops.moveaxis(stack, 0, axis), replaced(stack.shape[1:], axis, count * height))
        return ops.strided_slice(whole, {axis: Span(0, rows)})

    return [next(totals) if way.axis is None else joined(next(stacks), way.axis) for way in ways]


class _Strips:
    """The values of one iteration. Large ones from outside the region, such as masks, are made here too."""

    def __init__(self, region: _Region, outside: dict[Value, Tensor], span: Span) -> None:
        self._region, self._outside, self._span = region, outside, span
        self._made: dict[tuple[Value, int | None], Tensor] = {}

    def applied(self, last: Node, cuts: Cuts, axis: int | None) -> Tensor:
        pending = list(zip(last.operands, cuts, strict=True))
        while pending:
            value, along = wanted = pending[-1]
            if wanted in self._made:
                pending.pop()
            elif along is None or not (own := self._own_cuts(value, along)):
                whole = self._outside[value]
                self._made[wanted] = whole if along is None else ops.strided_slice(whole, {along: self._span})
            elif missing := [pair for pair in zip(value.node.operands, own, strict=True) if pair not in self._made]:
                pending += missing
            else:
                self._made[wanted] = self._strip(value.node, own, along)
        return self._strip(last, cuts, axis)

    def _own_cuts(self, value: Value, axis: int) -> Cuts | None:
        node = value.node
        if node not in self._region.nodes:
            others = (size for other, size in enumerate(value.type.shape) if other != axis)
            is_large = not all(sizes.at_most(size, _DEEPEST) for size in others)
            if node.op is not BROADCAST and (node.op is MATMUL or not is_large):
                return None
        return _cuts(node, axis)

    def _strip(self, node: Node, cuts: Cuts, axis: int | None) -> Tensor:
        operands = [self._made[pair] for pair in zip(node.operands, cuts, strict=True)]
        with originating(node.origin):
            if axis is not None and node.op in (BROADCAST, RESHAPE):
                shape = replaced(node.result.type.shape, axis, self._span.size)
                return (ops.broadcast_to if node.op is BROADCAST else ops.reshape)(operands[0], shape)
            return apply(node.op, *operands, **node.attrs)
