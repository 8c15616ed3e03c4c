"""A run as it goes: where it has got to, and saving and resuming that."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, Literal

import numpy as np

import plait
from plait.training import stages, states
from plait.training.checkpoints import Checkpoint, RankState
from plait.training.cursor import Cursor
from plait.training.feeding import Batch, batches_of, is_one_shot
from plait.training.fingerprints import Reading, order_of
from plait.training.folder import Folder
from plait.training.generators import get_states, set_states
from plait.training.history import History, Measures, Progress, Table, append, joined, last_rows, length
from plait.training.ranks import Ranks
from plait.training.recognition import Job, fingerprint, listed, repeated_stage
from plait.training.stages import Fingerprint, Stage
from plait.training.states import non_finite, state_of
from plait.training.steps import Steps


class Run:
    """The history has a row for each step and each epoch, so it also tells the place in the data."""

    def __init__(self, job: Job, steps: Steps, ranks: Ranks, folder: Folder | None, report: Progress) -> None:
        self._job, self._steps, self._ranks, self._folder, self._report = job, steps, ranks, folder, report
        self._net, self._opt, self._source = job.net, job.opt, f"the checkpoint in {folder}"
        self._cursor = Cursor(job.data, saves=folder is not None, marks=job.saves_within_epochs)
        self.history, self._weights = History(), Table()
        self._earlier_stages: list[Stage] = []
        self._stage = Stage(job.epochs, None, {}, [])
        self._fingerprint: Fingerprint | None = None
        self._validation_reading: Reading | None = None
        self._saved_step: int | None = None
        self._excused: set[str] = set()

    @property
    def step(self) -> int:
        return length(self.history.steps)

    @property
    def epoch(self) -> int:
        return length(self.history.epochs)

    @property
    def steps_into_epoch(self) -> int:
        return length(self._weights)

    # Starting and resuming

    def start(self) -> bool:
        """Takes up the checkpoint, if there is one. Returns whether any training is left to do."""
        saved = self._ranks.first(self._folder.latest) if self._folder else None
        values = self._ranks.first(lambda: stages.get_values(self._net, self._opt)) if self._folder else {}
        if saved is None:
            self._start_afresh(values)
        elif not self._resume(saved, values):
            return False
        # Masks, for one, hold infinities on purpose.
        self._excused = non_finite(self._watched())
        return self._job.epochs > 0

    def _start_afresh(self, values: stages.Values) -> None:
        self._require_means_to_train(0)
        self._stage.settings = stages.continued(None, values, is_live=False)
        if self._folder and not self._job.epochs:
            self._report.say(f"there is no checkpoint in {self._folder} to load")
        if self._ranks.count > 1:
            state, key = self._ranks.first(lambda: (state_of(self._net, self._opt), plait.random.get_state().tolist()))
            self._ranks.each(lambda: states.restore(self._net, self._opt, state, "rank 0"))
            self._branch_random_state(key)

    def _resume(self, saved: Checkpoint, values: stages.Values) -> bool:
        self._ranks.each(lambda: states.require_fit(self._net, self._opt, saved.state, self._source))
        last = saved.stages[-1]
        # The optimiser has made the checkpoint's updates itself, or has loaded it in an earlier call.
        is_live = self._ranks.first(lambda: bool(0 < saved.state.optimizer["steps"] <= int(self._opt.steps)))
        if stage := repeated_stage(self._job, values, saved, self._ranks, self._source, is_live=is_live):
            self._adopt(saved)
            caught_up = stage.caught_up(values)
            if not (self._job.epochs and stage.settings):
                del caught_up["lr"]
            stages.set_values(self._net, self._opt, caught_up)
            is_stopped = stage.ending == "stopped"
            self._report.say(f"loaded step {self.step}" + (": after_epoch has stopped the run" if is_stopped else ""))
            return False
        self._require_means_to_train(saved.epoch)
        self._saved_step = length(saved.history.steps)
        if (found := self._find_place(saved, is_live=is_live)) is None:
            self._start_afresh(values)
            return True
        self._adopt(found)
        self._earlier_stages = [stage for stage in saved.stages if stage.ending]
        self._stage.settings = stages.continued(last, values, is_live=is_live)
        if last.settings:  # Version 1 does not say who has changed its rate, so that stands.
            stages.set_values(self._net, self._opt, {name: x.current for name, x in self._stage.settings.items()})
        self._note_settings()
        changes = [change for change in last.changes(values, is_live=is_live) if change != stages.SEED]
        self._report.say(
            f"resuming after step {self.step}" + (f", with changes to {listed(changes)}" if changes else "")
        )
        return True

    def _find_place(self, saved: Checkpoint, *, is_live: bool) -> Checkpoint | None:
        """The latest checkpoint after which the data can go on, so that each example comes once in the epoch."""
        job, done = self._job, saved.steps_into_epoch
        is_own = len(saved.ranks) == self._ranks.count
        place = saved.ranks[self._ranks.rank if is_own else 0].place
        if not done:
            # After a stage that is over, the program may have drawn numbers of its own.
            if is_own and saved.stages[-1].ending is None:
                self._ranks.each(lambda: set_states(job.data, place.generators))
            return saved
        generators = get_states(job.data)
        if all(self._ranks.each(lambda: self._cursor.seek(saved.epoch, done, place, is_own=is_own))):
            return saved
        set_states(job.data, generators)
        self._cursor.rewind()
        assert self._folder is not None
        start = self._ranks.first(self._folder.epoch_start) if saved.epoch else None
        # Before the first epoch there is only what the program gives. A run's sole pass over a stream may take weeks.
        is_sole_pass = job.epochs == 1 and self._report.batches is None
        can_go_back = (start and start.epoch == saved.epoch) if saved.epoch else not (is_live or is_sole_pass)
        if is_one_shot(job.data) or not can_go_back:
            raise plait.ArgumentError(
                f"the data does not repeat the {done} batches of epoch {saved.epoch + 1} that led to {self._source},\n"
                "  so the run cannot go on from there. Give the same data in the same order, as plait.data.batches\n"
                "  does. Or load the checkpoint with epochs=0, and then train on with another folder."
            )
        self._report.say(f"the data does not repeat itself, so epoch {saved.epoch + 1} starts again")
        return start

    def _require_means_to_train(self, epoch: int) -> None:
        """Before any work is done that would be lost."""
        job = self._job
        for name, data in {"data": job.data, "validation": job.validation}.items():
            if job.epochs - epoch > 1 and is_one_shot(data):
                raise plait.ArgumentError(
                    f"{name} is an iterator, which is empty after one epoch. Give a list or a loader."
                )
        if self._folder:
            self._ranks.first(self._folder.require_writable)

    def _adopt(self, saved: Checkpoint) -> None:
        self._ranks.each(lambda: states.restore(self._net, self._opt, saved.state, self._source))
        self.history, self._weights = saved.history, saved.weights
        if len(saved.ranks) == self._ranks.count:
            own = saved.ranks[self._ranks.rank]
            self._steps.inherited = own.shapes
            plait.random.set_state(np.array(own.random, np.uint64))
        else:
            self._branch_random_state(saved.ranks[0].random)

    def _branch_random_state(self, first: list[int]) -> None:
        """Each rank must drop out other elements."""
        key, rank = np.array(first, np.uint64), self._ranks.rank
        plait.random.set_state(plait.random.fold_in(key, rank) if rank else key)

    # Going on

    def remaining(self) -> Iterator[Batch]:
        """This epoch's batches that have not been learnt from."""
        return self._cursor.remaining(self.epoch)

    def validation_batches(self, validation: Iterable[Any]) -> Iterator[Batch]:
        batches = batches_of(validation, self.epoch)
        if self._folder and self._validation_reading is None:
            self._validation_reading = Reading(self.epoch, 0, order_of(validation))
            return self._validation_reading.noting(batches)
        return batches

    def add_step(self, measures: Measures) -> None:
        append(self.history.steps, measures.means | {"size": measures.size})
        append(self._weights, measures.weights)

    def measures_of_epoch(self) -> Measures:
        return joined(last_rows(self.history.steps, self._weights))

    def add_epoch(self, means: dict[str, float]) -> None:
        append(self.history.epochs, {"step": self.step} | means)
        self._weights = {}
        if self._folder:
            self._ranks.each(self._take_fingerprint)  # Before `after_epoch` can replace a layer or the schedule.

    def share_statistics(self) -> None:
        """Gives every rank the first one's running statistics, and other variables that are no parameters."""
        if self._ranks.count > 1:
            others = {name: x for name, x in self._net.variables().items() if not isinstance(x, plait.Parameter)}
            states.assign(self._net, self._ranks.first(lambda: {n: np.asarray(x) for n, x in others.items()}))

    def diverged(self, what: str, step: int) -> plait.DivergenceError:
        # An epoch's last step counts as its own, even once the epoch has been added.
        epoch = sum(end < step for end in self.history.epochs.get("step", ()))
        message = f"{what} at step {step}, in epoch {epoch + 1}. Try a lower rate, or clip_norm."
        if step > self.step:
            message += "\n  That step has changed no weight."
        if self._saved_step is not None:
            message += f"\n  The checkpoint of step {self._saved_step} is intact, in {self._folder}."
        return plait.DivergenceError(message)

    # Saving

    def end_epoch(self, ending: Literal["finished", "stopped"] | None) -> None:
        self._stage.ending = ending
        if self._folder:
            self._note_settings()
            self.save()
        elif ending:
            self._require_finite(self._watched())

    def save(self) -> None:
        folder, within_epoch = self._folder, self.steps_into_epoch > 0
        assert folder is not None
        each = self._ranks.each(lambda: (self._own(within_epoch=within_epoch), self._take_fingerprint()))
        own_states, fingerprints = map(list, zip(*each, strict=True))
        stage = replace(self._stage, settings=stages.worth_recording(self._stage.settings), fingerprints=fingerprints)
        replaces_epoch_start = within_epoch and self._saved_step == self.step - self.steps_into_epoch

        def write() -> None:
            state = state_of(self._net, self._opt)
            self._require_finite(state.entries())
            checkpoint = Checkpoint(state, self.history, self._weights, own_states, [*self._earlier_stages, stage])
            folder.write(checkpoint, replaces_epoch_start=replaces_epoch_start)

        self._ranks.first(write)
        self._saved_step = self.step

    def _own(self, *, within_epoch: bool) -> RankState:
        shapes = self._steps.inherited or self._steps.compiled_for
        return RankState(plait.random.get_state().tolist(), shapes, self._cursor.place(within_epoch=within_epoch))

    def _note_settings(self) -> None:
        for name, value in stages.get_values(self._net, self._opt).items():
            if name in self._stage.settings:
                self._stage.settings[name].current = value

    def _take_fingerprint(self) -> Fingerprint | None:
        batch, reading = self._cursor.first, self._cursor.reading
        if batch is None or reading is None:
            return None
        if self._fingerprint is None:
            self._fingerprint = fingerprint(self._job, self._stage, batch, reading)
        return replace(self._fingerprint, data=reading, validation=self._validation_reading)

    def _watched(self) -> dict[str, Any]:
        """What must stay finite: all that is saved, or else all that is trained."""
        if self._folder:
            return state_of(self._net, self._opt).entries()
        return self._net.trainable_parameters()

    def _require_finite(self, values: dict[str, Any]) -> None:
        """An update can overflow although its gradient is finite, which only the next step's loss would show."""
        if spoilt := sorted(non_finite(values) - self._excused):
            raise self.diverged(f"{spoilt[0]!r} is not finite", self.step)
