"""The demo, run as a user runs it."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import try_to_load_from_cache

DEMO = Path(__file__).parents[1] / "examples" / "demo.py"
MINILM = "Xenova/all-MiniLM-L6-v2"

ALIKE_IN_MEANING = ["A kitten is napping on the sofa.", "My cat sleeps on the couch."]
ALIKE_IN_SPELLING = ["The central bank raised interest rates again.", "The river bank flooded after the rain again."]


def run_demo(**variables: str) -> str:
    environment = os.environ | variables
    done = subprocess.run([sys.executable, DEMO], env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert re.search(r"Embedded 5 sentences in [\d.]+ ms", done.stdout)
    return done.stdout


def closest_pair(output: str) -> list[str]:
    return [line.strip() for line in output.partition("The closest pair")[2].splitlines()[1:]]


def empty_cache(folder: Path) -> dict[str, str]:
    return {"HF_HOME": str(folder), "HF_HUB_CACHE": str(folder / "hub")}


def test_offline_it_says_so_and_runs_its_own_model(tmp_path):
    output = run_demo(HF_HUB_OFFLINE="1", **empty_cache(tmp_path))
    assert "there is no network" in output
    assert closest_pair(output) == ALIKE_IN_SPELLING


def test_it_gives_up_on_a_hub_that_never_answers(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        endpoint = f"http://127.0.0.1:{silent.getsockname()[1]}"
        output = run_demo(HF_HUB_OFFLINE="0", HF_ENDPOINT=endpoint, no_proxy="127.0.0.1", **empty_cache(tmp_path))
    assert "does not answer" in output
    assert closest_pair(output) == ALIKE_IN_SPELLING


def test_a_cached_minilm_needs_no_network_and_compares_meaning():
    if not all(try_to_load_from_cache(MINILM, file) for file in ("onnx/model.onnx", "tokenizer.json")):
        pytest.skip("MiniLM is not in the cache; `make demo` fetches it")
    output = run_demo(HF_HUB_OFFLINE="1")
    assert f"Running {MINILM}" in output
    assert closest_pair(output) == ALIKE_IN_MEANING
