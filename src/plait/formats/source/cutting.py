"""A part of a model, between named tensors, and a model with some of its free sizes pinned."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches
from numbers import Integral

from plait.errors import ArgumentError
from plait.formats.source.graph import Declaration, SourceGraph, SourceNode
from plait.formats.source.importer import every_graph
from plait.ir.graph import quoted
from plait.ops.checks import GREATEST_SIZE


def require_tensors(source: SourceGraph, names: Iterable[str]) -> None:
    known = _defined(source)
    for name in names:
        if name not in known:
            made = [output for node in source.nodes if node.name == name for output in node.outputs if output]
            close = " or ".join(map(quoted, made or get_close_matches(name, known, 3)))
            hint = f"\n  Is it {close}?" if close else ""
            raise ArgumentError(f"the model's main graph has no tensor {quoted(name)}.{hint}")


def cut(source: SourceGraph, inputs: Sequence[Declaration], outputs: Sequence[Declaration]) -> SourceGraph:
    """What leads from `inputs` to `outputs`. Any of the model's own inputs that it needs too come last."""
    given = {item.name for item in inputs}
    needed = {item.name for item in outputs} - given
    nodes = []
    for node in reversed(source.nodes):
        if not needed.isdisjoint(node.outputs):
            nodes.append(replace(node, outputs=tuple("" if name in given else name for name in node.outputs)))
            needed |= used_by(node) - given
    return replace(
        source,
        inputs=(*inputs, *(item for item in source.inputs if item.name in needed)),
        outputs=tuple(outputs),
        initializers={name: item for name, item in source.initializers.items() if name in needed},
        nodes=tuple(reversed(nodes)),
    )


def with_branch(source: SourceGraph, node: SourceNode, branch: SourceGraph) -> SourceGraph:
    """The graph with a branch's nodes in the place of its If, unless a name in the branch is taken outside it."""
    inside = set().union(*map(_defined, every_graph(branch)))
    beside = (
        g for other in source.nodes if other is not node for g in other.attrs.values() if isinstance(g, SourceGraph)
    )
    if not inside.isdisjoint(_defined(source).union(*(_defined(inner) for g in beside for inner in every_graph(g)))):
        return source
    copies = (
        replace(node, op_type="Identity", inputs=(item.name,), outputs=(name,), attrs={})
        for item, name in zip(branch.outputs, node.outputs, strict=False)
        if name
    )
    position = source.nodes.index(node)
    nodes = (*source.nodes[:position], *branch.nodes, *copies, *source.nodes[position + 1 :])
    return replace(source, initializers={**source.initializers, **branch.initializers}, nodes=nodes)


def _defined(graph: SourceGraph) -> set[str]:
    made = (name for node in graph.nodes for name in node.outputs if name)
    return {*(item.name for item in graph.inputs), *graph.initializers, *made}


def used_by(node: SourceNode) -> set[str]:
    """The node's inputs, and what its subgraphs take from outside."""
    names = set(filter(None, node.inputs))
    for graph in node.attrs.values():
        if isinstance(graph, SourceGraph):
            names |= {item.name for item in graph.outputs}.union(*map(used_by, graph.nodes)) - _defined(graph)
    return names


def redeclared(source: SourceGraph, declarations: Mapping[str, Declaration]) -> SourceGraph:
    return replace(source, inputs=tuple(declarations.get(item.name, item) for item in source.inputs))


def require_inputs(names: Iterable[str], inputs: Iterable[Declaration]) -> None:
    known = dict.fromkeys(item.name for item in inputs)
    for name in names:
        if name not in known:
            have = ", ".join(map(quoted, known)) or "none"
            raise ArgumentError(f"the model has no input {quoted(str(name))} to give a type. It has {have}.")


def labels_in(inputs: Iterable[Declaration]) -> list[str]:
    return [item.label(axis) for item in inputs for axis, n in enumerate(item.shape or ()) if not isinstance(n, int)]


def require_pins(pins: Mapping[str, int], labels: Collection[str]) -> None:
    for label, size in pins.items():
        if label not in labels:
            known = ", ".join(map(quoted, dict.fromkeys(labels))) or "none"
            raise ArgumentError(f"the model's inputs have no free size {quoted(str(label))}. They have {known}.")
        if not isinstance(size, Integral) or not 0 <= int(size) <= GREATEST_SIZE:
            raise ArgumentError(f"the size {quoted(label)} must be a whole number from 0 to 2**48, but got {size!r}.")


def pinned(source: SourceGraph, pins: Mapping[str, int]) -> SourceGraph:
    """The model with the sizes of those labels fixed."""

    def pin(item: Declaration) -> Declaration:
        if item.shape is None:
            return item
        shape = (
            n if isinstance(n, int) or (label := item.label(axis)) not in pins else int(pins[label])
            for axis, n in enumerate(item.shape)
        )
        return replace(item, shape=tuple(shape))

    return replace(source, inputs=tuple(map(pin, source.inputs)), outputs=tuple(map(pin, source.outputs)))


def computable(source: SourceGraph, given: Collection[str]) -> SourceGraph:
    """The nodes and outputs that need no inputs but those `given`."""
    missing, nodes = {item.name for item in source.inputs if item.name not in given}, []
    for node in source.nodes:
        if missing.isdisjoint(used_by(node)):
            nodes.append(node)
        else:
            missing.update(node.outputs)
    inputs, outputs = (tuple(x for x in side if x.name not in missing) for side in (source.inputs, source.outputs))
    return replace(source, inputs=inputs, outputs=outputs, nodes=tuple(nodes))
