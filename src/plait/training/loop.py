"""The loop over epochs and batches."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import plait
from plait.optim import Optimizer
from plait.settings import count
from plait.state.module import Module
from plait.training.feeding import batches_of, require_batches
from plait.training.history import History, Measures, append, copied, joined, rows
from plait.training.progress import Progress
from plait.training.ranks import Ranks
from plait.training.run import Run
from plait.training.steps import Loss, Steps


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
) -> History:
    """Trains `net` until it has gone through the batches of `data` `epochs` times.

    `loss(net, *batch)` returns the mean loss, or that and a dict of metrics. `after_epoch(history)` stops the run by
    returning True. The folder `checkpoint` is written after each epoch and each `checkpoint_every` steps, and a run
    that finds one there resumes it. With an mpi4py `comm`, each rank gives its own part of every batch.
    """
    _require_parts(net, loss, opt, after_epoch)
    require_batches("data", data, count("epochs", epochs, least=0))
    if validation is not None:
        require_batches("validation", validation, epochs)
    folder, ranks = _folder(checkpoint, checkpoint_every), Ranks(comm)
    steps, report = Steps(net, loss, opt, ranks, threads), Progress(epochs, data, shown=progress and not ranks.rank)
    run = Run(net, opt, steps, ranks, folder)
    history = run.history
    if run.step:
        report.say(f"resuming after step {run.step}")
    for epoch in range(run.epoch, epochs):
        batches = run.remaining(data)
        with _training(net), report.epoch(epoch, run.step - run.epoch_start) as advance:
            while measures := steps.train(batches):
                append(history.steps, measures)
                run.require_finite("loss", measures["loss"])
                advance(measures["loss"])
                if checkpoint_every and run.step % checkpoint_every == 0:
                    run.save()
        means = _means("data", epoch, joined(rows(history.steps, run.epoch_start)))
        run.share_statistics()
        if validation is not None:
            checked = _means("validation", epoch, steps.validate(batches_of(validation, epoch)))
            run.require_finite("validation loss", checked["loss"])
            means |= {f"val_{name}": mean for name, mean in checked.items()}
        append(history.epochs, {"step": run.step} | means)
        report.summarize(epoch, means)
        # The history tells the place in the data, so a change to it would spoil the run and its checkpoint.
        stops = after_epoch is not None and any(ranks.each(lambda: bool(after_epoch(copied(history)))))
        run.save()
        if stops:
            break
    return history


def _require_parts(net: Any, loss: Any, opt: Any, after_epoch: Any) -> None:
    if not (isinstance(net, Module) and callable(loss) and isinstance(opt, Optimizer)):
        got = ", ".join(type(part).__name__ for part in (net, loss, opt))
        raise plait.DTypeError(f"fit takes a module, a loss function and an optimiser, in that order, but got {got}.")
    if not (after_epoch is None or callable(after_epoch)):
        raise plait.DTypeError(f"after_epoch must be a function of the history, but got {after_epoch!r}.")
    if not net.trainable_parameters():
        raise plait.ArgumentError(f"the {type(net).__name__} has no parameter to train, or all are frozen.")


def _folder(checkpoint: Any, every: int | None) -> Path | None:
    if every is not None and count("checkpoint_every", every) and checkpoint is None:
        raise plait.ArgumentError("checkpoint_every needs a checkpoint folder.")
    if not (checkpoint is None or isinstance(checkpoint, str | os.PathLike)):
        raise plait.DTypeError(f"checkpoint must be the path of a folder, but got {checkpoint!r}.")
    return None if checkpoint is None else Path(checkpoint)


@contextmanager
def _training(net: Module) -> Iterator[None]:
    """Switches a network that is in eval mode. If only parts of it are, as frozen ones often are, they stay so."""
    modes = [(module, module.training) for module in net.modules().values()]
    if not net.training:
        net.train()
    try:
        yield
    finally:
        for module, mode in modes:
            module.training = mode


def _means(name: str, epoch: int, measures: Measures) -> Measures:
    if not measures.pop("size"):
        raise plait.ArgumentError(f"{name} has given no batch in epoch {epoch + 1}.")
    return measures
