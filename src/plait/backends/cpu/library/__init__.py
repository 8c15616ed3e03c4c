"""A graph as an object file with a C interface: the JIT's kernels and driver, behind entry points of its own."""

from collections.abc import Mapping
from typing import NamedTuple

from plait.backends.cpu.building import plan_of
from plait.backends.cpu.image import Options
from plait.backends.cpu.library.context import Context
from plait.backends.cpu.library.descriptions import write_descriptions
from plait.backends.cpu.library.header import header
from plait.backends.cpu.library.interface import Interface
from plait.backends.cpu.library.weights import Pieces, Weights
from plait.errors import UnsupportedError
from plait.ir.dtypes import Array
from plait.ir.graph import Graph, subgraphs
from plait.kernel import jit
from plait.kernel.function import Module


class Library(NamedTuple):
    header: str
    object: Pieces
    #: Empty without a side file.
    weights: Pieces


def library(
    graph: Graph, constants: Mapping[int, Array], options: Options, interface: Interface, *, embed: bool
) -> Library:
    """The graph must be one that `require_native` accepts."""
    plan, module = (
        plan_of(graph, constants, options, options.threads),
        Module(options.target, public=f"{interface.name}_"),
    )
    weights = Weights(plan.constants, embed=embed)
    Context(module, plan, options.threads, weights)
    write_descriptions(module, plan, interface)
    return Library(header(plan, options, interface, embed=embed), *weights.files(jit.machine_code(module)))


def require_native(graph: Graph) -> None:
    for node in graph.nodes:
        if node.op.calls_python:
            raise UnsupportedError(f"the operator {node.origin} runs as Python, so it cannot be part of a C library.")
        for inner in subgraphs(node):
            require_native(inner)
