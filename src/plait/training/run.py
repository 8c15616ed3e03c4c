"""A run as it goes: where it has got to, and saving and resuming that."""

import math
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import plait
from plait.optim import Optimizer
from plait.state.module import Module
from plait.training import checkpoints
from plait.training.checkpoints import Checkpoint, RankState, non_finite, state_of
from plait.training.feeding import Batch, batches_of
from plait.training.history import History, length
from plait.training.ranks import Ranks
from plait.training.steps import Steps


class Run:
    """The history has a row for each step and each epoch, so it also tells the place in the data."""

    def __init__(self, net: Module, opt: Optimizer, steps: Steps, ranks: Ranks, folder: Path | None) -> None:
        self._net, self._opt, self._steps, self._ranks, self._folder = net, opt, steps, ranks, folder
        self.history = History()
        self._saved_step: int | None = None
        #: The state of this rank in the run that is resumed, if that had as many.
        self._resumed: RankState | None = None
        if folder and (saved := ranks.first(lambda: checkpoints.read(folder))):
            self._adopt(saved, f"the checkpoint in {str(folder)!r}")
            self._saved_step = self.step
        elif ranks.count > 1:
            self._adopt(ranks.first(lambda: Checkpoint(state_of(net, opt), History(), [self._own()])), "rank 0")
        # Masks, for one, hold infinities on purpose.
        self._excused = non_finite(state_of(net, opt)) if folder else set()

    @property
    def step(self) -> int:
        return length(self.history.steps)

    @property
    def epoch(self) -> int:
        return length(self.history.epochs)

    @property
    def epoch_start(self) -> int:
        """How many steps came before this epoch."""
        return int(self.history.epochs["step"][-1]) if self.epoch else 0

    def remaining(self, data: Iterable[Any]) -> Iterator[Batch]:
        """This epoch's batches that have not been learnt from."""
        done = self.step - self.epoch_start
        batches = batches_of(data, self.epoch, max(done - 1, 0))
        if done:
            last = next(batches, None)
            if self._resumed and self._resumed.digest != (last and last.digest()):
                warnings.warn(
                    "the data does not repeat the batch at which the checkpoint was written. The run goes on, but not "
                    "as it would have. plait.data.batches repeats, given the same examples, batch size and seed.",
                    stacklevel=2,
                )
        yield from batches

    def require_finite(self, name: str, value: float) -> None:
        if not math.isfinite(value):
            raise self._diverged(f"the {name} is {value}")

    def share_statistics(self) -> None:
        """Gives every rank the first one's running statistics, and other variables that are no parameters."""
        if self._ranks.count > 1:
            others = {name: x for name, x in self._net.variables().items() if not isinstance(x, plait.Parameter)}
            checkpoints.assign(self._net, self._ranks.first(lambda: {n: np.asarray(x) for n, x in others.items()}))

    def save(self) -> None:
        if (folder := self._folder) is None:
            return
        each = self._ranks.each(self._own)

        def write() -> None:
            state = state_of(self._net, self._opt)
            # A finite loss can have a gradient that is not, which only the next step's loss would show.
            if spoilt := sorted(non_finite(state) - self._excused):
                raise self._diverged(f"{spoilt[0]!r} is not finite")
            checkpoints.write(folder, Checkpoint(state, self.history, each))

        self._ranks.first(write)
        self._saved_step = self.step

    def _own(self) -> RankState:
        last = self._steps.last_batch
        shapes = self._steps.inherited or self._steps.compiled_for
        return RankState(plait.random.get_state().tolist(), shapes, last.digest() if last else None)

    def _adopt(self, saved: Checkpoint, source: str) -> None:
        self._ranks.each(lambda: checkpoints.restore(self._net, self._opt, saved.state, source))
        self.history, rank = saved.history, self._ranks.rank
        if len(saved.ranks) == self._ranks.count:
            self._resumed = saved.ranks[rank]
            self._steps.inherited = self._resumed.shapes
        key = np.array((self._resumed or saved.ranks[0]).random, np.uint64)
        # Each rank must drop out other elements.
        plait.random.set_state(plait.random.fold_in(key, rank) if rank and not self._resumed else key)

    def _diverged(self, what: str) -> plait.DivergenceError:
        message = f"{what} at step {self.step}, in epoch {self.epoch + 1}. Try a lower rate, or clip_norm."
        if self._saved_step is not None:
            message += f"\n  The checkpoint of step {self._saved_step} is intact, in {str(self._folder)!r}."
        return plait.DivergenceError(message)
