"""Looking inside: at a model's nodes, cost and time, at where it goes wrong, and at values in the middle of a run."""

import builtins
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from plait import diagnostics, ops, settings
from plait.api.trees import Tree
from plait.errors import NotFiniteError
from plait.inspection.comparing import compare
from plait.inspection.finite import check_finite
from plait.inspection.inspecting import inspect
from plait.inspection.profiling import profile
from plait.ops.callbacks import REPORT_COTANGENT

__all__ = [
    "NotFiniteError", "check_finite", "compare", "inspect", "limit_rewrites", "observe", "observe_gradient", "print",
    "print_gradient", "profile",
]  # fmt: skip


def observe(function: Callable[..., object], *values: Any) -> None:
    """Calls `function` with the values as NumPy arrays, each time this point is reached.

    Under `vmap` it is called for each member of the batch.
    """
    settings.require_functions("observe", function)
    tree = Tree(values)
    ops.report(lambda *arrays: function(*tree.holding(arrays)), tree.tensors)


def observe_gradient(function: Callable[[Any], object], x: Any) -> ops.Tensor:
    """Returns `x`. A reverse derivative calls `function` with the gradient that flows into the returned tensor."""
    settings.require_functions("observe_gradient", function)
    return ops.apply(REPORT_COTANGENT, ops.asarray(x), function=function)


def print(template: str, *values: Any) -> None:
    """Prints `template.format(*values)`, each time this point is reached."""
    observe(lambda *arrays: builtins.print(template.format(*arrays)), *values)


def print_gradient(template: str, x: Any) -> ops.Tensor:
    """Returns `x`. A reverse derivative prints `template.format(gradient)`."""
    return observe_gradient(lambda gradient: builtins.print(template.format(gradient)), x)


@contextmanager
def limit_rewrites(count: int) -> Iterator[None]:
    """Each compilation inside makes only its first `count` optional rewrites, so that a bad one can be bisected."""
    token = diagnostics.rewrite_limit.set(settings.count("count", count, least=0))
    try:
        yield
    finally:
        diagnostics.rewrite_limit.reset(token)
