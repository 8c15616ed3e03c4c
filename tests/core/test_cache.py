"""The disk cache gives back what was compiled, and costs only time when it cannot."""

import logging
import os
import pickle
import subprocess
import sys

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import plait
from plait import ops
from plait.cache import store
from plait.ir import sizes
from plait.ir.sizes import Symbol

X = np.ones((3, 600), np.float32)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    plait.jit(ops.exp)(X)  # The runtime is linked once a process, so it is kept out of the folder.
    monkeypatch.setenv("PLAIT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(store, "SECONDS_WORTH_KEEPING", 0)
    return tmp_path / "cache"


@pytest.fixture
def compilations(caplog):
    caplog.set_level(logging.INFO, "plait.compile")
    return lambda: sum(record.name == "plait.compile" for record in caplog.records)


def model(last=1.0, function=ops.tanh):
    """One weight is packed, and the other is large enough to be read where it lies."""
    table = np.arange(600 * 600, dtype=np.float32).reshape(600, 600) / 1e8
    table[-1, -1] = last
    weight, rows = plait.Parameter(table), plait.Parameter(table * 2)
    return plait.trace(
        lambda x, i: function(x @ weight.value + ops.take(rows.value, i)),
        x=plait.spec("float32", "n", 600),
        i=plait.spec("int64"),
    )


def assert_right(loaded, **options):
    feeds = {"x": X, "i": 599}
    assert_allclose(loaded.compile(**options).run(feeds)["output"], loaded.interpret(feeds)["output"], atol=1e-5)


def test_an_equal_model_is_not_compiled_again_and_keeps_its_errors(folder, compilations):
    assert_right(model())
    assert_right(again := model())
    with pytest.raises(IndexError, match=r"test_cache\.py:\d+(.|\n)*600 and a length of 600"):
        again.run({"x": X, "i": 600})
    assert compilations() == 1
    assert folder.stat().st_mode & 0o777 == 0o700


def test_any_difference_is_compiled_anew(folder, compilations):
    assert_right(model(), threads=1)
    assert_right(model(), threads=2)
    assert_right(model(last=-1), threads=2)
    assert_right(model(function=ops.sin), threads=2)
    assert compilations() == 4


def test_a_warm_start_imports_neither_onnx_nor_the_compiler(folder, tmp_path):
    model().save(tmp_path / "model.onnx")
    script = f"""if True:
        import sys, numpy, plait
        plait.cache.store.SECONDS_WORTH_KEEPING = 0
        model = plait.load({str(tmp_path / "model.onnx")!r})
        print(model.run({{"x": numpy.ones((2, 600)), "i": 3}})["output"].sum(), model.inputs)
        print(sorted({{"onnx", "plait.passes", "plait.formats.onnx.operators"}} & sys.modules.keys()))
    """
    cold, warm = (subprocess.check_output([sys.executable, "-c", script], text=True).splitlines() for _ in range(2))
    assert warm == [cold[0], "[]"] != cold


def test_a_file_is_known_by_all_its_content(folder, tmp_path):
    path, feeds = tmp_path / "model.onnx", {"x": X, "i": 599}
    for external in (False, True):
        for last in (1, -1, 1):
            (original := model(last)).save(path)
            (tmp_path / "weights").unlink(missing_ok=True)
            onnx.save(onnx.load(path), path, save_as_external_data=external, location="weights")
            assert_array_equal(plait.load(path).interpret(feeds)["output"], original.interpret(feeds)["output"])
    assert plait.load(path, sizes={"n": 3}).inputs["x"].shape == (3, 600)


def test_a_graph_that_calls_python_is_not_kept(folder):
    for function in (np.sin, np.cos):
        assert_allclose(plait.jit(lambda x, f=function: plait.callback(f, x, x))(X), function(X))
    assert not list(folder.glob("*"))


@pytest.mark.parametrize("mapped", [False, True])
def test_a_damaged_entry_is_a_miss(folder, mapped):
    item = {"small": np.arange(3), "large": np.arange(10_000.0)}
    store.put("key", item, mapped=mapped)
    assert_array_equal(store.get("key", mapped=mapped)["large"], item["large"])
    (path,) = folder.iterdir()
    whole = path.read_bytes()
    flipped = [whole[:i] + bytes([whole[i] ^ 1]) + whole[i + 1 :] for i in (0, 5, 70, len(whole) // 2, len(whole) - 1)]
    for damaged in (*flipped, b"", whole[:10], whole[:-1], whole + b"x"):
        path.write_bytes(damaged)
        assert store.get("key", mapped=mapped) is None


def test_the_entries_unused_for_longest_go_first(folder, monkeypatch):
    monkeypatch.setattr(store, "MOST_BYTES", 250_000)
    for age, key in enumerate("ab"):
        store.put(key, np.zeros(100_000, np.uint8))
        os.utime(folder / f"{key}.plait", (age, age))
    (folder / "notes.txt").write_bytes(bytes(300_000))
    store.get("a")
    store.put("c", np.zeros(100_000, np.uint8))
    assert sorted(path.name for path in folder.iterdir()) == ["a.plait", "c.plait", "notes.txt"]


@pytest.mark.parametrize("spoil", [lambda path: path.write_text(""), lambda path: (path.mkdir(), path.chmod(0o777))])
def test_an_unfit_folder_is_done_without(folder, spoil, caplog):
    spoil(folder)
    assert_right(model())
    assert caplog.text.count("cannot keep compiled code") == 1
    assert not list(folder.glob("*"))


def test_sizes_keep_their_normal_form(folder):
    m, n = Symbol("m"), Symbol("n")
    store.put("key", [sizes.minimum(n * m, 7) // (m + n), n, m])
    size, n, m = store.get("key")
    assert size == sizes.minimum(n * m, 7) // (m + n)
    assert pickle.loads(pickle.dumps(ops.exp)) is ops.exp
