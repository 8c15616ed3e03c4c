"""Decision trees as flat tables, which all rows walk through all trees at once, without a branch.

Every test becomes `column >= threshold`. That is false for NaN, so each test is turned until its false side is
the one that missing values take. The columns are the features, their negatives, and one flag for each set that
a feature is looked up in. Test `i` leads to slot `2 * i` if false and to the next if true, and a slot repeats the
test that follows it. A leaf's slot leads to itself, by a threshold of NaN.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from plait import ops
from plait.formats.onnx.operators.ml.domain import malformed
from plait.ir import dtypes, sizes
from plait.ir.dtypes import Array, DType
from plait.ops import Complaint, Padding, Span, Tensor

#: In the order in which TreeEnsemble numbers them.
MODES = ("BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ", "BRANCH_MEMBER")
_LEQ, _LT, _GTE, _GT, _EQ, _NEQ, MEMBER = range(len(MODES))
# A slot's column and its next slot share one word, which saves a gather.
_SLOT_BITS = 32
_LEVELS_A_TURN = 4
# Trees that are done drop out of the walk, once they are this share of those still in it.
_WORTH_DROPPING = 0.2
# Rows go through in blocks of about this many walks, whose slots then stay in the second-level cache.
_WALKS_A_BLOCK = 1 << 15


class Forest(NamedTuple):
    """Tests are numbered from 0, and the leaves go on from there."""

    modes: Array
    features: Array
    thresholds: Array
    missing_is_true: Array
    if_true: Array
    if_false: Array
    roots: Array
    leaf_count: int
    #: The set of each test whose mode is `MEMBER`.
    members: Mapping[int, Sequence[float]]


class _Set(NamedTuple):
    feature: int
    values: tuple[float, ...]
    has_missing: bool


def _levels(operation: str, forest: Forest) -> Iterator[Array]:
    """The tests that have at least one test on a path down from them, themselves included, then two, and so on."""
    count = len(forest.modes)
    sides, tests = np.minimum([forest.if_true, forest.if_false], count), np.arange(count)
    while tests.size:
        yield tests
        (is_high := np.zeros(count + 1, bool))[tests] = True
        higher = tests[is_high[sides[:, tests]].any(0)]
        if higher.size == tests.size:
            raise malformed(operation, "trees", "nodes that lead to one another in a circle")
        tests = higher


def greatest_below(operation: str, forest: Forest, by_leaf: Array, step: int = 0) -> Array:
    """For each tree, the greatest of its leaves' numbers, to which each test on the way up adds `step`."""
    numbers = np.concatenate([np.full(len(forest.modes), by_leaf.min()), by_leaf])
    for tests in _levels(operation, forest):
        numbers[tests] = np.maximum(numbers[forest.if_true[tests]], numbers[forest.if_false[tests]]) + step
    return numbers[forest.roots]


def _uniform_tests(forest: Forest, width: int, dtype: DType) -> tuple[Array, Array, Array, list[_Set]]:
    """Each test's column, its threshold, and whether its sides change places. Then the sets that are flagged."""
    modes, turned, given = forest.modes, forest.missing_is_true.copy(), forest.thresholds.astype(dtype)
    downwards, strict = (modes <= _LT) ^ turned, np.isin(modes, (_LT, _GT)) ^ turned
    thresholds = np.where(downwards, -given, given)
    with np.errstate(over="ignore", under="ignore"):
        above = np.where(thresholds == np.inf, np.nan, np.nextafter(thresholds, dtype.type(np.inf)))
    thresholds = np.where(np.isnan(given) & turned, -np.inf, np.where(strict, above, thresholds)).astype(dtype)
    columns = forest.features + width * downwards
    sets: dict[_Set, int] = {}
    for i in np.flatnonzero(modes >= _EQ).tolist():
        values = tuple(forest.members[i]) if modes[i] == MEMBER else (given[i].item(),)
        wanted = _Set(int(forest.features[i]), values, bool(turned[i] and modes[i] != _NEQ))
        columns[i], thresholds[i], turned[i] = 2 * width + sets.setdefault(wanted, len(sets)), 1, modes[i] == _NEQ
    return columns, thresholds, turned, list(sets)


