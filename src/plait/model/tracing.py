"""`plait.trace`: from a Python function to a Model."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from numbers import Integral
from typing import Any

from plait import ops
from plait.api.annotations import checked
from plait.api.capture.repeating import traced_once
from plait.api.trees import Tree, is_tensor_like
from plait.errors import ArgumentError, ShapeError, UnsupportedError
from plait.ir import assumptions, dtypes, sizes
from plait.ir.dtypes import Array
from plait.ir.graph import TensorType, quoted
from plait.ir.sizes import Expr, Size, Symbol
from plait.model.inputs import Port, Spec
from plait.model.model import Model
from plait.model.outlines import Outlining
from plait.model.variants import Definition, Variant, Variants
from plait.ops import Tensor
from plait.ops.checks import GREATEST_SIZE
from plait.ops.tracing import instantiate
from plait.settings import require_functions
from plait.state.module import Module, evaluating, frozen_like
from plait.state.variable import Scope, Variable


def spec(dtype: Any, *shape: Size | str) -> Spec:
    """The type of an input for `trace`. A string names a free size, and equal names are equal sizes."""
    shape = tuple(int(size) if isinstance(size, Integral) else size for size in shape)
    if not all(
        isinstance(size, str | Expr) or (isinstance(size, int) and 0 <= size <= GREATEST_SIZE) for size in shape
    ):
        raise ArgumentError(f"each size of a spec is a name or a whole number up to 2**48, but got {shape}.")
    return Spec(dtypes.as_dtype(dtype), shape)


def trace(function: Callable[..., Any], /, *, outputs: Sequence[str] | None = None, **inputs: Any) -> Model:
    """`function` as a Model. It is called once, in eval mode, with one argument for each of `inputs`, in their order.

    An input is a `spec`, a type from another model's `inputs`, or an example array. The variables that the
    function reads become the model's weights. `outputs` names the results; a dict of them names them itself.
    """
    require_functions("trace", function)
    labels: dict[str, Symbol] = {}
    types = {name: _input_type(name, given, labels) for name, given in inputs.items()}
    weights: list[Variable] = []

    def as_input(variable: Variable) -> Tensor:
        weights.append(variable)
        return recording.input(variable._tensor.type)

    with Outlining() as recording, Scope(as_input) as scope, evaluating(), assumptions.answered_by(_Distinct()):
        result = traced_once("trace", checked(function))(*[recording.input(type) for type in types.values()])
        if isinstance(result, Mapping) and all(map(is_tensor_like, result.values())):
            outputs, result = outputs or list(map(str, result)), list(result.values())
        graph = recording.finish(Tree(result).tensors)
    if scope.written.keys() - scope.made:
        raise UnsupportedError("a Model has no state, but the function assigns to a variable. Use plait.jit.")
    names = _output_names(outputs, len(graph.outputs))
    known = {variable: name for name, variable in function.variables().items()} if isinstance(function, Module) else {}
    named = {known.get(variable, f"weight_{i}"): variable for i, variable in enumerate(weights)}
    variants = variants_of(Variant(graph, tuple(weights)), types)
    variants.outline = recording.outline(graph)
    model = Model(Definition(types, dict(zip(names, graph.output_types, strict=True)), named, variants))
    return frozen_like(function, model) if isinstance(function, Module) else model


class _Distinct:
    """Tells Python that sizes which are spelt differently differ, and has each run check that they do."""

    def is_zero(self, size: Size) -> bool:
        if (answer := sizes.equal(size, 0)) is not None:
            return answer
        need = f"{size} not to be 0, as it was taken to be while tracing (fix the size, or use plait.cond)"
        ops.require_at_most(1, size * size, ops.Complaint("a comparison of sizes", need, (size,)))
        return False

    def is_negative(self, size: Size) -> bool:
        raise assumptions.unknown(size)

    def value(self, size: Size) -> int:
        raise assumptions.unknown(size)


def variants_of(general: Variant, inputs: Mapping[str, Port]) -> Variants:
    """Those of a model that has one graph, and no file to build others from."""
    return Variants(inputs, general, partial(_build, general, list(inputs)))


def _build(general: Variant, names: Sequence[str], given: Sequence[TensorType], values: Mapping[str, Array]) -> Variant:
    special = instantiate(general.graph, given)
    for name, wanted, type in zip(names, special.input_types, given, strict=False):
        if wanted != type and type.static_shape is not None:
            raise ShapeError(f"input {quoted(name)} needs {wanted}, but got {type}.")
    return Variant(special, general.weights)


def _input_type(name: str, given: Any, labels: dict[str, Symbol]) -> TensorType:
    if not isinstance(given, Spec | TensorType):
        if not is_tensor_like(given):
            raise ArgumentError(f"input {quoted(name)} needs a plait.spec or an example array, but got {given!r}.")
        given = ops.asarray(given).type
    shape: Sequence[Size | str] = given.shape
    return TensorType(
        given.dtype, tuple(n if isinstance(n, int) else labels.setdefault(str(n), Symbol(str(n))) for n in shape)
    )


def _output_names(given: Sequence[str] | None, count: int) -> list[str]:
    if given is None:
        return ["output"] if count == 1 else [f"output_{i}" for i in range(count)]
    names = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(name, str) for name in names) or len(names) != count or len(set(names)) != count:
        raise ArgumentError(
            f"the function has {count} results, so outputs needs as many distinct names, but got {names}."
        )
    return names
