"""`plait.fit`: the training loop, with its history, its checkpoints and its ranks."""

from plait.training.loop import fit

__all__ = ["fit"]
