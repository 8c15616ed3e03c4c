"""What has been measured during a run."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

#: The number of examples under "size", and the means over them of the loss and of each metric.
Measures: TypeAlias = dict[str, float]
Table: TypeAlias = dict[str, list[float]]


@dataclass
class History:
    """Two tables, each a dict of equally long lists, as `matplotlib` and `pandas` take them.

    `steps` has "loss", each metric, and the "size" of the batch. `epochs` has their means, the same with "val_" in
    front for the validation data, and the "step" at which the epoch ended.
    """

    steps: Table = field(default_factory=dict, repr=False)
    epochs: Table = field(default_factory=dict)


def copied(history: History) -> History:
    return History(*({name: list(column) for name, column in table.items()} for table in vars(history).values()))


def length(table: Table) -> int:
    return max(map(len, table.values()), default=0)


def append(table: Table, row: Mapping[str, float]) -> None:
    """A run may be resumed with other metrics. What was not measured is NaN."""
    for name in row:
        if name not in table:
            table[name] = [math.nan] * length(table)
    for name, column in table.items():
        column.append(row.get(name, math.nan))


def rows(table: Table, start: int) -> Iterable[Measures]:
    return ({name: column[i] for name, column in table.items()} for i in range(start, length(table)))


def joined(parts: Iterable[Measures]) -> Measures:
    """The measures of several batches as those of one."""
    size: float = 0
    totals = dict[str, float]()
    for part in parts:
        size += part["size"]
        for name, mean in part.items():
            totals[name] = totals.get(name, 0) + mean * part["size"]
    return {name: total / size for name, total in totals.items()} | {"size": size} if size else {"size": 0}
