"""The examples, run as a user runs them, on data small enough to make here."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np

import plait

EXAMPLES = Path(__file__).parents[2] / "examples"


def run_example(name, *arguments):
    done = subprocess.run([sys.executable, EXAMPLES / name, *arguments], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_digits_tells_bars_from_stripes_and_saves_its_network(tmp_path):
    labels = np.arange(80) % 2
    pictures = np.random.default_rng(0).integers(0, 64, (80, 28, 28))
    pictures[labels == 0, 12:16], pictures[labels == 1, :, 12:16] = 255, 255
    np.savetxt(tmp_path / "digits.csv", np.column_stack([pictures.reshape(80, -1), labels]), "%d", ",")
    report = run_example("digits.py", "--data", tmp_path / "digits.csv", "-o", tmp_path / "digits.onnx")
    assert report.startswith("100.0% of 16 held-out")
    scores = plait.load(tmp_path / "digits.onnx").interpret({"pictures": pictures[:4, None] / 255})["scores"]
    assert scores.argmax(1).tolist() == [0, 1, 0, 1]


def test_characters_learns_a_refrain(tmp_path):
    (tmp_path / "text.txt").write_text("one two three. " * 44)
    report = run_example("characters.py", tmp_path / "text.txt", "--epochs", "40")
    assert float(re.search(r"costs (\S+) bits", report)[1]) < 0.3
    assert "one two three. one two three." in report
