"""The loop over epochs and batches."""

import math
import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import plait
from plait.optim import Optimizer
from plait.settings import count
from plait.state.module import Module
from plait.training.feeding import require_batches
from plait.training.folder import Folder
from plait.training.history import History, Measures, Progress, copied
from plait.training.ranks import Ranks
from plait.training.recognition import Job
from plait.training.run import Run
from plait.training.steps import Loss, NotFinite, Steps, training


def fit(
    net: Module,
    loss: Loss,
    opt: Optimizer,
    data: Iterable[Any],
    *,
    epochs: int = 1,
    validation: Iterable[Any] | None = None,
    after_epoch: Callable[[History], bool | None] | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_every: int | None = None,
    comm: Any = None,
    threads: int | None = None,
    progress: bool = True,
    precision: str = "float32",
) -> History:
    """Trains `net` until it has gone through the batches of `data` `epochs` times.

    `loss(net, *batch)` returns the mean loss, or that and a dict of metrics. `after_epoch(history)` stops the run by
    returning True. The folder `checkpoint` is written after each epoch and each `checkpoint_every` steps, and a run
    that finds one there resumes it. With an mpi4py `comm`, each rank gives its own part of every batch.

    A tuple or list is passed as `*batch`, a dict as `**batch`, and any other batch as it is. `epochs` includes those in
    the checkpoint. The loss runs on the `validation` batches after each epoch, in eval mode. `after_epoch` gets a copy
    of the history, and may set `opt.lr`. `progress` prints a line an epoch on standard error, and a bar in a terminal.
    `threads` and `precision` are as for `jit`. A network in eval mode is switched for the run, but if only parts of it
    are in eval mode, they stay so.
    """
    _require_parts(net, loss, opt, after_epoch)
    epochs = count("epochs", epochs, least=0)
    require_batches("data", data)
    if validation is not None:
        require_batches("validation", validation)
    folder, ranks = _folder(checkpoint, checkpoint_every), Ranks(comm)
    steps, report = (
        Steps(net, loss, opt, ranks, threads, precision),
        Progress(epochs, data, shown=progress and not ranks.rank),
    )
    job = Job(net, loss, opt, data, validation, epochs, after_epoch is not None, checkpoint_every is not None)
    run = Run(job, steps, ranks, folder, report)
    with ExitStack() as claimed:
        if folder and epochs:
            ranks.first(lambda: folder.claim(claimed))
        is_over = not run.start()
        while not is_over:
            with training(net):
                _train(run, steps, report, checkpoint_every)
            means = _means("data", run, run.measures_of_epoch())
            run.share_statistics()
            if validation is not None:
                means |= _validate(run, steps, validation)
            report.summarize(run.epoch, means)
            run.add_epoch(means)
            # The history tells the place in the data, so a change to it would spoil the run and its checkpoint.
            stops = after_epoch is not None and any(ranks.each(lambda: bool(after_epoch(copied(run.history)))))
            is_over = stops or run.epoch == epochs
            run.end_epoch("stopped" if stops else "finished" if is_over else None)
    return run.history


def _train(run: Run, steps: Steps, report: Progress, checkpoint_every: int | None) -> None:
    """Goes through the rest of an epoch."""
    batches = run.remaining()
    with report.epoch(run.epoch, run.steps_into_epoch) as advance:
        try:
            while measures := steps.train(batches):
                run.add_step(measures)
                advance(measures.means["loss"])
                if checkpoint_every and run.step % checkpoint_every == 0:
                    run.save()
        except NotFinite as fault:
            raise run.diverged(str(fault), run.step + 1) from None


def _validate(run: Run, steps: Steps, validation: Iterable[Any]) -> dict[str, float]:
    means = _means("validation", run, steps.validate(run.validation_batches(validation)))
    if not math.isfinite(means["loss"]):
        raise run.diverged(f"the validation loss is {means['loss']}", run.step)
    return {f"val_{name}": mean for name, mean in means.items()}


def _require_parts(net: Any, loss: Any, opt: Any, after_epoch: Any) -> None:
    if not (isinstance(net, Module) and callable(loss) and isinstance(opt, Optimizer)):
        got = ", ".join(type(part).__name__ for part in (net, loss, opt))
        raise plait.DTypeError(f"fit takes a module, a loss function and an optimiser, in that order, but got {got}.")
    if not (after_epoch is None or callable(after_epoch)):
        raise plait.DTypeError(f"after_epoch must be a function of the history, but got {after_epoch!r}.")
    if not net.trainable_parameters():
        raise plait.ArgumentError(f"the {type(net).__name__} has no parameter to train, or all are frozen.")


def _folder(checkpoint: Any, every: int | None) -> Folder | None:
    if every is not None and count("checkpoint_every", every) and checkpoint is None:
        raise plait.ArgumentError("checkpoint_every needs a checkpoint folder.")
    if not (checkpoint is None or isinstance(checkpoint, str | os.PathLike)):
        raise plait.DTypeError(f"checkpoint must be the path of a folder, but got {checkpoint!r}.")
    return None if checkpoint is None else Folder(Path(checkpoint))


def _means(name: str, run: Run, measures: Measures) -> dict[str, float]:
    if not measures.size:
        raise plait.ArgumentError(f"{name} has given no batch in epoch {run.epoch + 1}.")
    return measures.means
