"""A rank's place in the training data, and finding that place again in another process."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from plait.data.batching import Batches
from plait.training.feeding import Batch, batches_of
from plait.training.fingerprints import Reading, order_of
from plait.training.generators import States, get_states, set_states


@dataclass
class Place:
    """What shows whether data repeats an epoch up to a checkpoint, and what helps it to."""

    #: The CRC-32 of the last batch taken in the epoch, if there is one.
    digest: int | None
    #: That of all batches taken in the epoch, for data that has to be read from its start.
    running_digest: int | None
    order: str | None
    #: As they were when the epoch began, for data that has to be read from its start. Otherwise as they are.
    generators: States


class Cursor:
    """Hands out batches. It notes what checkpoints will need: any with `saves`, one within an epoch with `marks`."""

    def __init__(self, data: Iterable[Any], *, saves: bool, marks: bool) -> None:
        self._data, self._saves = data, saves
        self._can_jump = isinstance(data, Batches) and data._length is not None
        self._marks = marks and not self._can_jump
        self._rest: Iterator[Batch] | None = None
        self._last: Batch | None = None
        self._running_digest, self._generators = 0, States()
        #: Of the first whole epoch that has been read, or until then of a part of one.
        self.reading: Reading | None = None
        self.first: Batch | None = None

    def remaining(self, epoch: int) -> Iterator[Batch]:
        """The batches of an epoch, from where `seek` has got to."""
        rest, self._rest = self._rest, None
        return rest or self._read(epoch, 0, marks=self._marks)

    def place(self, *, within_epoch: bool) -> Place:
        digest = self._last.digest() if within_epoch and self._last else None
        if within_epoch and not self._can_jump:
            return Place(digest, self._running_digest, order_of(self._data), self._generators)
        return Place(digest, None, order_of(self._data), get_states(self._data))

    def seek(self, epoch: int, done: int, place: Place, *, is_own: bool) -> bool:
        """Passes over `done` batches. Returns whether they led to `place`, which may be of another set of ranks."""
        if self._can_jump and place.running_digest is None:
            return self._jump(epoch, done, place, is_own=is_own)
        if is_own:
            set_states(self._data, place.generators)
        self._rest = self._read(epoch, 0, marks=True)
        for _ in itertools.islice(self._rest, done):
            pass
        if place.running_digest is not None:
            return is_own and place.running_digest == self._running_digest
        return place.order is None and (not is_own or place.digest == _digest(self._last))

    def rewind(self) -> None:
        self._rest = self.reading = None

    def _jump(self, epoch: int, done: int, place: Place, *, is_own: bool) -> bool:
        if place.order not in (None, order_of(self._data)):
            return False
        self._rest = self._read(epoch, done - 1, marks=False)
        digest = _digest(next(self._rest, None))
        if not is_own:
            return True
        # A dataset may augment its examples at random. Their order is the same for all that.
        is_found = digest == place.digest or digest != _digest(next(batches_of(self._data, epoch, done - 1), None))
        set_states(self._data, place.generators)
        return is_found

    def _read(self, epoch: int, start: int, *, marks: bool) -> Iterator[Batch]:
        self._running_digest, self._generators = 0, get_states(self._data) if marks else {}
        batches = batches_of(self._data, epoch, start)
        if self._saves and (self.reading is None or self.reading.start):
            self.reading = Reading(epoch, start, order_of(self._data))
            batches = self.reading.noting(batches)
        for batch in batches:
            self._last = batch
            if self.first is None and batch.size:
                self.first = batch
            if marks:
                self._running_digest = batch.digest(self._running_digest)
            yield batch
        self._last = None


def _digest(batch: Batch | None) -> int | None:
    return batch.digest() if batch else None
