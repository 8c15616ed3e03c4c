"""The converters of ONNX operators, one family a file. Importing a family registers it."""

from plait.formats.onnx.operators import (
    activations,
    arithmetic,
    attention,
    blocks,
    control,
    convolution,
    einsum,
    fourier,
    gathering,
    linear,
    loops,
    losses,
    normalization,
    ordered,
    packing,
    pooling,
    quantization,
    random,
    recurrent,
    reductions,
    resizing,
    shapes,
    slicing,
    sources,
    strings,
    trigonometry,
    warping,
)

# The other domains build on the standard's converters.
from plait.formats.onnx.operators import microsoft  # isort: skip
