"""A graph as an object file with a C interface: the JIT's kernels and driver, behind entry points of its own."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from plait.backends.cpu.building import gathered, plan_of
from plait.backends.cpu.image import Options
from plait.backends.cpu.library import elf
from plait.backends.cpu.library.entries import WEIGHTS_SECTION, Entries
from plait.backends.cpu.library.header import header
from plait.backends.cpu.library.interface import Interface, Weights
from plait.errors import UnsupportedError
from plait.ir.dtypes import Array
from plait.ir.graph import Graph, subgraphs
from plait.kernel import jit
from plait.kernel.function import Module

# Code reaches its data by 32-bit offsets.
_MOST_EMBEDDED_BYTES = 1 << 30


class Library(NamedTuple):
    header: str
    #: Each file as the pieces that are written one after another. Without a side file, `weights` is empty.
    object: Sequence[bytes | memoryview]
    weights: Sequence[bytes | memoryview]


def library(
    graph: Graph, constants: Mapping[int, Array], options: Options, interface: Interface, *, embed: bool
) -> Library:
    _require_native(graph)
    plan = plan_of(graph, constants, options)
    storage, places = gathered(plan.constants)
    if embed and storage.nbytes > _MOST_EMBEDDED_BYTES:
        raise UnsupportedError(f"{storage.nbytes:,} bytes of weights are too many to embed. Put them in a side file.")
    offsets = {word: start for word, (start, _) in places.items()}
    mark = None if embed else b"plait weights 1".ljust(32, b"\0") + hashlib.sha256(storage.data).digest()
    module = Module(options.target, public=f"{interface.name}_")
    Entries(module, plan, options, interface, Weights(offsets, storage.nbytes, mark)).write()
    code, text = jit.machine_code(module), header(plan, options, interface, embed=embed)
    if mark is not None:
        return Library(text, [code], [mark, storage.data])
    return Library(text, elf.with_section(code, WEIGHTS_SECTION, storage.data) if offsets else [code], [])


def _require_native(graph: Graph) -> None:
    for node in graph.nodes:
        if node.op.calls_python:
            raise UnsupportedError(f"the operator {node.origin} runs as Python, so it cannot be part of a C library.")
        for inner in subgraphs(node):
            _require_native(inner)
