"""`plait.debug.inspect`: the nodes of a model at one stage of compiling, and what they cost."""

from __future__ import annotations

import html
from collections import Counter
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from plait import passes
from plait.errors import ArgumentError, DTypeError, Error, UnsupportedError
from plait.formats.source.cutting import require_pins
from plait.formats.source.importer import every_graph, is_weight
from plait.inspection import abilities, drawing
from plait.inspection.costs import Cost
from plait.inspection.page import page
from plait.inspection.profiling import Profile
from plait.inspection.rows import Listing, Row, cost_to_dict, peak_bytes, sized, type_to_dict
from plait.inspection.subjects import Subject, subject_of
from plait.inspection.surveying import Survey
from plait.inspection.text import counted, first_of, plain, quantity
from plait.ir import dtypes
from plait.ir.dtypes import Array
from plait.ir.graph import Graph, TensorType, quoted
from plait.ir.sizes import Size, Symbol, in_order, symbols_in
from plait.model.model import Model, definition_of
from plait.model.variants import Variant
from plait.text import table

STAGES = ("loaded", "simplified", "fused")
# The sizes of a strided network make formulas of thousands of characters.
_LONGEST_CELL, _LONGEST_FORMULA = 44, 600
# Past this, a still picture is too tall to be of use in a notebook.
_MOST_NODES_PICTURED = 100


def inspect(
    subject: Any, /, *examples: Any, sizes: Mapping[str, int] | None = None, stage: str = "loaded"
) -> Inspection:
    """Looks inside a Model, anything that `plait.load` takes, a Tensor, or a function with example arguments.

    `sizes` gives free sizes by label. `stage` is "loaded", "simplified" or "fused". A file that plait cannot load
    is shown as far as it can be.

    Of the costs, "products" counts matrix products and convolutions, at two operations a multiply-add, and "arithmetic"
    all operations, at one for an element-wise function. "traffic" is the bytes read and written, where a gather or a
    slice reads only what it returns. "peak memory" is the most bytes live at once outside branches and loops, and as a
    formula is an upper bound. Totals take the dearer branch, every iteration of a scan, and one of a while loop. Nodes
    that share a name are told apart as `name (2)`, and one that was folded away is in no row.
    """
    if stage not in STAGES:
        raise ArgumentError(f"the stage must be one of {', '.join(STAGES)}, but got {quoted(str(stage))}.")
    if not isinstance(sizes, Mapping | None):
        raise DTypeError(f"sizes must be a dict from label to size, but got a {type(sizes).__name__}.")
    return Inspection(subject_of(subject, examples), dict(sizes or {}), stage)


