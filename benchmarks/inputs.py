"""Seeded inputs for the models."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Inputs = dict[str, NDArray[Any]]

BERT_VOCABULARY = 30522
WORDS = ["quick", "brown", "fox", "jumps", "over", "lazy", "dog", "Invoice", "Total", "2048", "19.95"]


def noise(*shape: int) -> Inputs:
    return {"x": np.random.default_rng(0).standard_normal(shape, np.float32)}


def words(*shape: int) -> Inputs:
    return {"x": np.random.default_rng(0).integers(3, 1000, shape)}


def tokens(batch: int, length: int) -> Inputs:
    """Random words. As in a real batch, the rows after the first end in padding."""
    generator = np.random.default_rng(0)
    ids = generator.integers(1, BERT_VOCABULARY, (batch, length))
    lengths = np.array([length, *generator.integers(1, length + 1, batch - 1)])
    mask = (np.arange(length) < lengths[:, None]).astype(np.int64)
    return {"input_ids": ids * mask, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def phonemes(count: int) -> Inputs:
    """With the scales of its noise at zero, a voice says the same thing every time."""
    ids = np.random.default_rng(0).integers(3, 60, (1, count))
    return {"input": ids, "input_lengths": np.array([count]), "scales": np.array([0, 1, 0], np.float32)}


def voice(batch: int, samples: int, rate: int) -> Inputs:
    """A hum with overtones. On noise, the chance of speech is too near zero to test much."""
    generator = np.random.default_rng(0)
    phase = 2 * np.pi * generator.uniform(110, 220, (batch, 1)) * np.arange(samples) / rate
    sound = sum(0.2 * np.sin(k * phase) / k for k in range(1, 12)) + generator.normal(0, 0.005, phase.shape)
    return {
        "input": sound.astype(np.float32),
        "state": generator.normal(0, 0.1, (2, batch, 128)).astype(np.float32),
        "sr": np.array(rate, np.int64),
    }


def pages(batch: int, height: int, width: int) -> Inputs:
    """Lines of dark text on white, in [-1, 1]. On noise, a text detector magnifies rounding errors."""
    from PIL import Image, ImageDraw, ImageFont

    generator = np.random.default_rng(0)
    font = ImageFont.load_default(size=22)
    images = [Image.new("RGB", (width, height), "white") for _ in range(batch)]
    for image in images:
        for top in range(12, height - 30, 44):
            line = " ".join(generator.choice(WORDS, max(1, width // 80)))
            ImageDraw.Draw(image).text((12, top), line, fill="black", font=font)
    pixels = np.stack(images).transpose(0, 3, 1, 2)
    return {"x": np.ascontiguousarray(pixels / 127.5 - 1, np.float32)}
