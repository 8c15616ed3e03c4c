"""The operators of `com.microsoft`, which onnxruntime's optimisers and quantisers write into models."""

from plait.formats.onnx.operators.microsoft import (
    attention,
    experts,
    fused,
    general,
    grouped,
    logits,
    normalization,
    qlinear,
    quantized,
    recurrent,
    search,
    text,
)
