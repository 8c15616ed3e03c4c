"""The compiled work on one batch: a training step, alone or with other ranks, and validation."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

import plait
from plait import Tensor
from plait.optim import Optimizer
from plait.optim.gradients import working_type
from plait.state.module import Module, evaluating
from plait.training.checkpoints import undone
from plait.training.feeding import Batch
from plait.training.history import Measures, joined
from plait.training.ranks import Ranks

Loss: TypeAlias = Callable[..., Any]
_RESERVED = ("loss", "size", "step")


class Steps:
    """A step is one native call. With several ranks it is two, and the gradients are summed between them."""

    def __init__(self, net: Module, loss: Loss, opt: Optimizer, ranks: Ranks, threads: int | None) -> None:
        self._net, self._loss, self._opt, self._ranks = net, loss, opt, ranks
        self._learn, self._update, self._evaluate = (
            plait.jit(function, threads=threads) for function in (self._learning, self._updating, self._evaluating)
        )
        #: The shapes of the batches for which the step has been compiled, in order.
        self.compiled_for: list[list[list[int]]] = []
        #: Those of the run that this one resumes.
        self.inherited: list[list[list[int]]] = []
        self.last_batch: Batch | None = None
        self._gradient: Tensor | None = None
        self._was_traced = False

    def train(self, batches: Iterator[Batch]) -> Measures | None:
        """Learns from the next batch of each rank. None if no rank has one."""
        self._gradient = None
        parts = [part for part in self._ranks.each(lambda: self._take(next(batches, None))) if part]
        if not parts:
            return None
        measures = parts[0] if len(parts) == 1 else joined(parts)
        if not measures["size"]:
            raise plait.ArgumentError("the data has given a batch of no examples.")
        if self._ranks.count > 1:
            parameters = self._net.trainable_parameters().values()
            own = self._gradient
            flat = np.zeros(sum(p.size for p in parameters), self._flat_type()) if own is None else np.asarray(own)
            self._update(self._net, self._opt, self._ranks.total(flat), np.array(1 / measures["size"], flat.dtype))
        return measures

    def validate(self, batches: Iterator[Batch]) -> Measures:
        def measure(batch: Batch) -> Measures:
            return _measures(batch, batch.given_to(lambda *given: self._evaluate(self._net, *given)))

        return joined(self._ranks.each(lambda: joined(measure(batch) for batch in batches if batch.size)))

    def _take(self, batch: Batch | None) -> Measures | None:
        self.last_batch = batch
        if batch is None or not batch.size:
            return None if batch is None else {"size": 0}
        if self.inherited:
            self._rehearse(batch)
        values, self._gradient = self._run(batch)
        return _measures(batch, values)

    def _run(self, batch: Batch) -> Any:
        self._was_traced = False
        # As an array, the size is no reason to compile again.
        size = np.array(batch.size)
        result = batch.given_to(lambda *given: self._learn(self._net, self._opt, size, *given))
        if self._was_traced and batch.shapes not in self.compiled_for:
            self.compiled_for.append(batch.shapes)
        return result

    def _rehearse(self, batch: Batch) -> None:
        """Compiles as the resumed run did, for code with a size fixed may round otherwise than code with it free."""
        wanted, self.inherited = self.inherited, []
        wanted = [shapes for shapes in wanted if list(map(len, shapes)) == list(map(len, batch.shapes))]
        if wanted != [batch.shapes]:
            with undone(self._net, self._opt):
                for shapes in wanted:
                    self._run(_resized(batch, shapes))

    def _learning(self, net: Module, opt: Optimizer, size: Tensor, *batch: Any) -> Any:
        self._was_traced = True
        (_, values), grads = plait.value_and_grad(self._measured, has_aux=True)(net, *batch)
        if self._ranks.count == 1:
            opt.update(net, grads)
            return values, None
        flat = [grads[name].reshape(-1).astype(self._flat_type()) for name in net.trainable_parameters()]
        return values, plait.concat(flat) * size.astype(self._flat_type())

    def _updating(self, net: Module, opt: Optimizer, total: Tensor, scale: Tensor) -> None:
        grads, end = {}, 0
        for name, p in net.trainable_parameters().items():
            start, end = end, end + int(p.size)
            grads[name] = total[start:end].reshape(p.shape) * scale
        opt.update(net, grads)

    def _evaluating(self, net: Module, *batch: Any) -> Any:
        with evaluating():
            return self._measured(net, *batch)[1]

    def _measured(self, net: Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Tensor, dict[str, Any]]:
        result = self._loss(net, *args, **kwargs)
        value, metrics = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
        if not isinstance(metrics, Mapping) or not isinstance(value, Tensor):
            raise plait.DTypeError(f"the loss must return a Tensor, or that and a dict of metrics, but got {result!r}.")
        for name, metric in metrics.items():
            if not isinstance(name, str) or name in _RESERVED or name.startswith("val_"):
                raise plait.ArgumentError(f"a metric cannot be called {name!r}.")
            if (x := plait.asarray(metric)).ndim:
                raise plait.ShapeError(f"the metric {name!r} must be one number, such as a mean, but is a {x.type}.")
        return value, {"loss": value, **metrics}

    def _flat_type(self) -> Any:
        return np.result_type(*{working_type(p) for p in self._net.trainable_parameters().values()})


def _resized(batch: Batch, shapes: Sequence[Sequence[int]]) -> Batch:
    try:
        return batch._replace(arrays=list(map(np.resize, batch.arrays, shapes)))
    except (MemoryError, OverflowError, ValueError):
        raise plait.OutOfMemoryError(f"a batch that the checkpoint tells of is too large: {shapes}.") from None


def _measures(batch: Batch, values: Mapping[str, Tensor]) -> Measures:
    # jit sorts the keys, but the loss comes first.
    return {"loss": 0.0} | {name: float(value) for name, value in values.items()} | {"size": batch.size}
