"""The arguments of one call of a jitted function, sorted into what code can take and what it must be made for."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, cast

import optree

from plait import ops
from plait.api.devices import Host
from plait.api.snapshots import Same, Snapshots
from plait.api.trees import is_tensor_like
from plait.errors import DTypeError
from plait.ir import dtypes
from plait.ir.dtypes import Array
from plait.ops import Tensor
from plait.state.module import Module
from plait.state.variable import Variable

_LEAST, _GREATEST = dtypes.limits(dtypes.int64)


class Call:
    """Arrays, Python numbers, and the `family`: everything else about the arguments, sizes apart."""

    def __init__(self, args: Sequence[Any], kwargs: dict[str, Any], device: Host, snapshots: Snapshots) -> None:
        # The structure ignores the order of a dict's keys, but a function may not.
        orders: list[tuple[Hashable, ...]] = []

        def note_order(item: Any) -> bool:
            if isinstance(item, dict):
                orders.append(tuple(item))
            return False

        self._leaves, self._spec = optree.tree_flatten((args, kwargs), is_leaf=note_order)
        self.arrays: list[Array] = []
        self.numbers: list[float] = []
        described: list[Any] = []
        for leaf in self._leaves:
            if isinstance(leaf, Module):
                described.append(snapshots.of(leaf))
            elif _is_number(leaf):
                self.numbers.append(leaf)
                described.append(type(leaf))
            elif _is_array(leaf):
                self.arrays.append(device.ready(leaf))
                described.append((self.arrays[-1].dtype, self.arrays[-1].ndim))
            else:
                described.append(_static(leaf))
        self.family = (self._spec, tuple(orders), *described)

    def apply(self, function: Any, arrays: Sequence[Tensor], numbers: Sequence[Any]) -> Any:
        """Calls `function` with other values in the places of the arrays and numbers."""
        each_array, each_number = iter(arrays), iter(numbers)
        leaves = [next(each_number) if _is_number(x) else next(each_array) if _is_array(x) else x for x in self._leaves]
        args, kwargs = self._spec.unflatten(leaves)
        return function(*args, **kwargs)

    def summary(self) -> "Summary":
        return Summary(self.family, [array.shape for array in self.arrays], self.numbers)


class Summary(NamedTuple):
    """A call without its arrays, to be kept."""

    family: tuple[Hashable, ...]
    shapes: list[tuple[int, ...]]
    numbers: list[float]


def _is_number(leaf: Any) -> bool:
    return type(leaf) is float or (type(leaf) is int and _LEAST <= leaf <= _GREATEST)


def _is_array(leaf: Any) -> bool:
    return is_tensor_like(leaf) and type(leaf) not in (bool, int) and not isinstance(leaf, Variable)


def _static(leaf: Any) -> Hashable:
    if isinstance(leaf, Variable):
        return Same(leaf)
    try:
        hash(leaf)
    except TypeError:
        raise ops.complain(
            "jit", "arguments that are arrays, or else can be hashed", f"a {type(leaf).__name__}", kind=DTypeError
        ) from None
    return cast(Hashable, (type(leaf), leaf))
