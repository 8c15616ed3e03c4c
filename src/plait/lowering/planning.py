"""The plan of a run: stages of steps, and where each value lives.

A run keeps its addresses and sizes in a frame of words. A stage is the stretch of steps up to where a symbol
is bound from data. On entering one, a run makes its checks and lays its slots out in one block of the arena;
values that are never alive together share a slot.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from plait.ir import sizes
from plait.ir.dtypes import Array
from plait.ir.graph import Graph, Node, Value, bare_symbols, subgraphs
from plait.ir.sizes import Size, Symbol
from plait.lowering.fusion import owner
from plait.ops.checks import CHECK
from plait.ops.control import COND
from plait.ops.nesting import HoldsGraphs
from plait.ops.shapes import RESHAPE
from plait.ops.sources import CONSTANT

# When sizes have to be weighed against each other before they are known, each symbol counts as this.
_TYPICAL_SIZE = 96


def typical(size: Size) -> int:
    value = sizes.substitute(size, dict.fromkeys(sizes.symbols_in([size]), _TYPICAL_SIZE))
    assert isinstance(value, int)
    return value


@dataclass(eq=False)
class Slot:
    """Room for the largest of several values. Its address is in the frame at `word`."""

    word: int
    #: The symbols that are bound when it is laid out.
    bound: frozenset[Symbol]
    needs: dict[Size, None] = field(default_factory=dict)
    typical_bytes: int = 0


class Body(NamedTuple):
    """A graph that a node holds, with the words that hold the addresses of its inputs and outputs."""

    stages: list[Stage]
    inputs: list[int]
    outputs: list[int]


class Step(NamedTuple):
    node: Node
    #: The words that hold the addresses of the node's operands and results.
    operands: list[int]
    results: list[int]
    bodies: list[Body]
    #: For a loop, a second buffer for each carried value: a turn reads from one and writes to the other.
    spares: list[int]


@dataclass
class Stage:
    bound: frozenset[Symbol]
    checks: list[Node] = field(default_factory=list)
    slots: list[Slot] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)


class Plan:
    """The plan of a fused graph. Without `share`, every value has a slot to itself.

    The frame starts with `reserved` words. Then come the words that a caller fills for each run: the
    addresses of the inputs and of the `provided` outputs, and the values of the `given` symbols.
    """

    def __init__(self, graph: Graph, reserved: int, *, share: bool = True) -> None:
        self.graph, self.words, self._share = graph, reserved, share
        self.given = bare_symbols(graph.input_types)
        #: The outputs whose sizes follow from those of the inputs. The others are left in the arena.
        self.provided = [i for i, value in enumerate(graph.outputs) if _follows_from(value, self.given)]
        inputs = [self.new_words() for _ in graph.inputs]
        provided = {position: self.new_words() for position in self.provided}
        self.symbols = {symbol: self.new_words() for symbol in self.given}
        self.outputs = [provided.get(position) or self.new_words() for position in range(len(graph.outputs))]
        self.constants: dict[int, Array] = {}
        self.stages = self._stages(graph, inputs, self.outputs, set(provided.values()), frozenset(self.given))

    def new_words(self, count: int = 1) -> int:
        """Adds words to the frame, and returns the first."""
        self.words += count
        return self.words - count

    def forget_graph(self) -> None:
        """Keeps only the layout of the frame, so that the arrays which folding made can be freed."""
        del self.graph, self.stages, self.constants

    def _stages(
        self,
        graph: Graph,
        inputs: Iterable[int],
        outputs: Iterable[int],
        placed: set[int],
        bound: frozenset[Symbol],
    ) -> list[Stage]:
        """`placed` are the words among `outputs` that already point to memory."""
        words = dict(zip(graph.inputs, inputs, strict=True))
        destined = dict(zip(map(owner, graph.outputs), outputs, strict=True))
        last_use = {owner(value): node for node in graph.nodes for value in node.operands}
        stages = [Stage(bound)]
        held: dict[Value, Slot] = {}
        free: list[Slot] = []
        for node in graph.nodes:
            if node.op is CHECK:
                needed = sizes.symbols_in([node.attrs["margin"]])
                next(stage for stage in stages if needed <= stage.bound).checks.append(node)
            elif node.op is CONSTANT:
                words[node.result] = self.new_words()
                self.constants[words[node.result]] = node.attrs["payload"].array
            elif node.op is not RESHAPE:
                stage, ready = stages[-1], set()
                for value in node.results:
                    if not _follows_from(value, stage.bound) and destined.get(value) not in placed:
                        words[value] = destined.get(value) or self.new_words()
                        continue
                    if value not in destined:
                        held[value] = self._slot(value, stage, free)
                    elif destined[value] not in placed:
                        self._slot(value, stage, [], destined[value])
                    words[value] = held[value].word if value in held else destined[value]
                    ready.add(words[value])
                operands, results = [words[owner(v)] for v in node.operands], [words[v] for v in node.results]
                spares = [
                    self._slot(value, stage, free) for value in node.results[: node.attrs.get("carried", 0)]
                ]
                bodies = self._bodies(node, operands, results, ready, stage.bound)
                stage.steps.append(Step(node, operands, results, bodies, [slot.word for slot in spares]))
                free.extend(spares if self._share else ())
                for value in (*map(owner, node.operands), *node.results):
                    if last_use.get(value, node) is node and value in held and self._share:
                        free.append(held.pop(value))
                if node.op.binds_sizes and (fresh := bare_symbols(node.types).keys() - stage.bound):
                    self.symbols.update({symbol: self.new_words() for symbol in sizes.in_order(fresh)})
                    stages.append(Stage(stage.bound | fresh))
        return stages

    def _bodies(
        self, node: Node, operands: list[int], results: list[int], placed: set[int], bound: frozenset[Symbol]
    ) -> list[Body]:
        """A branch writes the node's results itself. A loop points its body's words somewhere new each turn."""
        if not isinstance(node.op, HoldsGraphs):
            return []
        captured, bodies = operands[node.op.own_operands(node.attrs) :], []
        for graph in subgraphs(node):
            inputs = [*(self.new_words() for _ in graph.inputs[len(captured) :]), *captured]
            outputs = results if node.op is COND else [self.new_words() for _ in results]
            stages = self._stages(graph, inputs, outputs, placed if node.op is COND else set(outputs), bound)
            bodies.append(Body(stages, inputs, outputs))
        return bodies

    def _slot(self, value: Value, stage: Stage, free: list[Slot], word: int | None = None) -> Slot:
        need = typical(value.type.nbytes)
        usable = [slot for slot in reversed(free) if _follows_from(value, slot.bound)]
        # The slot freed last is the likeliest to be in the cache; but one far too big is better kept.
        snug = (slot for slot in usable if need <= slot.typical_bytes <= 4 * need)
        slot = next(snug, None) or min(usable, key=lambda slot: abs(slot.typical_bytes - need), default=None)
        if slot is None:
            slot = Slot(word or self.new_words(), stage.bound)
            stage.slots.append(slot)
        else:
            free.remove(slot)
        slot.needs[value.type.nbytes] = None
        slot.typical_bytes = max(slot.typical_bytes, need)
        return slot


def _follows_from(value: Value, bound: Mapping[Symbol, object] | frozenset[Symbol]) -> bool:
    return sizes.symbols_in(value.type.shape).issubset(bound)
