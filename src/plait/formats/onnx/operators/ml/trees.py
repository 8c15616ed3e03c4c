"""Tree ensembles: the three ways to list them, and what their leaves' votes come to."""

from typing import Any, NamedTuple

import numpy as np

from plait import ops
from plait.formats.onnx.operators.ml.domain import (
    TRANSFORMS,
    Floats,
    Ints,
    Strings,
    both_classes,
    converts,
    looked_up,
    malformed,
    one_of,
    require_equal_lengths,
    rows_of,
    transformed,
)
from plait.formats.onnx.operators.ml.forest import MEMBER, MODES, Forest, Walker, greatest_below
from plait.formats.source.arguments import chosen, require_at_least, require_length
from plait.formats.source.signatures import with_attributes_of
from plait.formats.source.values import AnyTensor
from plait.ir import dtypes
from plait.ir.dtypes import Array
from plait.ops import Tensor

#: In the order in which TreeEnsemble numbers them.
_AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")
_MOST_VOTES = 1 << 30


class _Votes(NamedTuple):
    leaves: Array
    targets: Array
    weights: Array


def _ints(values: Ints) -> Array:
    return np.array(values, dtypes.int64)


def _within(operation: str, what: str, numbers: Array, count: int) -> Array:
    if (outside := numbers[(numbers < 0) | (numbers >= count)]).size:
        raise malformed(operation, f"{what} from 0 up to {count}", outside[0])
    return numbers


def _targets_by_tree(operation: str, forest: Forest, table: Array) -> Array | None:
    """The one target that each tree adds to, as in boosting, or None if some tree adds to several."""
    numbers = np.broadcast_to(np.arange(len(table))[:, None], table.shape)
    last = greatest_below(operation, forest, numbers.max(0, where=table != 0, initial=0))
    first = -greatest_below(operation, forest, -numbers.min(0, where=table != 0, initial=len(table)))
    return last if (first >= last).all() else None


def _scores(operation: str, x: Tensor, forest: Forest, votes: _Votes, targets: int, aggregate: str) -> Tensor:
    """[row, target]. A target without a vote scores 0."""
    chosen(operation, "aggregate_function", aggregate, _AGGREGATES)
    counts = (len(forest.roots), forest.leaf_count, targets)
    require_at_least(operation, "the numbers of trees, leaves and targets", min(counts), 1)
    if forest.leaf_count * targets > _MOST_VOTES:
        raise malformed(operation, f"at most {_MOST_VOTES} leaves times targets", forest.leaf_count * targets)
    rows = rows_of(operation, x)
    rows = rows.astype(dtype := dtypes.promote(rows.dtype, forest.thresholds.dtype))
    join, unvoted = {"MIN": (np.minimum, np.inf), "MAX": (np.maximum, -np.inf)}.get(aggregate, (np.add, 0.0))
    table = np.full((targets, forest.leaf_count), unvoted, dtype)
    join.at(table, (_within(operation, "targets", votes.targets, targets), votes.leaves), votes.weights)
    walker = Walker(operation, forest, dtype)

    def cast(slots: Tensor) -> Tensor:
        """[row, target, tree]."""
        return ops.moveaxis(ops.lookup(ops.constant(table[:, walker.leaves]), slots, 1), 0, 1)

    if join is not np.add:
        extreme = walker.walk(rows, lambda slots: (ops.min if aggregate == "MIN" else ops.max)(cast(slots), 2))
        return ops.where(extreme == unvoted, 0, extreme)

    def total(slots: Tensor) -> Tensor:
        """With digits to spare, classes that have equal votes tie, in whatever order those are added."""
        if targets == 1 or not np.isfinite(table).all() or (own := _targets_by_tree(operation, forest, table)) is None:
            return ops.sum(cast(slots).astype(dtypes.float64), 2)
        weights = ops.lookup(ops.constant(table.sum(0)[walker.leaves]), slots, 0).astype(dtypes.float64)
        return weights @ ops.constant((own[walker.trees, None] == np.arange(targets)).astype(dtypes.float64))

    return (walker.walk(rows, total) / (len(forest.roots) if aggregate == "AVERAGE" else 1)).astype(dtype)


