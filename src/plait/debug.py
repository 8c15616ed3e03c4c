"""Looking at values and gradients from inside compiled and transformed code."""

import builtins
from collections.abc import Callable
from typing import Any

from plait import ops
from plait.api.trees import Tree
from plait.ops.callbacks import REPORT_COTANGENT

__all__ = ["observe", "observe_gradient", "print", "print_gradient"]


def observe(function: Callable[..., object], *values: Any) -> None:
    """Calls `function` with the values as NumPy arrays, each time this point is reached.

    Under `vmap` it is called for each member of the batch.
    """
    tree = Tree(values)
    ops.report(lambda *arrays: function(*tree.holding(arrays)), tree.tensors)


def observe_gradient(function: Callable[[Any], object], x: Any) -> ops.Tensor:
    """Returns `x`. A reverse derivative calls `function` with the gradient that flows into the returned tensor."""
    return ops.apply(REPORT_COTANGENT, ops.asarray(x), function=function)


def print(template: str, *values: Any) -> None:
    """Prints `template.format(*values)`, each time this point is reached."""
    observe(lambda *arrays: builtins.print(template.format(*arrays)), *values)


def print_gradient(template: str, x: Any) -> ops.Tensor:
    """Returns `x`. A reverse derivative prints `template.format(gradient)`."""
    return observe_gradient(lambda gradient: builtins.print(template.format(gradient)), x)
