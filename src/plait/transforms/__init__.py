"""Transforms of graphs. Each evaluates a graph, transformed, in whatever trace is open, so they all nest."""

from plait.transforms import batching, differentiation


class _Transforms:
    """The transforms, as the rules of the primitives that hold graphs receive them."""

    jvp = differentiation.jvp
    transpose = differentiation.transpose
    transpose_masked = differentiation.transpose_masked
    linearize = differentiation.linearize
    batch = batching.batch
    batch_where_needed = batching.batch_where_needed


TRANSFORMS = _Transforms()