def _flags(rows: Tensor, sets: Sequence[_Set]) -> Tensor:
    """[row, set]: 1 where the row's feature is in the set."""
    table = np.full((max(len(item.values) for item in sets), len(sets)), np.nan, rows.dtype)
    for i, item in enumerate(sets):
        table[: len(item.values), i] = item.values
    x = ops.lookup(rows, ops.asarray([item.feature for item in sets]), 1)
    found = ops.sum(x[:, None] == ops.constant(table), 1) > 0
    return (found | (ops.isnan(x) & ops.asarray([item.has_missing for item in sets]))).astype(rows.dtype)


class Walker:
    """The tables of a forest, for features of `dtype`."""

    def __init__(self, operation: str, forest: Forest, dtype: DType) -> None:
        if forest.features.min(initial=0) < 0:
            raise malformed(operation, "features numbered from 0", forest.features.min())
        count, heights = len(forest.modes), greatest_below(operation, forest, np.zeros(forest.leaf_count, int), 1)
        #: The trees in the order in which they are walked: the highest first.
        self.trees = np.argsort(-heights, kind="stable")
        self._operation, self._heights, self._first_root = operation, heights[self.trees], 2 * count
        self._width = int(forest.features.max(initial=0)) + 1
        columns, thresholds, turned, self._sets = _uniform_tests(forest, self._width, dtype)
        sides = np.stack([forest.if_false, forest.if_true], 1)
        nodes = np.append(np.where(turned[:, None], sides[:, ::-1], sides), forest.roots[self.trees])
        tests, onwards = np.minimum(nodes, count), np.where(nodes < count, 2 * nodes, np.arange(len(nodes)))
        self._words = ops.constant(np.append(columns, 0)[tests] << _SLOT_BITS | onwards)
        self._thresholds = ops.constant(np.append(thresholds, dtype.type(np.nan))[tests])
        #: The leaf of each slot where a walk can end.
        self.leaves = np.maximum(nodes - count, 0)

    def walk(self, rows: Tensor, tally: Callable[[Tensor], Tensor]) -> Tensor:
        """`tally` makes [row, target] of the slots where the walks end, which are [row, tree]."""
        complaint = Complaint(self._operation, f"at least {self._width} features", (rows.type,))
        ops.require_at_most(self._width, rows.shape[1], complaint)
        count, rows = rows.shape[0], ops.strided_slice(rows, {1: Span(0, self._width)})
        blocks = sizes.ceil_divide(count, sizes.ceil_divide(_WALKS_A_BLOCK, len(self.trees)))
        length = sizes.ceil_divide(count, sizes.maximum(blocks, 1))
        rows = ops.reshape(ops.pad(rows, {0: Padding(high=blocks * length - count)}), (blocks, length, self._width))
        _, (results,) = ops.scan(lambda _, block: ([], [tally(self._ends(block[0]))]), [], [rows], blocks)
        return ops.strided_slice(ops.reshape(results, (blocks * length, results.shape[2])), {0: Span(0, count)})

    def _ends(self, rows: Tensor) -> Tensor:
        columns = ops.concat([rows, -rows, *([_flags(rows, self._sets)] if self._sets else [])], 1)
        walking, level, done = len(self.trees), 0, list[Tensor]()
        slots = ops.broadcast_to(ops.iota(walking) + self._first_root, (rows.shape[0], walking))
        for height in np.unique(self._heights).tolist():
            if (left := int((self._heights > height).sum())) <= (1 - _WORTH_DROPPING) * walking:
                slots, ended = ops.split(self._descend(columns, slots, height - level), [left, walking - left], 1)
                walking, level, done = left, height, [ended, *done]
        return ops.concat(done, 1)

    def _descend(self, columns: Tensor, slots: Tensor, levels: int) -> Tensor:
        if levels > 2 * _LEVELS_A_TURN:
            iterations, levels = divmod(levels, _LEVELS_A_TURN)
            (slots,), _ = ops.scan(
                lambda at, _: ([self._descend(columns, at[0], _LEVELS_A_TURN)], []), [slots], [], iterations
            )
        for _level in range(levels):
            word = ops.lookup(self._words, slots, 0)
            passed = ops.gather(columns, word >> _SLOT_BITS, 1) >= ops.lookup(self._thresholds, slots, 0)
            slots = (word & (2**_SLOT_BITS - 1)) + passed.astype(dtypes.int64)
        return slots
