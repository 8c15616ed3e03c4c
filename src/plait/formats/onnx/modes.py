"""The two modes of a file's Dropout and BatchNormalization nodes, as rewrites of the file.

A graph has no state. So the training form takes a seed as one more input, and returns the new running statistics as
more outputs, and the model does the assigning.
"""

from __future__ import annotations

import itertools
from collections import ChainMap, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence, Set
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from plait import ops
from plait.errors import UnsupportedError
from plait.formats.onnx.operators.normalization import learning_batch_normalization
from plait.formats.onnx.operators.random import active_dropout
from plait.formats.source.converters import is_registered
from plait.formats.source.graph import Declaration, Initializer, SourceGraph, SourceNode
from plait.formats.source.importer import every_graph, is_weight
from plait.ir import dtypes
from plait.ir.dtypes import Array
from plait.ir.graph import Origin

DROPOUT, BATCH_NORM = "Dropout", "BatchNormalization"
#: The inputs of BatchNormalization after the data, by PyTorch's names.
_ROLES = {1: "weight", 2: "bias", 3: "running_mean", 4: "running_var"}
_STATISTICS = (3, 4)

#: The stored tensor behind each name that is one, or is a copy or a cast of one.
_Stored: TypeAlias = ChainMap[str, Initializer | None]
#: Gives what stands for a node: other nodes, or stored tensors.
_Rule: TypeAlias = Callable[[SourceNode, _Stored], Sequence[SourceNode | Initializer]]


def _is(node: SourceNode, *op_types: str) -> bool:
    return not node.domain and node.op_type in op_types and not is_registered(node)


def kinds_in(source: SourceGraph) -> set[str]:
    """Which of the two operators the file holds."""
    return {node.op_type for graph in every_graph(source) for node in graph.nodes if _is(node, DROPOUT, BATCH_NORM)}


def _scope_of(graph: SourceGraph, outer: _Stored) -> _Stored:
    scope = outer.new_child({**dict.fromkeys(item.name for item in graph.inputs), **graph.initializers})
    for node in graph.nodes:
        scope.update(dict.fromkeys(node.outputs, scope[node.inputs[0]] if _is(node, "Identity", "Cast") else None))
    return scope


def _scoped(graph: SourceGraph, outer: _Stored) -> Iterator[tuple[SourceGraph, _Stored]]:
    yield graph, (scope := _scope_of(graph, outer))
    for node in graph.nodes:
        for subgraph in node.subgraphs.values():
            yield from _scoped(subgraph, scope)


def _rewritten(graph: SourceGraph, rule: _Rule, outer: _Stored) -> SourceGraph:
    scope, nodes, initializers = _scope_of(graph, outer), [], dict(graph.initializers)
    for node in graph.nodes:
        subgraphs = {name: _rewritten(subgraph, rule, scope) for name, subgraph in node.subgraphs.items()}
        for item in rule(replace(node, attrs={**node.attrs, **subgraphs}), scope):
            if isinstance(item, Initializer):
                initializers[item.name] = item
            else:
                nodes.append(item)
    return replace(graph, initializers=initializers, nodes=tuple(nodes))


def _names_read(source: SourceGraph) -> set[str]:
    graphs = list(every_graph(source))
    inputs = {name for graph in graphs for node in graph.nodes for name in node.inputs}
    return inputs | {item.name for graph in graphs for item in graph.outputs}


def _without_orphans(graph: SourceGraph, orphans: Set[str]) -> SourceGraph:
    def pruned(node: SourceNode) -> SourceNode:
        subgraphs = {name: _without_orphans(subgraph, orphans) for name, subgraph in node.subgraphs.items()}
        return replace(node, attrs={**node.attrs, **subgraphs})

    kept = {name: item for name, item in graph.initializers.items() if name not in orphans}
    return replace(graph, initializers=kept, nodes=tuple(map(pruned, graph.nodes)))


