"""Weights inside a model's own file are mapped, wherever they happen to lie."""

import tracemalloc

import numpy as np
import pytest
from onnx import helper
from onnx_helpers import PATHS, assert_close, graph_of, info, model_of, noise

import plait
from plait.cache import store
from plait.formats.onnx import skimming

TABLE, MATRIX, IDS = noise(4096, 64), noise(64, 64), np.array([3, 4095])
EXPECTED = [TABLE[IDS] @ MATRIX]


@pytest.fixture(autouse=True)
def mapping_small_files(monkeypatch):
    monkeypatch.setattr(skimming, "LEAST_MAPPED", 1)


def written(folder, misalignment):
    nodes = [helper.make_node("Gather", ["table", "ids"], ["rows"]), helper.make_node("MatMul", ["rows", "w"], ["y"])]
    proto = model_of(graph_of(nodes, [info("ids", ["n"], np.int64)], stored={"table": TABLE, "w": MATRIX}))
    proto.doc_string = "."
    while (contents := proto.SerializeToString()).index(TABLE.tobytes()) % 4 != misalignment:
        proto.doc_string += "."
    (file := folder / "model.onnx").write_bytes(contents)
    return file


@pytest.mark.parametrize("misalignment", [0, 1])
def test_a_load_copies_no_weight(tmp_path, misalignment, path):
    plait.load(file := written(tmp_path, misalignment))
    tracemalloc.start()
    try:
        model = plait.load(file)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < TABLE.nbytes / 4
    assert_close(list(PATHS[path](model)({"ids": IDS}).values()), EXPECTED)


def test_unaligned_weights_can_be_updated_and_the_file_stays(tmp_path):
    contents = (file := written(tmp_path, 1)).read_bytes()
    model = plait.load(file)

    @plait.jit
    def double():
        for weight in model.parameters().values():
            weight *= 2

    double()
    assert_close([model.run({"ids": IDS})["y"] / 4], EXPECTED)
    assert file.read_bytes() == contents


def test_saving_over_the_mapped_file_harms_nothing(tmp_path):
    model = plait.load(file := written(tmp_path, 0))
    plait.trace(lambda ids: -model(ids), ids=model.inputs["ids"]).save(file)
    assert_close([model.run({"ids": IDS})["y"]], EXPECTED)
    assert_close([-plait.load(file).run({"ids": IDS})["output"]], EXPECTED)


def test_a_cached_load_is_free_of_its_file_and_shares_one_compilation(tmp_path, monkeypatch):
    monkeypatch.setenv("PLAIT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(store, "SECONDS_WORTH_KEEPING", -1)
    first, second = (plait.load(written(tmp_path, 1)) for _ in range(2))
    (tmp_path / "model.onnx").write_bytes(bytes(2 * TABLE.nbytes))
    for model in (first, second):
        assert_close([model.run({"ids": IDS})["y"]], EXPECTED)
    assert len(list((tmp_path / "cache").iterdir())) == 2


def test_long_lists_go_to_protobuf_whole(monkeypatch):
    numbers = list(range(50_000))
    proto = model_of(graph_of([helper.make_node("Constant", [], ["y"], value_ints=numbers)]))
    tags, varint = [], skimming.Skimmer._varint
    monkeypatch.setattr(skimming.Skimmer, "_varint", lambda self: tags.append(0) or varint(self))
    assert plait.load(proto.SerializeToString()).interpret({})["y"].tolist() == numbers
    assert len(tags) < 100
