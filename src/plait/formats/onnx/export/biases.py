"""Gives quantised convolutions their biases as operands. Other runtimes compute them in integers only then."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from plait.formats.onnx.export.steps import Step, Wire


def with_biases(steps: Sequence[Step], outputs: Collection[Wire]) -> list[Step]:
    """Each such Add becomes the whole convolution. The one that it read is left for pruning."""
    makers = {wire: step for step in steps for wire in step.outputs}
    inner = [step for outer in steps for body in outer.bodies for step in body.every_step()]
    uses = Counter([*outputs, *(wire for step in [*steps, *inner] for wire in step.inputs)])
    return [(step.op_type == "Add" and uses[step.inputs[0]] == 1 and _biased(step, makers)) or step for step in steps]


def _biased(add: Step, makers: Mapping[Wire, Step]) -> Step | None:
    def made(wire: Wire | None, op_type: str) -> Step | None:
        step = wire and makers.get(wire)
        return step if step and step.op_type == op_type else None

    conv, reshape = made(add.inputs[0], "Conv"), made(add.inputs[1], "Reshape")
    x, kernel = (made(wire, "DequantizeLinear") for wire in conv.inputs[:2]) if conv else (None, None)
    if not (conv and reshape and x and kernel) or len(conv.inputs) > 2:
        return None
    wires = (*reshape.inputs, x.inputs[1], *kernel.inputs[:2])
    if len(arrays := [wire.array for wire in wires if wire and wire.array is not None]) < len(wires):
        return None
    bias, shape, x_scale, codes, scales = arrays
    if bias.shape != codes.shape[:1] or shape.tolist() != [len(codes), *[1] * (codes.ndim - 2)]:
        return None
    # They add it to the sums, as an int32, and do not check that it fits.
    if x_scale.ndim or scales.shape not in ((), bias.shape) or not np.all(abs(bias) < 2.0**30 * x_scale * scales):
        return None
    return replace(conv, inputs=(*conv.inputs, reshape.inputs[0]), outputs=add.outputs)
