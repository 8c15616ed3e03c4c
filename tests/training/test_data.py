from functools import partial

import numpy as np
import pytest

import plait
from plait.data import batches, collate

TEN = np.arange(10)


def lists(source):
    return [batch.tolist() for batch in source]


@pytest.mark.parametrize("source", [TEN, plait.arange(10), list(range(10)), range(10), dict.fromkeys(range(10)).keys()])
def test_every_kind_of_source(source):
    assert lists(batches(source, 4)) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    assert lists(batches(source, 4, drop_last=True)) == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_columns_stay_together():
    for x, more in batches((TEN, {"double": 2 * TEN}), 3, shuffle=True):
        np.testing.assert_array_equal(more["double"], 2 * x)
    assert list(batches((TEN[:3], TEN[3:6]), 2, collate=lambda examples: examples)) == [[(0, 3), (1, 4)], [(2, 5)]]


@pytest.mark.parametrize("options", [{"source": TEN}, {"source": set(range(10)), "buffer_size": 4}])
def test_the_order_depends_on_the_seed_and_the_epoch_alone(options):
    make = partial(batches, batch_size=4, shuffle=True, **options)
    loader = make()
    first, second = lists(loader), lists(loader)
    assert first != second and sorted(np.concatenate(first)) == sorted(np.concatenate(second)) == list(range(10))
    assert lists(make()) == first != lists(make(seed=1))
    assert lists(make().epoch(1, start=1)) == second[1:]


def test_the_order_is_the_same_in_every_release():
    """A checkpoint holds only a place in it."""
    assert lists(batches(TEN, 10, shuffle=True, seed=7).epoch(3)) == [[2, 4, 7, 3, 5, 1, 8, 9, 0, 6]]
    assert lists(batches(iter(range(10)), 10, shuffle=True, seed=7, buffer_size=4).epoch(3)) == [
        [2, 1, 3, 4, 7, 8, 0, 5, 9, 6]
    ]


@pytest.mark.parametrize(("size", "drop_last"), [(4, False), (3, False), (3, True), (2, False)])
def test_shards_make_up_the_batches(size, drop_last):
    make = partial(batches, TEN, size, shuffle=True, drop_last=drop_last)
    shards = [lists(make(shard=(rank, 3))) for rank in range(3)]
    assert [len(make(shard=(rank, 3))) for rank in range(3)] == list(map(len, shards))
    for i, whole in enumerate(lists(make())):
        assert sorted(x for shard in shards if i < len(shard) for x in shard[i]) == sorted(whole)


def test_collating():
    examples = [{"ids": [1, 2, 3], "pair": (0.5, True)}, {"ids": [], "pair": (2, False)}]
    batch = collate(examples, pad=-1)
    assert batch["ids"].tolist() == [[1, 2, 3], [-1, -1, -1]] and batch["ids"].dtype == np.int64
    assert [(x.tolist(), x.dtype) for x in batch["pair"]] == [([0.5, 2], np.float32), ([True, False], np.bool_)]
    assert collate([np.uint8(1), np.uint8(2)], pad=-1).tolist() == [1, 2]


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: batches((TEN, TEN[1:]), 2), r"\[10, 9\]"),
        (lambda: batches(TEN, 0), "batch_size"),
        (lambda: batches(3, 1), "got a int"),
        (lambda: batches((TEN, 3), 1), "first axis"),
        (lambda: batches(TEN, 2, shard=(2, 2)), "rank < ranks"),
        (lambda: batches(iter(TEN), 2, shuffle=True), "buffer_size"),
        (lambda: batches(TEN, 2, buffer_size=4), "buffer_size"),
        (lambda: len(batches(iter(TEN), 2)), "not known"),
        (lambda: collate([[1], [1, 2]]), r"\[1\] and \[2\]"),
        (lambda: collate([{"a": 1}, {"b": 1}]), r"\['a'\].*\['b'\]"),
        (lambda: collate(["text"]), "text"),
        (lambda: collate(iter([1])), "a list of examples"),
        (lambda: collate([[1], [1, 2]], pad=0.5), "int64 can hold"),
        (lambda: collate([[1], [1, 2]], pad=np.nan), "int64 can hold"),
        (lambda: collate([[True], [True, False]], pad=-100), "bool can hold"),
        (lambda: collate([np.uint8([1]), np.uint8([1, 2])], pad=-1), "uint8 can hold"),
        (lambda: batches(TEN, 2, collate="pad"), "collate must be a function"),
        (lambda: batches(TEN, 2, shard=(0.0, 2)), "rank must be a whole number"),
    ],
)
def test_mistakes(mistake, words):
    with pytest.raises(plait.Error, match=words):
        mistake()
