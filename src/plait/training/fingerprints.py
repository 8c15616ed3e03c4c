"""Digests of data and of functions, by which a later process can tell whether it has been given the same."""

import hashlib
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import optree

import plait
from plait.cache.keys import array_digest
from plait.data.batching import Batches
from plait.ir.graph import Graph, Payload, subgraphs
from plait.ir.printer import show
from plait.ops.tracing import current_trace
from plait.training.feeding import Batch, batches_of, bytes_of, is_one_shot

# Two readings of a few shuffled examples may agree by chance.
_READINGS_THAT_MUST_AGREE = 3
_ADDRESS = re.compile("0x[0-9a-f]+")


@dataclass
class Reading:
    """What data has given in an epoch, from the batch at `start` on."""

    epoch: int
    start: int
    order: str | None
    batches: int = 0
    largest: int = 0
    #: The sum of each example's CRC-32, which shuffling does not change.
    examples: int = 0

    def noting(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        for batch in batches:
            self.batches += 1
            self.largest = max(self.largest, batch.size)
            self.examples += _sum_of_digests(batch)
            yield batch

    def compared_with(self, data: Iterable[Any]) -> tuple[bool, Batch | None]:
        """Whether `data` is other, and one of its batches. What changes between its readings is random, and no sign."""
        order = order_of(data)
        if order and self.order and order != self.order:
            return True, None
        again, batch = self._repeated(data)
        suspects = [name for name in ("batches", "largest", "examples") if vars(again)[name] != vars(self)[name]]
        for _attempt in range(0 if is_one_shot(data) else _READINGS_THAT_MUST_AGREE - 1):
            if suspects:
                once_more, _ = self._repeated(data)
                suspects = [name for name in suspects if vars(once_more)[name] == vars(again)[name]]
        return bool(suspects), batch

    def _repeated(self, data: Iterable[Any]) -> tuple["Reading", Batch | None]:
        reading, first = Reading(self.epoch, self.start, self.order), None
        for batch in reading.noting(batches_of(data, self.epoch, self.start)):
            if first is None and batch.size:
                first = batch
        return reading, first


def order_of(data: Iterable[Any]) -> str | None:
    """All that decides which examples each batch holds, if that is known."""
    return data._order() if isinstance(data, Batches) else None


def _sum_of_digests(batch: Batch) -> int:
    columns, total = [], 0
    for array in batch.arrays:
        if array.size and array.shape[:1] == (batch.size,):
            columns.append(bytes_of(array).reshape(batch.size, -1))
        else:
            total += zlib.crc32(bytes_of(array).data)
    rows: Iterable[Any] = np.hstack(columns) if columns else ()
    return total + sum(map(zlib.crc32, rows))


class _Traced(Exception):
    """Carries a graph out of `jit`, before that compiles it."""


def function_digest(function: Callable[..., Any], *args: Any) -> str:
    """Of what a function computes, however it is written. The values of variables are no part of that."""

    def traced(*args: Any) -> None:
        results = [plait.asarray(x) for x in optree.tree_leaves(function(*args))]
        trace = current_trace()
        assert trace is not None
        raise _Traced(trace.finish(results))

    try:
        plait.jit(traced)(*args)
    except _Traced as escape:
        (graph,) = escape.args
    # Only the text of a callback has an address, and large constants have no text.
    parts = [_ADDRESS.sub("", show(graph)), *map(array_digest, _constants(graph))]
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


def _constants(graph: Graph) -> Iterator[Any]:
    for node in graph.nodes:
        yield from (attr.array for attr in node.attrs.values() if isinstance(attr, Payload))
        for inner in subgraphs(node):
            yield from _constants(inner)
