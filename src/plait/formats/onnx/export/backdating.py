"""Respells steps for the opset of a loaded file, so that a new head runs wherever the file did."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from plait.formats.onnx.export.restating import OpsetError
from plait.formats.onnx.export.steps import Body, Step, Wire
from plait.formats.source.element_types import element_code
from plait.formats.source.graph import FILE
from plait.ir import dtypes

#: Before these opsets an operator had another meaning, which its schema does not show. Until 7, few broadcast.
_OLDEST, _OLDEST_OF = 7, {"Max": 8, "Min": 8, "Scan": 9}


def backdated(body: Body, opset: int) -> Body:
    steps = []
    for step in body.steps:
        if step.op_type == FILE.name:
            steps.append(step)
            continue
        inner = {name: backdated(attr, opset) for name, attr in step.attrs.items() if isinstance(attr, Body)}
        since, respell = _CHANGES.get(step.op_type, (0, _as_it_is))
        for new in (respell if opset < since else _as_it_is)(replace(step, attrs={**step.attrs, **inner})):
            if not _exists(new, opset):
                raise OpsetError(f"the file has opset {opset}, which lacks the {step.op_type} needed {step.origin}.")
            steps.append(new)
    return replace(body, steps=steps)


def _exists(step: Step, opset: int) -> bool:
    if opset < _OLDEST_OF.get(step.op_type, _OLDEST) or not onnx.defs.has(step.op_type, opset):
        return False
    schema = onnx.defs.get_schema(step.op_type, opset)
    if not step.attrs.keys() <= schema.attributes.keys() or len(step.inputs) > schema.max_input:
        return False
    slots = (schema.inputs[min(i, len(schema.inputs) - 1)] for i in range(len(step.inputs)))
    return all(wire is None or _spelling(wire) in slot.types for wire, slot in zip(step.inputs, slots, strict=True))


def _spelling(wire: Wire) -> str:
    return f"tensor({onnx.TensorProto.DataType.Name(element_code(wire.dtype)).lower()})"


_Respelling = Callable[[Step], Iterator[Step]]


def _as_it_is(step: Step) -> Iterator[Step]:
    yield step


def _without(name: str, is_default: Callable[[Any], bool]) -> _Respelling:
    def respell(step: Step) -> Iterator[Step]:
        yield replace(step, attrs={k: v for k, v in step.attrs.items() if not (k == name and is_default(v))})

    return respell


def _as_attributes(*names: str) -> _Respelling:
    """The inputs after the first, if they are constants, as the attributes that they used to be."""

    def respell(step: Step) -> Iterator[Step]:
        values = [wire.array.tolist() for wire in step.inputs[1:] if wire and wire.array is not None]
        if len(values) < len(step.inputs) - 1:
            yield step
            return
        attrs = {**step.attrs, **dict(zip(names, values, strict=True))}
        # No axes means all of them either way, and a Slice had no steps but 1.
        kept = {k: v for k, v in attrs.items() if v != [] and not (k == "steps" and set(v) == {1})}
        yield replace(step, inputs=step.inputs[:1], attrs=kept)

    return respell


def _helper(step: Step, op_type: str, dtype: dtypes.DType) -> Step:
    """Another operator on the same inputs."""
    return Step(op_type, step.inputs, (Wire(dtype),), {}, step.origin)


def _shape(step: Step) -> Iterator[Step]:
    yield (whole := _helper(step, "Shape", dtypes.int64))
    axes = Wire(dtypes.int64, np.arange(step.attrs["start"], step.attrs["end"], dtype=dtypes.int64))
    yield replace(step, op_type="Gather", inputs=(*whole.outputs, axes), attrs={})


def _less_or_equal(step: Step) -> Iterator[Step]:
    yield from (tests := [_helper(step, op_type, dtypes.bool_) for op_type in ("Less", "Equal")])
    yield replace(step, op_type="Or", inputs=tuple(test.outputs[0] for test in tests))


def _extreme(step: Step) -> Iterator[Step]:
    """Max and Min took no integers."""
    if dtypes.is_float(step.outputs[0].dtype) or len(step.inputs) != 2:
        yield step
    else:
        yield (test := _helper(step, "Greater" if step.op_type == "Max" else "Less", dtypes.bool_))
        yield replace(step, op_type="Where", inputs=(*test.outputs, *step.inputs))


_UNDILATED = _without("dilations", lambda steps: set(steps) == {1})
#: For each operator, the opset since which it is as the rules write it, and how to write it before.
_CHANGES: dict[str, tuple[int, _Respelling]] = {
    **{f"Reduce{kind}": (18, _as_attributes("axes")) for kind in ("LogSumExp", "Max", "Mean", "Min", "Prod")},
    "ReduceSum": (13, _as_attributes("axes")),
    "Slice": (10, _as_attributes("starts", "ends", "axes", "steps")),
    "Pad": (11, _as_attributes("pads", "value")),
    "Reshape": (14, _without("allowzero", bool)),
    "ScatterElements": (16, _without("reduction", "none".__eq__)),
    "MaxPool": (10, _UNDILATED),
    "AveragePool": (19, _UNDILATED),
    "Shape": (15, _shape),
    "LessOrEqual": (12, _less_or_equal),
    "Max": (12, _extreme),
    "Min": (12, _extreme),
}
