"""Cutting arrays, datasets and streams into batches. The order depends only on the seed and the epoch."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

import plait
from plait.data import collating
from plait.settings import count


class Batches:
    """Batches of `source`: an array, a tuple or dict of arrays, a list or dataset of examples, or any iterable.

    Each iteration is the next epoch. `collate` makes a batch of a list of examples. An iterable that has no index is
    shuffled within `buffer_size` examples. `shard=(rank, ranks)` deals each batch out, and gives one rank's part.

    The order depends only on `seed` and the epoch, in every release. A `numpy.memmap` is read a batch at a time.
    `drop_last` leaves out a shorter last batch. To pad, pass `functools.partial(collate, pad=0)` as `collate`.
    """

    def __init__(
        self,
        source: Any,
        batch_size: int,
        *,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        collate: Callable[[list[Any]], Any] | None = None,
        buffer_size: int | None = None,
        shard: tuple[int, int] = (0, 1),
    ) -> None:
        self._size, self._seed = count("batch_size", batch_size), count("seed", seed, least=0)
        self._shuffle, self._drop_last, self._collate = shuffle, drop_last, collate
        self._buffer_size = None if buffer_size is None else count("buffer_size", buffer_size)
        if not (collate is None or callable(collate)):
            raise plait.ArgumentError(f"collate must be a function of a list of examples, but got {collate!r}.")
        is_pair = isinstance(shard, Sequence) and len(shard) == 2
        if not is_pair or count("rank", shard[0], least=0) >= count("ranks", shard[1]):
            raise plait.ArgumentError(f"shard must be (rank, ranks), with 0 <= rank < ranks, but got {shard!r}.")
        self._rank, self._ranks = shard
        self._are_columns = isinstance(source, tuple | Mapping) or hasattr(source, "__array__")
        self._source = _mapped(_column, source) if self._are_columns else source
        self._length = _common_length(self._source) if self._are_columns else _indexed_length(source)
        if (shuffle and self._length is None) != (buffer_size is not None):
            raise plait.ArgumentError("buffer_size is needed just when an iterable that has no index is shuffled.")
        self._epochs_begun = 0

    def __iter__(self) -> Iterator[Any]:
        self._epochs_begun += 1
        return self.epoch(self._epochs_begun - 1)

    def __len__(self) -> int:
        if self._length is None:
            raise plait.DTypeError("the number of batches of an iterable is not known beforehand.")
        whole, rest = divmod(self._length, self._size)
        return whole * (self._rank < self._size) + (self._rank < rest and not self._drop_last)

    def epoch(self, number: int, start: int = 0) -> Iterator[Any]:
        """The batches of one epoch, from the one at `start` on. Epochs and batches count from 0."""
        # Unlike a Generator's methods, raw bits are the same in every release of NumPy.
        bits = np.random.PCG64([self._seed, count("number", number, least=0)])
        for group in itertools.islice(self._groups(bits), count("start", start, least=0), None):
            part = group[self._rank :: self._ranks]
            if len(part) and (len(group) == self._size or not self._drop_last):
                yield self._batch(part)

    def _order(self) -> str:
        """All that decides which examples make up each batch, before it is dealt out. Checkpoints record this text."""
        shuffling = f"seed {self._seed}, buffer {self._buffer_size}" if self._shuffle else "in order"
        return f"{self._length} examples by {self._size}, {shuffling}, drop_last {bool(self._drop_last)}"

    def _groups(self, bits: np.random.PCG64) -> Iterator[Any]:
        """The indices of each batch, or its examples where there is no index."""
        if (n := self._length) is not None:
            order = np.argsort(bits.random_raw(n), kind="stable") if self._shuffle else np.arange(n)
            return (order[start : start + self._size] for start in range(0, n, self._size))
        examples = _shuffled(self._source, self._buffer_size, bits) if self._buffer_size else iter(self._source)
        return iter(lambda: list(itertools.islice(examples, self._size)), [])

    def _batch(self, group: Any) -> Any:
        if self._are_columns and self._collate is None:
            return self._rows(group)
        if self._length is not None:
            group = [self._rows(i) if self._are_columns else self._source[i] for i in group.tolist()]
        return (self._collate or collating.collate)(group)

    def _rows(self, index: Any) -> Any:
        return _mapped(lambda column: column[index], self._source)


batches = Batches


def _mapped(function: Callable[[Any], Any], columns: Any) -> Any:
    if isinstance(columns, Mapping):
        return {key: _mapped(function, column) for key, column in columns.items()}
    return tuple(_mapped(function, column) for column in columns) if isinstance(columns, tuple) else function(columns)


def _column(given: Any) -> Any:
    array = collating.as_array(given)
    if not array.ndim:
        raise plait.ShapeError(f"each array needs a first axis that counts the examples, but got {given!r}.")
    return array


def _common_length(columns: Any) -> int:
    lengths: list[int] = []
    _mapped(lambda column: lengths.append(len(column)), columns)
    if len(set(lengths)) != 1:
        raise plait.ShapeError(f"the arrays must have one number of examples, but have {lengths}.")
    return lengths[0]


def _indexed_length(source: Any) -> int | None:
    # Every dataset of PyTorch's has a `__getitem__`, even one that only streams.
    streams = any(kind.__name__ == "IterableDataset" for kind in type(source).__mro__)
    if hasattr(source, "__getitem__") and hasattr(source, "__len__") and not streams:
        return len(source)
    if not isinstance(source, Iterable):
        raise plait.DTypeError(f"batches needs arrays, a dataset or an iterable, but got a {type(source).__name__}.")
    return None


def _shuffled(examples: Iterable[Any], buffer_size: int, bits: np.random.PCG64) -> Iterator[Any]:
    buffer: list[Any] = []

    def drawn() -> Any:
        place = bits.random_raw() % len(buffer)
        buffer[place], buffer[-1] = buffer[-1], buffer[place]
        return buffer.pop()

    for example in examples:
        buffer.append(example)
        if len(buffer) == buffer_size:
            yield drawn()
    while buffer:
        yield drawn()
