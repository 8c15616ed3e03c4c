"""Whether a call of `fit` repeats a stage of its checkpoint, trains on from it, or cannot be answered from it."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

import plait
from plait.cache.keys import key_of
from plait.optim import Optimizer
from plait.state.module import Module
from plait.training.checkpoints import Checkpoint
from plait.training.feeding import Batch
from plait.training.fingerprints import Reading, function_digest
from plait.training.generators import get_states, set_states
from plait.training.ranks import Ranks
from plait.training.stages import SEED, Fingerprint, Stage, Values, as_first_given
from plait.training.steps import Loss, training


class Job(NamedTuple):
    """What `fit` has been asked for."""

    net: Module
    loss: Loss
    opt: Optimizer
    data: Iterable[Any]
    validation: Iterable[Any] | None
    epochs: int
    can_stop: bool
    saves_within_epochs: bool


def fingerprint(job: Job, stage: Stage, batch: Batch, reading: Reading) -> Fingerprint:
    with as_first_given(job.net, job.opt, stage.settings):
        return Fingerprint(key_of(), batch.shapes, _loss_digest(job, batch), _schedule_digest(job), reading, None)


def repeated_stage(
    job: Job, values: Values, saved: Checkpoint, ranks: Ranks, source: str, *, is_live: bool
) -> Stage | None:
    """The stage that has done all that `job` asks for. None if the job is to train on."""
    if not job.epochs:
        return saved.stages[-1]
    has_epochs_left = job.epochs > saved.epoch
    differences = []
    for stage in reversed(_candidates(saved, job.epochs)):
        changes = stage.changes(values, is_live=is_live) or _other_changes(job, stage, ranks)
        if stage.ending == "stopped" and has_epochs_left and not job.can_stop:
            changes.append("after_epoch")
        if not changes:
            return stage
        differences.append(changes)
    # Another seed alone changes nothing that is still to come, since the random state is the checkpoint's.
    if has_epochs_left and differences[:1] != [[SEED]]:
        return None
    if differences:
        fault = f"is of a run that is over, and this one differs from it in {listed(differences[0])}"
    else:
        fault = f"is of a run that has gone past epoch {job.epochs}"
    ways_out = "To start afresh, give another folder. To load it, pass epochs=0."
    if not has_epochs_left:
        ways_out += f" To train on from it, ask for more epochs than {saved.epoch}."
    raise plait.ArgumentError(f"{source} {fault}.\n  {ways_out}")


def listed(changes: Sequence[str]) -> str:
    *most, last = changes
    return f"{', '.join(most)} and {last}" if most else last


def _candidates(saved: Checkpoint, epochs: int) -> list[Stage]:
    """The stages that have ended where a call for that many epochs would, if all else were the same."""
    *earlier, last = saved.stages
    is_reached = epochs == saved.epoch and not saved.steps_into_epoch
    stops_sooner = last.ending == "stopped" and epochs >= saved.epoch
    candidates = [stage for stage in earlier if stage.has_answered(epochs)]
    return [*candidates, last] if last.has_answered(epochs) or is_reached or stops_sooner else candidates


def _other_changes(job: Job, stage: Stage, ranks: Ranks) -> list[str]:
    """To the data and the functions, as far as any rank can tell."""
    if len(stage.fingerprints) != ranks.count:
        return []
    own, generators = stage.fingerprints[ranks.rank], get_states(job.data)
    with as_first_given(job.net, job.opt, stage.settings):
        each = ranks.each(lambda: list(_mismatches(job, own)) if own else [])
    set_states(job.data, generators)
    return list(dict.fromkeys(change for changes in each for change in changes))


def _mismatches(job: Job, old: Fingerprint) -> Iterator[str]:
    is_comparable = old.release == key_of()
    if is_comparable and old.schedule != _schedule_digest(job):
        yield "the schedule"
    is_other, batch = old.data.compared_with(job.data)
    if is_other:
        yield "the data or its batches"
    elif is_comparable and batch and batch.has_ranks_of(old.shapes):
        probe = batch.resized(old.shapes)
        digest = _loss_digest(job, probe)
        # A loss that draws its constants at random differs even from itself.
        if digest != old.loss and digest == _loss_digest(job, probe):
            yield "the loss or the network's layers"
    if job.validation is not None and (old.validation is None or old.validation.compared_with(job.validation)[0]):
        yield "the validation data"


def _loss_digest(job: Job, batch: Batch) -> str:
    args, kwargs = batch.arguments()
    with training(job.net):
        return function_digest(lambda net, args, kwargs: job.loss(net, *args, **kwargs), job.net, args, kwargs)


def _schedule_digest(job: Job) -> str | None:
    schedule = job.opt.schedule
    return None if schedule is None else function_digest(schedule, np.zeros(()), np.zeros(()))