def inference_form(source: SourceGraph, arrays: Mapping[Initializer, Array]) -> SourceGraph:
    """The file in eval mode, whichever it was exported in, and with running statistics that are each one layer's.

    `arrays` has the present value of each weight.
    """
    read = _names_read(source)

    def evaluating(node: SourceNode, _: _Stored) -> list[SourceNode]:
        if not _is(node, DROPOUT, BATCH_NORM):
            return [node]
        attrs = {name: attr for name, attr in node.attrs.items() if name != "training_mode"}
        attrs |= {"is_test": 1} if node.opset < 7 else {}
        if node.op_type == DROPOUT:
            return [replace(node, inputs=tuple(filter(None, node.inputs[:2])), attrs=attrs)]
        # The statistics that a training node returns are now the ones that it was given.
        copies = [
            SourceNode(f"{node.name}/{name}", "", "Identity", node.opset, (given,), (name,), {})
            for name, given in zip(node.outputs[1:], node.inputs[3:] * 2, strict=False)
            if name and name in read
        ]
        return [replace(node, outputs=node.outputs[:1], attrs=attrs), *copies]

    result = _untied(_rewritten(source, evaluating, ChainMap()), arrays)
    return _without_orphans(result, read - _names_read(result))


def _shared_statistics(source: SourceGraph) -> set[Initializer]:
    """The running statistics that serve as something else too. A layer that is called twice is one reader."""
    readers: defaultdict[Initializer | None, set[Hashable]] = defaultdict(set)
    statistics = set()
    for graph, scope in _scoped(source, ChainMap()):
        for node in (node for node in graph.nodes if not _is(node, "Identity", "Cast")):
            stored = [scope.get(name) for name in node.inputs]
            layer = tuple(stored[1:]) if _is(node, BATCH_NORM) else node
            for position, item in enumerate(stored):
                readers[item].add((layer, position))
            if _is(node, BATCH_NORM):
                statistics |= {stored[position] for position in _STATISTICS}
    return {item for item in statistics if item and is_weight(item) and len(readers[item]) > 1}


def _untied(source: SourceGraph, arrays: Mapping[Initializer, Array]) -> SourceGraph:
    """Exporters store equal tensors once, and the variance of a new layer equals its scale."""
    shared = _shared_statistics(source)
    taken = {name for _, scope in _scoped(source, ChainMap()) for name in scope.maps[0]}

    def copy(item: Initializer, name: str) -> Initializer:
        return Initializer(name, arrays.get(item, item.array))

    def without_aliases(node: SourceNode, scope: _Stored) -> list[SourceNode | Initializer]:
        """An Identity node has kept the name of each tensor that was dropped."""
        item = scope[node.inputs[0]] if _is(node, "Identity") else None
        return [copy(item, node.outputs[0]) if item in shared and item.name == node.inputs[0] else node]

    def with_own_tensors(node: SourceNode, scope: _Stored) -> list[SourceNode | Initializer]:
        inputs, copies = list(node.inputs), []
        for position, role in _ROLES.items() if _is(node, BATCH_NORM) else ():
            if (item := scope[inputs[position]]) in shared and item.name == inputs[position]:
                inputs[position] = f"{node.name}.{role}"
                while inputs[position] in taken:
                    inputs[position] += "'"
                copies.append(copy(item, inputs[position]))
        return [*copies, replace(node, inputs=tuple(inputs))]

    source = _rewritten(source, without_aliases, ChainMap())
    shared = _shared_statistics(source)
    return _rewritten(source, with_own_tensors, ChainMap())


class TrainingForm(NamedTuple):
    #: After the file's inputs it takes a seed, if it `draws`. After its outputs come the new `statistics`.
    graph: SourceGraph
    statistics: tuple[Initializer, ...]
    draws: bool


def training_form(source: SourceGraph, kinds: Set[str]) -> TrainingForm:
    """From the inference form, with the nodes of those `kinds` active."""
    threader = _Threader(source, kinds)
    statistics = threader.moved_in([source], ChainMap())
    first = {item: threader.new_name() for item in statistics}
    graph, last = threader.threaded(source, ChainMap(), first)
    seed = [Declaration(threader.seed, dtypes.int64, ())] * (DROPOUT in kinds)
    graph = replace(
        graph,
        inputs=(*graph.inputs, *seed),
        outputs=(*graph.outputs, *(_declared(item, last[item]) for item in statistics)),
        initializers={**graph.initializers, **{name: item for item, name in first.items()}},
    )
    return TrainingForm(graph, tuple(statistics), bool(seed))


def _declared(item: Initializer, name: str) -> Declaration:
    return Declaration(name, item.array.dtype, item.array.shape)


#: The name of each running statistic's latest value.
_State: TypeAlias = dict[Initializer, str]