@converts("TreeEnsemble")
def tree_ensemble(
    x: Tensor,
    *,
    leaf_targetids: Ints,
    leaf_weights: Array,
    nodes_falseleafs: Ints,
    nodes_falsenodeids: Ints,
    nodes_featureids: Ints,
    nodes_modes: Array,
    nodes_splits: Array,
    nodes_trueleafs: Ints,
    nodes_truenodeids: Ints,
    tree_roots: Ints,
    aggregate_function: int = 1,
    membership_values: Array | None = None,
    n_targets: int = 1,
    nodes_hitrates: Array | None = None,
    nodes_missing_value_tracks_true: Ints = (),
    post_transform: int = 0,
) -> Tensor:
    """`nodes_hitrates` is a hint for code that branches."""
    name, count = "TreeEnsemble", len(nodes_featureids)
    modes, splits, weights = nodes_modes.reshape(-1), nodes_splits.reshape(-1), leaf_weights.reshape(-1)
    missing = nodes_missing_value_tracks_true or [0] * count
    require_equal_lengths(name, features=nodes_featureids, modes=modes, splits=splits, rules_for_missing=missing)
    require_equal_lengths(name, targets=leaf_targetids, weights=weights)

    def children(ids: Ints, are_leaves: Ints) -> Array:
        require_equal_lengths(name, features=nodes_featureids, children=ids, leaf_flags=are_leaves)
        numbers, is_leaf = _ints(ids), _ints(are_leaves) != 0
        _within(name, "nodes", numbers[~is_leaf], count)
        numbers[is_leaf] = _within(name, "leaves", numbers[is_leaf], len(weights)) + count
        return numbers

    # NaN ends each set.
    listed = np.empty(0) if membership_values is None else membership_values.reshape(-1).astype(dtypes.float64)
    sets = [part[~np.isnan(part)].tolist() for part in np.split(listed, np.flatnonzero(np.isnan(listed[:-1])) + 1)]
    owners = np.flatnonzero(_within(name, "modes", modes, len(MODES)) == MEMBER).tolist()
    require_length(name, "sets in membership_values", sets if listed.size else [], len(owners))
    forest = Forest(
        modes=modes,
        features=_ints(nodes_featureids),
        thresholds=splits,
        missing_is_true=_ints(missing) != 0,
        if_true=children(nodes_truenodeids, nodes_trueleafs),
        if_false=children(nodes_falsenodeids, nodes_falseleafs),
        roots=_within(name, "roots", _ints(tree_roots), count),
        leaf_count=len(weights),
        members=dict(zip(owners, sets, strict=False)),
    )
    aggregate, transform = (
        names[_within(name, what, _ints([code]), len(names)).item()]
        for what, code, names in (
            ("aggregate_function", aggregate_function, _AGGREGATES),
            ("post_transform", post_transform, TRANSFORMS),
        )
    )
    votes = _Votes(np.arange(len(weights)), _ints(leaf_targetids), weights)
    return transformed(name, _scores(name, x, forest, votes, n_targets, aggregate), transform).astype(x.dtype)


def _floats(values: Floats, as_tensor: Array | None) -> Array:
    return np.array(values, dtypes.float32) if as_tensor is None else as_tensor.reshape(-1)


def _listed(
    operation: str,
    voters: tuple[Ints, Ints],
    targets: Ints,
    weights: Array,
    *,
    nodes_falsenodeids: Ints = (),
    nodes_featureids: Ints = (),
    nodes_hitrates: Floats = (),
    nodes_hitrates_as_tensor: Array | None = None,
    nodes_missing_value_tracks_true: Ints = (),
    nodes_modes: Strings = (),
    nodes_nodeids: Ints = (),
    nodes_treeids: Ints = (),
    nodes_truenodeids: Ints = (),
    nodes_values: Floats = (),
    nodes_values_as_tensor: Array | None = None,
) -> tuple[Forest, _Votes]:
    """The older form, in which a node is named by its tree and its number there. A tree's first node is its root."""
    trees, thresholds = _ints(nodes_treeids), _floats(nodes_values, nodes_values_as_tensor)
    missing = nodes_missing_value_tracks_true or [0] * len(trees)
    require_equal_lengths(operation, trees=trees, nodes=nodes_nodeids, modes=nodes_modes, features=nodes_featureids)
    require_equal_lengths(operation, trees=trees, values=thresholds, rules_for_missing=missing)
    require_equal_lengths(operation, trees=trees, true_sides=nodes_truenodeids, false_sides=nodes_falsenodeids)
    require_equal_lengths(operation, trees=voters[0], nodes=voters[1], targets=targets, weights=weights)
    known = (*MODES[:MEMBER], "LEAF")
    codes = {mode: known.index(chosen(operation, "each mode", mode, known)) for mode in set(nodes_modes)}
    modes = _ints([codes[mode] for mode in nodes_modes])
    is_test = modes != known.index("LEAF")
    count = int(is_test.sum())
    numbers = np.where(is_test, np.cumsum(is_test), count + np.cumsum(~is_test)) - 1
    by_name = dict(zip(zip(nodes_treeids, nodes_nodeids, strict=True), numbers.tolist(), strict=True))
    if len(by_name) != len(trees):
        raise malformed(operation, "each node to be listed once", "one that is listed twice")

    def numbered(tree_ids: Array, node_ids: Array) -> Array:
        try:
            return _ints([by_name[name] for name in zip(tree_ids.tolist(), node_ids.tolist(), strict=True)])
        except KeyError as error:
            need = "references to nodes that it lists"
            raise malformed(operation, need, "one to node {1} of tree {0}".format(*error.args[0])) from None

    forest = Forest(
        modes=modes[is_test],
        features=_ints(nodes_featureids)[is_test],
        thresholds=thresholds[is_test],
        missing_is_true=_ints(missing)[is_test] != 0,
        if_true=numbered(trees[is_test], _ints(nodes_truenodeids)[is_test]),
        if_false=numbered(trees[is_test], _ints(nodes_falsenodeids)[is_test]),
        roots=numbers[np.unique(trees, return_index=True)[1]],
        leaf_count=len(trees) - count,
        members={},
    )
    leaves = numbered(*map(_ints, voters)) - count
    # Old exporters also list votes for nodes that are no leaves, which never count.
    return forest, _Votes(*(values[leaves >= 0] for values in (leaves, _ints(targets), weights)))


