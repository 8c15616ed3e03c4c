"""The converters of ONNX operators, one family a file. Importing a family registers it."""

from plait.formats.onnx.operators import (
    activations,
    arithmetic,
    control,
    convolution,
    gathering,
    linear,
    normalization,
    pooling,
    reductions,
    resizing,
    shapes,
    slicing,
    sources,
)
