"""The functions that tell a caller the names, types and shapes of a library's inputs and outputs."""

from collections.abc import Mapping, Sequence

from plait.backends.cpu.driver import Saturating
from plait.backends.cpu.library.entries import entry, free_sizes, number_at, return_if, text_at
from plait.backends.cpu.library.interface import ELEMENT_TYPES, MEANINGS, Interface, Status
from plait.ir import sizes
from plait.ir.graph import TensorType
from plait.ir.sizes import Symbol
from plait.kernel import memory
from plait.kernel.function import Module
from plait.kernel.values import I32, I64, PTR, Value
from plait.lowering.planning import Plan


def write_descriptions(module: Module, plan: Plan, interface: Interface) -> None:
    _texts(module, "status_text", list(MEANINGS.values()))
    _names(module, "size", [symbol.name for symbol in plan.given])
    for side, names, types in (
        ("input", interface.inputs, plan.graph.input_types),
        ("output", interface.outputs, plan.graph.output_types),
    ):
        _names(module, side, names)
        _numbers(module, f"{side}_type", [ELEMENT_TYPES[type.dtype.name] for type in types])
        _numbers(module, f"{side}_rank", [type.ndim for type in types])
        with entry(module, f"{side}_shape", [I32, PTR, PTR], I32) as function:
            position, given, shape = function.parameters
            return_shape(position, types, free_sizes(given, plan.given, Status.BAD_ARGUMENT), shape)


def return_shape(given: Value, types: Sequence[TensorType], known: Mapping[Symbol, Value], shape: Value) -> None:
    """Writes the shape of one of `types`, with -1 for each size that does not follow from those `known`."""
    function, position = given.function, _checked(given, len(types), Status.BAD_ARGUMENT)
    arithmetic = Saturating(function, known.__getitem__)
    for i, type in enumerate(types):
        with function.when(position.eq(i)):
            return_if(shape.eq(0) & bool(type.ndim), Status.BAD_ARGUMENT)
            for axis, size in enumerate(type.shape):
                is_known = sizes.symbols_in([size]) <= known.keys()
                memory.store(arithmetic.value(sizes.maximum(size, 0) if is_known else -1), shape.offset(axis, 8))
    function.return_(function.constant(I32, Status.OK))


def _names(module: Module, kind: str, names: Sequence[str]) -> None:
    with entry(module, f"{kind}_count", [], I32) as function:
        function.return_(function.constant(I32, len(names)))
    _texts(module, f"{kind}_name", names)


def _texts(module: Module, name: str, texts: Sequence[str]) -> None:
    with entry(module, name, [I32], PTR) as function:
        function.return_(text_at(_checked(function.parameters[0], len(texts), function.constant(PTR, 0)), texts))


def _numbers(module: Module, name: str, numbers: Sequence[int]) -> None:
    with entry(module, name, [I32], I32) as function:
        function.return_(number_at(_checked(function.parameters[0], len(numbers), function.constant(I32, -1)), numbers))


def _checked(position: Value, count: int, failure: Value | Status) -> Value:
    return_if((position < 0) | (position >= count), failure)
    return position.to(I64)