class Inspection:
    """What `inspect` returns. It prints as a table, and shows as a picture in Jupyter."""

    inputs: dict[str, Any]
    outputs: dict[str, Any]
    nodes: list[Row]
    cost: Cost

    def __init__(self, subject: Subject, sizes: dict[str, int], stage: str) -> None:
        self._subject, self._sizes, self.stage = subject, sizes, stage
        require_pins(sizes, [symbol.name for symbol in _symbols(subject.inputs)])
        values = self._values(subject.inputs)
        self.inputs = {name: sized(port, values) for name, port in subject.inputs.items()}
        self.outputs = {name: sized(port, values) for name, port in subject.outputs.items()}
        #: The tensor that each output is, and its type.
        self._ends: dict[str, tuple[str, Any]]
        self._is_whole = True
        if stage == "loaded" and subject.source:
            stated = {name: sized(port, self._values(subject.stated)) for name, port in subject.stated.items()}
            types = {name: port for name, port in (stated | self.inputs).items() if isinstance(port, TensorType)}
            survey = Survey(subject.source, types, {})
            (self.nodes, self.cost), self._is_whole = survey.rows(), survey.is_whole
            made = {name: type for row in self.nodes if not row.within for name, type in row.outputs.items() if type}
            self.outputs = {name: made.get(name, port) for name, port in self.outputs.items()}
            self._ends = {name: (name, port) for name, port in self.outputs.items()}
        else:
            self._list_graph()

    def _values(self, ports: Mapping[str, Any]) -> dict[Symbol, Size]:
        return {symbol: int(self._sizes[symbol.name]) for symbol in _symbols(ports) if symbol.name in self._sizes}

    def _list_graph(self) -> None:
        """Sizes are given their values last, since it is the graph with symbols that a model compiles."""
        if isinstance(model := self._subject.model, Error):
            raise model
        variant = self._variant(model)
        graph, names = variant.graph, list(self.inputs)
        if self.stage == "loaded":
            known = {weight: name for name, weight in model.variables().items()}
            names += [known.get(weight, "weight") for weight in variant.weights]
        else:
            constants = variant.program().weights
            graph = passes.simplify(graph, constants) if self.stage == "simplified" else _fused(graph, constants)
        listing = Listing(graph, names, list(self.outputs), fused=self.stage == "fused")
        values = self._values(dict(zip(names, graph.input_types, strict=True)))
        self.nodes = [row.at(values) for row in listing.rows.values()]
        self.cost = listing.cost.at(values)
        self._ends = {name: (tensor, sized(type, values)) for name, (tensor, type) in listing.outputs.items()}

    def _variant(self, model: Model) -> Variant:
        types = list(self.inputs.values())
        variants = definition_of(model).variants
        if variants.general is None and all(isinstance(type, TensorType) for type in types):
            return variants.find(types, [lambda: None] * len(types))
        return variants.for_all_inputs()

    @cached_property
    def parameters(self) -> dict[str, TensorType]:
        """The types of the weights, quantised ones included."""
        if (source := self._subject.source) is None:
            assert isinstance(self._subject.model, Model)
            return {name: variable.value.type for name, variable in self._subject.model.variables().items()}
        return {
            name: TensorType(item.array.dtype, item.array.shape)
            for graph in every_graph(source)
            for name, item in graph.initializers.items()
            if is_weight(item) or (item.array.ndim and item.array.dtype in (dtypes.int8, dtypes.uint8))
        }

    @cached_property
    def obstacles(self) -> dict[str, str | None]:
        """For each thing that a model may do, None if it does, and otherwise what stops it."""
        if isinstance(model := self._subject.model, Error):
            return {"loads": " ".join(str(model).split())}
        return {"loads": None} | abilities.obstacles(model, [symbol.name for symbol in _symbols(model.inputs)])

    @property
    def _parameter_count(self) -> Size:
        return sum(type.size for type in self.parameters.values())

    @property
    def _parameter_bytes(self) -> Size:
        return sum(type.nbytes for type in self.parameters.values())

    @cached_property
    def _peak_bytes(self) -> Size:
        return peak_bytes(self.nodes, {tensor for tensor, _ in self._ends.values()})

    def to_dict(self) -> dict[str, Any]:
        """Everything, as JSON holds it. A size is a number, or a formula as a string."""
        return {
            "stage": self.stage,
            "inputs": {name: type_to_dict(port) for name, port in self.inputs.items()},
            "outputs": {name: type_to_dict(port) for name, port in self.outputs.items()},
            "parameters": {
                "count": self._parameter_count,
                "bytes": self._parameter_bytes,
                "tensors": {name: type_to_dict(type) for name, type in self.parameters.items()},
            },
            "cost": {**cost_to_dict(self.cost), "peak_bytes": plain(self._peak_bytes), "complete": self._is_whole},
            "obstacles": self.obstacles,
            "nodes": [row.to_dict() for row in self.nodes],
        }

    def to_dot(self) -> str:
        """The graph in Graphviz's language."""
        return drawing.dot(self._drawing())

    def to_html(self, profile: Profile | None = None, *, title: str = "model") -> str:
        """A page that needs no other file. Nodes are coloured by their time in `profile`, or else by arithmetic."""
        if not isinstance(profile, Profile | None):
            raise DTypeError(f"to_html takes what plait.debug.profile returns, but got a {type(profile).__name__}.")
        headline = [("nodes", f"{len(self.nodes):,}"), ("parameters", quantity(self._parameter_count))]
        if isinstance(self.cost.operations, int) and self._is_whole:
            headline.append(("arithmetic", quantity(self.cost.operations, "FLOP")))
        return page(title, self.stage, headline, self._facts(), self._drawing(), profile)

    def _drawing(self) -> drawing.Drawing:
        return drawing.connected(self.inputs, self.nodes, self._ends)

    def _repr_mimebundle_(self, include: object = None, exclude: object = None) -> dict[str, str]:
        try:
            if len(self.nodes) <= _MOST_NODES_PICTURED:
                return {"image/svg+xml": drawing.rendered(self.to_dot(), "svg")}
            attributes = 'sandbox="allow-scripts" style="width: 100%; height: 640px; border: 0"'
            return {"text/html": f'<iframe {attributes} srcdoc="{html.escape(self.to_html())}"></iframe>'}
        except UnsupportedError as error:
            return {"text/plain": f"{self}\n\nThere is no picture, since {error}"}

    def __repr__(self) -> str:
        return f"Inspection({counted(len(self.nodes), 'node')}, {self.stage})"

    def __str__(self) -> str:
        as_filed = self.stage == "loaded" and self._subject.source is not None
        lines = [["node", "operator", "result", "FLOP", "bytes", "" if as_filed else "covers"]]
        for row in self.nodes:
            figures = ["?", "?"] if row.cost is None else [_cell(row.cost.operations), _cell(row.cost.traffic)]
            note = row.problem or ("" if as_filed else ", ".join(row.covers))
            lines.append(["  " * len(row.within) + row.name, row.op, _cut(row.result), *figures, note])
        return "\n".join([*table(lines, right=(3, 4)), "", self.summary()])

    def summary(self) -> str:
        """What is printed below the table of nodes."""
        return "\n".join(table(self._facts()))

    def _facts(self) -> list[tuple[str, str]]:
        kinds, count, nbytes = Counter(row.op for row in self.nodes), self._parameter_count, self._parameter_bytes
        least = "" if self._is_whole else "at least "
        commonest = first_of([", ".join(f"{n} {op}" for op, n in kinds.most_common(6)), *list(kinds)[6:]])
        return [
            *(("input", f"{name}: {port}") for name, port in self.inputs.items()),
            *(("output", f"{name}: {_cut(str(port), _LONGEST_FORMULA)}") for name, port in self.outputs.items()),
            ("nodes", f"{len(self.nodes):,} ({commonest})" if self.nodes else "0"),
            ("parameters", f"{quantity(count)} in {counted(len(self.parameters), 'tensor')}, {quantity(nbytes, 'B')}"),
            ("products", least + _formula(self.cost.products, "FLOP")),
            ("arithmetic", least + _formula(self.cost.operations, "FLOP")),
            ("traffic", least + _formula(self.cost.traffic, "B")),
            ("peak memory", _formula(self._peak_bytes, "B")),
            *((name, "yes" if why is None else f"no: {why}") for name, why in self.obstacles.items()),
        ]


def _fused(graph: Graph, constants: Mapping[int, Array]) -> Graph:
    from plait.backends.cpu.building import lower  # Importing LLVM is slow, so only this pays for it.
    from plait.kernel.target import host

    return lower(graph, constants, host())


def _symbols(ports: Mapping[str, Any]) -> list[Symbol]:
    return in_order(symbols_in(size for port in ports.values() for size in getattr(port, "shape", None) or ()))


def _cut(text: str, length: int = _LONGEST_CELL) -> str:
    return text if len(text) <= length else text[: length - 3] + "..."


def _cell(amount: Size) -> str:
    return _cut(quantity(amount)) if amount != 0 else ""


def _formula(amount: Size, unit: str) -> str:
    if len(text := quantity(amount, unit)) <= _LONGEST_FORMULA:
        return text
    return f"a formula of {len(text):,} characters; give the sizes, or see the JSON"
