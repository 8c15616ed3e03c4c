"""The small models and data that the manual takes for granted. Files go in the current folder."""

import concurrent.futures
import json
import math
from pathlib import Path

import numpy as np
import onnx
import small_models
from onnx import numpy_helper
from onnx_helpers import from_text, noise

import plait
from plait import nn
from plait.backends.cpu import profile
from plait.backends.cuda import tensors
from plait.backends.cuda.simulation import Simulation
from plait.formats import locating


def saved(path, text, **weights):
    proto = from_text(text)
    proto.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in weights.items())
    onnx.save(proto, path)
    return proto


def classifier():
    text = """g (float[batch, 3, 8, 8] x) => (float[batch, 10] y) {
        edges = Conv (x, filters)
        means = GlobalAveragePool (edges)
        pooled = Flatten (means)
        y = MatMul (pooled, head)
    }"""
    proto, x = saved("model.onnx", text, filters=noise(4, 3, 3, 3), head=noise(4, 10)), noise(1, 3, 8, 8)
    samples = [{"x": each} for each in noise(16, 1, 3, 8, 8)]
    return {"proto": proto, "model": plait.load("model.onnx"), "x": x, "inputs": {"x": x}, "samples": samples}


def signal():
    model = plait.trace(nn.Conv1d(2, 2, 3, padding=1), x=plait.spec("float32", 1, 2, "T"), outputs=["y"])
    return {"model": model, "source": noise(4, 1, 2, 5)}


def pictures():
    return {"images": noise(20, 3, 8, 8), "labels": np.arange(20) % 10}


def training():
    return sentences() | {"xs": noise(70, 784), "ys": np.arange(70) % 10}


def shards():
    return {"concurrent": concurrent, "shards": [{"x": noise(2, 3, 8, 8)}] * 2}


def sentences():
    text = """g (int64[b, t] ids, int64[b, t] mask, int64[b, t] types) => (float[b, t, 384] hidden) {
        rows = Gather (table, ids)
        ["/layer.0/query/MatMul"] queries = MatMul (rows, first)
        ["/layer.0/value/MatMul"] hidden = MatMul (queries, second)
    }"""
    saved("encoder.onnx", text, table=noise(9, 4), first=noise(4, 4), second=noise(4, 384))
    locating._fetch = lambda url: Path("encoder.onnx")
    ids = np.arange(48).reshape(16, 3) % 9
    return {"ids": ids, "mask": np.ones_like(ids), "labels": ids[:, 0] % 2}


def chat():
    (folder := Path("HuggingFaceTB/SmolLM2-135M-Instruct")).mkdir(parents=True)
    config = small_models.CONFIGS["linear"] | {"vocab_size": 258, "eos_token_id": small_models.END}
    (folder / "config.json").write_text(json.dumps(config))
    nn.save_weights(plait.models.loading.build(config), folder / "model.safetensors")
    small_models.write_tokenizer(folder)
    return {"loss": lambda model, ids: plait.mean(model(ids) ** 2), "batches": [small_models.IDS]}


def inspected():
    profile._SHAPE_READ, profile._CALLS = (64, 64), 1
    x = np.diag(np.float32([0, 1, 2]))
    return {"x": x, "f": lambda x, rows: rows @ x, "loss": lambda x: plait.sum(plait.sqrt(x))}


def quantized():
    return {"math": math, "loss": lambda net, x: plait.mean(net(x) ** 2), "batches": [noise(2, 3, 8, 8)]}


def deployed():
    tensors.Gpu = lambda number: Simulation()
    return {"signal_model": signal()["model"], "f": lambda x: plait.sum(plait.tanh(x) ** 3)}


_PAGES = {
    "README": pictures,
    "debugging": inspected,
    "deploying": deployed,
    "models": shards,
    "numerics": lambda: {"step": 3},
    "pretrained": chat,
    "quantization": quantized,
    "streaming": signal,
    "training": training,
}


def for_commands():
    """The files that the manual's commands name."""
    text = "g (float[batch, 2, T] x) => (float[batch, 2, T] y) { y = Conv <pads = [1, 1]> (x, filters) }"
    for path in ("model.onnx", "digits.onnx"):
        saved(path, text, filters=noise(2, 2, 3))
    np.save("in.npy", noise(1, 2, 5))
    np.savez("data.npz", x=noise(4, 2, 5))
    text = "g (float[batch, 3] x, float scale) => (float[batch, 4] y) { p = MatMul (x, w) y = Mul (p, scale) }"
    saved("linear.onnx", text, w=np.arange(12, dtype=np.float32).reshape(3, 4))
    text = "g (int64[batch_size, sequence_length] input_ids) => (y) { y = Gather (table, input_ids) }"
    for path, change in (("minilm.onnx", 0), ("edited.onnx", 0.01)):
        saved(path, text, table=np.eye(2, dtype=np.float32) + np.float32(change))
    chat()


def for_page(name):
    """The names with which a page's snippets start. Every page has an image classifier in model.onnx."""
    return {"__name__": "page", "np": np, "plait": plait, "nn": nn} | classifier() | _PAGES.get(name, dict)()
