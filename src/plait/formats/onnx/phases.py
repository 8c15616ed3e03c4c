"""Mends the phase of a spectrum, as PyTorch's TorchScript exporter writes it.

That spells `atan2(y, x)`, for a negative x, as `Where(y > 0, a + pi, a - pi)` with `a = Atan(y / x)`. At y = 0 this is
-pi, where PyTorch has +pi. The first bin of a real signal always has y = 0, so a vocoder such as Kokoro would
get phases that it was not trained on. onnxruntime escapes that only by a rounding error in its FFT.
"""

from collections.abc import Sequence
from dataclasses import replace

from plait.formats.source.graph import SourceNode

_VIEWS = frozenset({"Gather", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"})


def with_true_phases(nodes: Sequence[SourceNode]) -> tuple[SourceNode, ...]:
    """The nodes, with `y >= 0` in each such `atan2` of a spectrum."""
    makers = {name: node for node in nodes if not node.domain for name in node.outputs}

    def operands(name: str, op_type: str) -> Sequence[str]:
        return makers[name].inputs if name in makers and makers[name].op_type == op_type else ()

    def is_spectrum(name: str) -> bool:
        while name in makers and makers[name].op_type in _VIEWS and makers[name].inputs:
            name = makers[name].inputs[0]
        return name in makers and makers[name].op_type in ("DFT", "STFT")

    mended = set()
    for where in (node for node in nodes if node.op_type == "Where" and len(node.inputs) == 3):
        test, above, below = map(operands, where.inputs, ("Greater", "Add", "Sub"))
        ratio = operands(above[0], "Atan") if test and above and below and above[0] == below[0] else ()
        if ratio and operands(ratio[0], "Div")[:1] == test[:1] and is_spectrum(test[0]):
            mended.add(makers[where.inputs[0]])
    return tuple(replace(node, op_type="GreaterOrEqual") if node in mended else node for node in nodes)
