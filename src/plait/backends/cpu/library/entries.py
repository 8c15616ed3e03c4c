"""What the public functions of a library share: their names, the checks of their arguments, and tables."""

import operator
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from itertools import accumulate

from plait.backends.cpu.library.interface import Status
from plait.ir.sizes import Symbol
from plait.kernel import memory
from plait.kernel.function import Function, Module
from plait.kernel.target import baseline
from plait.kernel.values import I32, I64, Type, Value
from plait.ops.checks import GREATEST_SIZE


@contextmanager
def entry(module: Module, name: str, parameters: Sequence[Type], result: Type | None = None) -> Iterator[Function]:
    """Any of these may be called on a processor that `create` would refuse."""
    with module.function(module.public + name, parameters, result, export=True, target=baseline(module.target)) as made:
        yield made


def return_if(condition: Value, result: Value | Status) -> None:
    function = condition.function
    with function.when(condition):
        function.return_(function.constant(I32, result) if isinstance(result, Status) else result)


def is_misaligned(pointer: Value, alignment: int) -> Value:
    return (pointer.address() & (alignment - 1)).ne(0)


def free_sizes(array: Value, symbols: Iterable[Symbol], failure: Value | Status) -> dict[Symbol, Value]:
    """The caller's values for `symbols`, once they have been checked."""
    if not (symbols := list(symbols)):
        return {}
    return_if(array.eq(0), failure)
    found = {symbol: memory.load(I64, array.offset(i, 8)) for i, symbol in enumerate(symbols)}
    return_if(reduce(operator.or_, ((n < 0) | (n > GREATEST_SIZE) for n in found.values())), failure)
    return found


def number_at(position: Value, numbers: Sequence[int], type: Type = I32) -> Value:
    function = position.function
    return memory.load(type, function.address_of(function.module.table(type, numbers)).offset(position, type.bits // 8))


def text(function: Function, content: str) -> Value:
    return function.address_of(function.module.text(_encoded(content)))


def text_at(position: Value, texts: Sequence[str]) -> Value:
    """The texts lie end to end, since a table of pointers would need relocating."""
    function, distinct = position.function, {content: _encoded(content) for content in texts}
    starts = dict(zip(distinct, accumulate((len(code) + 1 for code in distinct.values()), initial=0), strict=False))
    joined = function.address_of(function.module.text(b"\0".join(distinct.values())))
    return joined.offset(number_at(position, [starts[content] for content in texts]).to(I64))


def _encoded(content: str) -> bytes:
    return content.replace("\0", r"\x00").encode(errors="backslashreplace")