def _with_base(operation: str, scores: Tensor, base: Array) -> Tensor:
    if not base.size:
        return scores
    ops.require_equal(base.size, scores.shape[1], ops.Complaint(operation, "a base value for each score", (base.size,)))
    return scores + ops.constant(base).astype(scores.dtype)


@converts("TreeEnsembleRegressor")
@with_attributes_of(_listed)
def tree_ensemble_regressor(
    x: Tensor,
    *,
    aggregate_function: str = "SUM",
    base_values: Floats = (),
    base_values_as_tensor: Array | None = None,
    n_targets: int = 1,
    post_transform: str = "NONE",
    target_ids: Ints = (),
    target_nodeids: Ints = (),
    target_treeids: Ints = (),
    target_weights: Floats = (),
    target_weights_as_tensor: Array | None = None,
    **nodes: Any,
) -> Tensor:
    name, weights = "TreeEnsembleRegressor", _floats(target_weights, target_weights_as_tensor)
    forest, votes = _listed(name, (target_treeids, target_nodeids), target_ids, weights, **nodes)
    scores = _scores(name, x, forest, votes, n_targets, aggregate_function)
    scores = _with_base(name, scores, _floats(base_values, base_values_as_tensor))
    return transformed(name, scores, post_transform).astype(dtypes.float32)


@converts("TreeEnsembleClassifier")
@with_attributes_of(_listed)
def tree_ensemble_classifier(
    x: Tensor,
    *,
    base_values: Floats = (),
    base_values_as_tensor: Array | None = None,
    class_ids: Ints = (),
    class_nodeids: Ints = (),
    class_treeids: Ints = (),
    class_weights: Floats = (),
    class_weights_as_tensor: Array | None = None,
    classlabels_int64s: Ints = (),
    classlabels_strings: Strings = (),
    post_transform: str = "NONE",
    **nodes: Any,
) -> list[AnyTensor]:
    name, weights = "TreeEnsembleClassifier", _floats(class_weights, class_weights_as_tensor)
    labels = one_of(name, classlabels_int64s=classlabels_int64s, classlabels_strings=classlabels_strings)
    forest, votes = _listed(name, (class_treeids, class_nodeids), class_ids, weights, **nodes)
    base = _floats(base_values, base_values_as_tensor)
    if len(labels) == 2 and len(set(class_ids)) == 1:
        # Whichever class the votes name, they speak for the second.
        votes = votes._replace(targets=np.zeros_like(votes.targets))
        score = _with_base(name, _scores(name, x, forest, votes, 1, "SUM"), base[-1:])
        is_probability = bool((weights >= 0).all()) and post_transform in ("NONE", "PROBIT")
        winners = score[:, 0] > (0.5 if is_probability else 0)
        scores = both_classes(name, score, post_transform, is_probability=is_probability)
    else:
        raw = _with_base(name, _scores(name, x, forest, votes, len(labels), "SUM"), base)
        winners, scores = ops.argmax(raw, 1), transformed(name, raw, post_transform)
    return [looked_up(labels, winners), scores.astype(dtypes.float32)]
