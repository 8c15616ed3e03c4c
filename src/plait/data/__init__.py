"""Batches of examples, in an order that a seed decides."""

from plait.data.batching import batches
from plait.data.collating import collate

__all__ = ["batches", "collate"]
