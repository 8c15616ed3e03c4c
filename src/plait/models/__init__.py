"""Pretrained language and vision models, from a folder or the Hugging Face hub. All are written on the public API."""

from plait.models.generation import Generator
from plait.models.loading import load
from plait.models.text import Tokenizer

__all__ = ["Generator", "Tokenizer", "load"]
