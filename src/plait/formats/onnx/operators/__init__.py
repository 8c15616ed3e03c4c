"""The converters of ONNX operators, one family a file. Importing a family registers it."""

from plait.formats.onnx.operators import (
    activations,
    arithmetic,
    attention,
    blocks,
    casts,
    control,
    convolution,
    detection,
    fourier,
    gathering,
    gguf,
    images,
    legacy,
    linear,
    loops,
    losses,
    narrow_quantization,
    normalization,
    optimizers,
    ordered,
    packing,
    pooling,
    quantization,
    random,
    recurrent,
    reductions,
    resizing,
    sequences,
    shapes,
    slicing,
    sources,
    strings,
)

# The other domains build on the standard's converters.
from plait.formats.onnx.operators import microsoft, ml  # isort: skip