class _Threader:
    """Hands the running statistics from each node that moves them to the next, through branches and loops too."""

    def __init__(self, source: SourceGraph, kinds: Set[str]) -> None:
        self._kinds, self._shared = kinds, _shared_statistics(source)
        taken = {name for _, scope in _scoped(source, ChainMap()) for name in scope.maps[0]}
        self._names = (name for i in itertools.count() if (name := f"training_{i}") not in taken)
        self.seed = self.new_name()

    def new_name(self) -> str:
        return next(self._names)

    def moved_in(self, graphs: Sequence[SourceGraph], outer: _Stored) -> list[Initializer]:
        found = (
            item
            for top in graphs
            for graph, scope in _scoped(top, outer)
            for node in graph.nodes
            if node.op_type == BATCH_NORM and _is(node, *self._kinds)
            for item in self._statistics_of(node, scope)
        )
        return list(dict.fromkeys(found))

    def _statistics_of(self, node: SourceNode, scope: _Stored) -> list[Initializer]:
        stored = (scope[node.inputs[position]] for position in _STATISTICS)
        own = [item for item in stored if item and is_weight(item) and item not in self._shared]
        if len(own) < len(_STATISTICS):
            raise _refusal(node, "a mean and a variance that the file stores for it alone")
        return own

    def threaded(self, graph: SourceGraph, outer: _Stored, first: _State) -> tuple[SourceGraph, _State]:
        scope, state, nodes = _scope_of(graph, outer), dict(first), []
        for node in graph.nodes:
            if node.subgraphs:
                node = self._control(node, scope, state)
            elif _is(node, *self._kinds):
                node = self._dropout(node) if node.op_type == DROPOUT else self._batch_norm(node, scope, state)
            nodes.append(node)
        return replace(graph, nodes=tuple(nodes)), state

    def _dropout(self, node: SourceNode) -> SourceNode:
        attrs = {name: attr for name, attr in node.attrs.items() if name == "ratio"}
        return replace(node, inputs=(self.seed, *node.inputs), attrs=attrs, converter=active_dropout)

    def _batch_norm(self, node: SourceNode, scope: _Stored, state: _State) -> SourceNode:
        statistics = self._statistics_of(node, scope)
        inputs = (*node.inputs[:3], *(state[item] for item in statistics))
        outputs = (*node.outputs, *self._advanced(statistics, state))
        attrs = {name: attr for name, attr in node.attrs.items() if name != "is_test"}
        return replace(node, inputs=inputs, outputs=outputs, attrs=attrs, converter=learning_batch_normalization)

    def _advanced(self, statistics: Sequence[Initializer], state: _State) -> list[str]:
        state.update({item: self.new_name() for item in statistics})
        return [state[item] for item in statistics]

    def _control(self, node: SourceNode, scope: _Stored, state: _State) -> SourceNode:
        """The statistics become the first results of a branch, or the first values that a loop carries."""
        moved = self.moved_in(list(node.subgraphs.values()), scope)
        is_loop = _is(node, "Loop") or (_is(node, "Scan") and node.opset > 8)
        if moved and not (is_loop or _is(node, "If")):
            raise _refusal(node, "no BatchNormalization in its body")
        # A Loop takes a count and a condition before what it carries, and its body returns a condition first.
        inputs_before, outputs_before = (2, 1) if node.op_type == "Loop" else (0, 0)
        carried, attrs = moved if is_loop else [], dict(node.attrs)
        for name, subgraph in node.subgraphs.items():
            first = dict(state)
            taken = map(_declared, carried, self._advanced(carried, first))
            body, last = self.threaded(subgraph, scope, first)
            returned = (_declared(item, last[item]) for item in moved)
            inputs = (*body.inputs[:inputs_before], *taken, *body.inputs[inputs_before:])
            outputs = (*body.outputs[:outputs_before], *returned, *body.outputs[outputs_before:])
            attrs[name] = replace(body, inputs=inputs, outputs=outputs)
        given = (*node.inputs[:inputs_before], *(state[item] for item in carried), *node.inputs[inputs_before:])
        return replace(node, inputs=given, outputs=(*self._advanced(moved, state), *node.outputs), attrs=attrs)


def _refusal(node: SourceNode, need: str) -> Exception:
    got = "another case. Pass batch_norm=False to keep all statistics fixed"
    return ops.Complaint(node.op_type, f"{need}, to train", (got,), UnsupportedError).error(Origin(node.name))
