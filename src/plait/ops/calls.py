"""Functions that stay whole in the graph because they are differentiated in a way of their own."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, TypeAlias

from plait.errors import UnsupportedError
from plait.ir.dtypes import Array
from plait.ir.graph import Attrs, Graph, TensorType
from plait.ir.sizes import Size
from plait.ops.checks import conform
from plait.ops.composite import cost_of
from plait.ops.elementwise import sin, tanh
from plait.ops.nesting import HoldsGraphs, Packing, floats_among, jvp_of, sizes_decided_in, spread, transpose_of
from plait.ops.origins import Complaint, complain
from plait.ops.primitive import FLOAT, Cotangents, Example, Primitive, Site, Tangents, example
from plait.ops.sources import all_batched, dense
from plait.ops.tensor import Tensor
from plait.ops.tracing import apply_all, close_over
from plait.ops.walking import inline

Tensors: TypeAlias = Sequence[Tensor]
#: From arguments and their tangents (None for those that hold no floats) to results and theirs.
JvpRule: TypeAlias = Callable[[Tensors, Tangents], tuple[Tensors, Tangents]]


class Call(HoldsGraphs):
    """Runs a graph once. Compiling puts the graph in its place."""

    kinds = FLOAT

    def infer(self, *operands: TensorType, body: Graph, **_: Any) -> tuple[TensorType, ...]:
        assert body.input_types == operands
        return body.output_types

    def reference(self, *operands: Array, body: Callable[..., Any], **_: Any) -> Any:
        return body(*operands)

    def cost(self, operands: Sequence[TensorType], results: Sequence[TensorType], attrs: Attrs) -> Size:
        return cost_of(attrs["body"])


class Checkpoint(Call):
    """A call whose derivative keeps none of its inner values, and computes them `again` when it needs them."""

    def jvp_with_results(self, site: Site, tangents: Tangents) -> tuple[Tensors, Tangents]:
        results = apply_all(self, site.operands, site.attrs)
        found = checkpoint(lambda: jvp_of(site, site.attrs["body"], site.operands, tangents), again=True)
        return results, spread(found, floats_among(results))

    def transpose_masked(self, site: Site, cotangents: Cotangents) -> Cotangents:
        packing = Packing(site, cotangents)

        def backward() -> Tensors:
            return packing.packed(
                transpose_of(site, site.attrs["body"], site.linear_as_types, cotangents), site.linear_types
            )

        return spread(packing.unpacked(checkpoint(backward, again=True)), site.marked)

    def batch(self, site: Site, size: Size) -> Tensors:
        return checkpoint(
            lambda: site.transforms.batch(site.attrs["body"], site.operands, site.marked, size),
            again=site.attrs["again"],
        )

    def examples(self) -> Sequence[Example]:
        return [example(lambda x, y: checkpoint(lambda: [sin(sin(x) * y), x > 0]), (5,), (5,))]


class Barrier(Primitive):
    """Its operand, but such that what is computed from it is not merged with what is computed from that."""

    aligned = moves_only = True
    folds = False

    def infer(self, x: TensorType, *, token: object) -> TensorType:
        return x

    def reference(self, x: Array, *, token: object) -> Array:
        return x


class CustomJvp(Call):
    """A call whose derivative with respect to its first `arguments` operands is given by `rule`."""

    def own_operands(self, attrs: Attrs) -> int:
        return int(attrs["arguments"])

    def jvp_with_results(self, site: Site, tangents: Tangents) -> tuple[Tensors, Tangents]:
        count = site.attrs["arguments"]
        if any(site.marked[count:]):
            need = "whatever is differentiated to be an argument"
            raise complain(
                "a function with a custom derivative", need, "a value from outside it", kind=UnsupportedError
            )
        arguments = site.operands[:count]
        floats = floats_among(arguments)
        written = compress(map(dense, tangents, (x.type for x in arguments)), floats)
        rule: JvpRule = site.attrs["rule"]
        results, found = rule(arguments, spread(written, floats))

        def like(x: Tensor, type: TensorType) -> Tensor:
            complaint = Complaint("a custom derivative", f"a rule that gives a result of type {type}", (x.type,))
            return conform(x.astype(type.dtype), type.shape, complaint)

        types = site.attrs["body"].output_types
        return list(map(like, results, types)), [
            None if t is None else like(t, type) for t, type in zip(found, types, strict=True)
        ]

    def transpose_masked(self, site: Site, cotangents: Cotangents) -> Cotangents:
        return site.transforms.transpose_masked(site.attrs["body"], site.linear_as_types, cotangents)

    def batch(self, site: Site, size: Size) -> Tensors:
        count, rule = site.attrs["arguments"], site.attrs["rule"]
        marked = [*[True] * count, *site.marked[count:]]

        def batched_rule(arguments: Tensors, tangents: Tangents) -> tuple[Tensors, Tangents]:
            # By the time that the rule is used, the graph may have been given other sizes or types.
            types, floats = [TensorType(x.dtype, x.type.shape[1:]) for x in arguments], floats_among(arguments)
            size = arguments[0].type.shape[0]

            def flat(*inputs: Tensor) -> Tensors:
                results, found = rule(inputs[:count], spread(inputs[count:], floats))
                return [*results, *compress(map(dense, found, (x.type for x in results)), floats_among(results))]

            graph, captured = close_over(flat, [*types, *compress(types, floats)])
            given = [*arguments, *(t for t in tangents if t is not None)]
            both = site.transforms.batch(
                graph, [*given, *captured], [*[True] * len(given), *[False] * len(captured)], size
            )
            results = both[: len(site.attrs["body"].outputs)]
            return results, spread(both[len(results) :], floats_among(results))

        def batched(*arguments: Tensor) -> Tensors:
            return site.transforms.batch(site.attrs["body"], [*arguments, *site.operands[count:]], marked, size)

        return with_jvp(batched, batched_rule, all_batched(site, size)[:count])

    def examples(self) -> Sequence[Example]:
        def rule(arguments: Tensors, tangents: Tangents) -> tuple[Tensors, Tangents]:
            (y,) = squash(*arguments)
            return [y], [(1 - y * y) * tangents[0]]

        def squash(x: Tensor) -> Tensors:
            return with_jvp(lambda x: [tanh(x)], rule, [x])

        return [example(squash, (5,))]


class OnlyTransposed(Primitive):
    """A linear function of which only the transpose is known. Operands: `kept` values, then tangents.

    `backward` takes the kept values and the cotangents of the results, and gives those of the tangents.
    """

    def infer(
        self, *operands: TensorType, backward: Callable[..., Tensors], kept: int, types: tuple[TensorType, ...]
    ) -> tuple[TensorType, ...]:
        return types

    def reference(self, *operands: Array, **attrs: Any) -> Any:
        raise forward_mode_refused()

    def jvp_with_results(self, site: Site, tangents: Tangents) -> tuple[Tensors, Tangents]:
        raise forward_mode_refused()

    def batch(self, site: Site, size: Size) -> Tensors:
        kept, types, inner = site.attrs["kept"], site.attrs["types"], site.attrs["backward"]
        member_types = site.member_types[:kept]

        def backward(*inputs: Tensor) -> Tensors:
            graph, captured = close_over(inner, [*member_types, *types])
            return site.transforms.batch(
                graph, [*inputs, *captured], [*[True] * len(inputs), *[False] * len(captured)], size
            )

        stacked = tuple(TensorType(type.dtype, (size, *type.shape)) for type in types)
        return apply_all(self, all_batched(site, size), {"backward": backward, "kept": kept, "types": stacked})

    def transpose(self, site: Site, *cotangents: Tensor | None) -> Tangents:
        kept = site.attrs["kept"]
        return [
            *[None] * kept,
            *site.attrs["backward"](*site.operands[:kept], *map(dense, cotangents, site.attrs["types"])),
        ]


CHECKPOINT, CUSTOM_JVP = Checkpoint("checkpoint"), CustomJvp("custom_jvp")
BARRIER, ONLY_TRANSPOSED = (Barrier("barrier", registered=False), OnlyTransposed("custom_vjp", registered=False))


def forward_mode_refused() -> Exception:
    return complain(
        "custom_vjp", "reverse mode (custom_jvp serves both)", "a forward derivative", kind=UnsupportedError
    )


def checkpoint(function: Callable[[], Tensors], *, again: bool = False) -> Tensors:
    """The results of `function`, whose inner values a derivative will compute again rather than keep."""
    body, captured = close_over(function, ())
    if sizes_decided_in(body, body.output_types):
        # Computed again, the results would not be known to have the same sizes.
        return inline(body, captured)
    return apply_all(CHECKPOINT, captured, {"body": body, "again": again})


def with_jvp(function: Callable[..., Tensors], rule: JvpRule, arguments: Tensors) -> Tensors:
    """`function(*arguments)`, with `rule` as its derivative. A graph pickles only if that is a module's function."""
    body, captured = close_over(function, [x.type for x in arguments])
    return apply_all(CUSTOM_JVP, [*arguments, *captured], {"body": body, "rule": rule, "arguments": len(arguments)})
