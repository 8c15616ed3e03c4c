"""Nodes that call back into Python, in the middle of a run."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from plait.errors import DTypeError, UnsupportedError
from plait.ir import dtypes
from plait.ir.dtypes import Array
from plait.ir.graph import Attrs, TensorType, type_of
from plait.ir.sizes import Size
from plait.ops.loops import member_by_member
from plait.ops.origins import complain
from plait.ops.primitive import FLOAT, Example, Primitive, Site, Tangents, example
from plait.ops.tensor import Tensor
from plait.ops.tracing import apply, apply_all


class Callback(Primitive):
    """`function` takes arrays and returns arrays of `types`. It is taken to depend on nothing else."""

    calls_python = True

    def infer(
        self, *operands: TensorType, function: Callable[..., Any], types: tuple[TensorType, ...]
    ) -> tuple[TensorType, ...]:
        return types

    def reference(
        self, *operands: Array, function: Callable[..., Any], types: tuple[TensorType, ...]
    ) -> tuple[Array, ...]:
        # The function gets copies, which it may keep or change.
        results = [np.asarray(result) for result in function(*map(np.array, operands))]
        if [result.shape for result in results] != [type.shape for type in types]:
            raise complain("a callback", f"to return {', '.join(map(str, types))}", tuple(map(type_of, results)))
        for result, type in zip(results, types, strict=True):
            if not np.can_cast(dtypes.working(result.dtype), dtypes.working(type.dtype), "same_kind"):
                raise complain("a callback", f"to return {type}", type_of(result), kind=DTypeError)
        return tuple(result.astype(type.dtype) for result, type in zip(results, types, strict=True))

    def jvp_with_results(self, site: Site, tangents: Tangents) -> tuple[Sequence[Tensor], Tangents]:
        need = "a derivative (give it one with custom_jvp or custom_vjp, or use stop_gradient)"
        raise complain("a callback", need, "none", kind=UnsupportedError)

    def batch(self, site: Site, size: Size) -> Sequence[Tensor]:
        return member_by_member(self, site, size)

    def cost(self, operands: Sequence[TensorType], results: Sequence[TensorType], attrs: Attrs) -> Size:
        return 0

    def examples(self) -> Sequence[Example]:
        return [example(lambda x: callback(lambda a: [a[::-1] > a], [TensorType(dtypes.bool_, x.shape)], [x]), (5,))]


class Report(Callback):
    """A callback that is made for its effect: each time the graph runs, in order, and with no results."""

    has_effect = reports = True

    def examples(self) -> Sequence[Example]:
        def reported(x: Tensor) -> Tensor:
            report(lambda array: None, [x])
            return x

        return [example(reported, (5,))]


class ReportCotangent(Primitive):
    """Its operand. A reverse derivative shows `function` the cotangent that passes through."""

    kinds = FLOAT
    aligned = moves_only = True

    def infer(self, x: TensorType, *, function: Callable[[Array], object]) -> TensorType:
        return x

    def reference(self, x: Array, *, function: Callable[[Array], object]) -> Array:
        return x

    def transpose(self, site: Site, cotangent: Tensor) -> Tangents:
        report(site.attrs["function"], [cotangent])
        return [cotangent]

    def examples(self) -> Sequence[Example]:
        return [example(lambda x: apply(self, x, function=lambda a: None), (5,))]


CALLBACK, REPORT, REPORT_COTANGENT = (Callback("callback"), Report("report"), ReportCotangent("report_cotangent"))


def callback(
    function: Callable[..., Sequence[Any]], types: Sequence[TensorType], operands: Sequence[Tensor]
) -> Sequence[Tensor]:
    return apply_all(CALLBACK, operands, {"function": function, "types": tuple(types)})


def report(function: Callable[..., object], operands: Sequence[Tensor]) -> None:
    def without_results(*arrays: Array) -> tuple[()]:
        function(*arrays)
        return ()

    apply_all(REPORT, operands, {"function": without_results, "types": ()})
