"""Which names a function's code uses, and how. Only what it names can matter to its trace."""

import dis
from collections.abc import Iterator, Mapping
from enum import IntEnum
from functools import lru_cache
from types import CodeType
from typing import NamedTuple


class Use(IntEnum):
    """Each takes in those before it."""

    NONE = 0
    #: Only counted up or appended to, as a log is.
    LOGGED = 1
    #: Only its length or shape is taken.
    MEASURED = 2
    READ = 3


class Names(NamedTuple):
    #: Globals, and variables of enclosing functions.
    variables: Mapping[str, Use]
    #: Of any object. A string in the code may be one too.
    attributes: Mapping[str, Use]
    #: Whether it may ask for the type of a number.
    asks_types: bool


_VARIABLE_OPS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "STORE_GLOBAL", "STORE_DEREF")
_ATTRIBUTE_OPS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "STORE_ATTR", "DELETE_ATTR", "IMPORT_FROM")
_LOGGING = {"append", "appendleft", "extend", "add"}
_MEASURING = {"shape", "ndim", "size", "dtype"}
_TYPE_TESTS = {"isinstance", "type", "__class__", "MATCH_CLASS"}
_NUMBER_TYPES = {"int", "float", "Number", "Real", "Integral", "Tensor", "ndarray", "__name__"}
_DUCK_TESTS = {"hasattr", "getattr"}


@lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names:
    """Those of nested functions and comprehensions too."""
    variables: dict[str, Use] = {}
    attributes: dict[str, Use] = {}
    operations, strings = set[str](), set[str]()
    for inner in _with_nested(code):
        for instruction, use in _uses(inner):
            operations.add(instruction.opname)
            if instruction.opname in _VARIABLE_OPS + _ATTRIBUTE_OPS:
                table = variables if instruction.opname in _VARIABLE_OPS else attributes
                table[instruction.argval] = max(use, table.get(instruction.argval, Use.NONE))
        strings.update(item for item in inner.co_consts if isinstance(item, str) and item.isidentifier())
    words = {*variables, *attributes, *operations}
    tests_class = words & _TYPE_TESTS and words & _NUMBER_TYPES
    tests_duck = words & _DUCK_TESTS and strings & _MEASURING
    if words & _DUCK_TESTS:
        attributes.update(dict.fromkeys(strings, Use.READ))
    return Names(variables, attributes, bool(tests_class or tests_duck or "isscalar" in words))


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def _uses(code: CodeType) -> Iterator[tuple[dis.Instruction, Use]]:
    """Instructions differ between versions of Python, so uses are told by where they start in the source."""
    instructions = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
    augmented = {_start(x) for x in instructions if x.opname == "BINARY_OP" and x.argrepr.endswith("=")} - {None}
    measured = {_start(x, len("len(")) for x in instructions if x.opname == "LOAD_GLOBAL" and x.argval == "len"}
    for instruction, following in zip(instructions, [*instructions[1:], instructions[-1]], strict=True):
        start = _start(instruction)
        member = following.argval if following.opname in ("LOAD_ATTR", "LOAD_METHOD") else None
        if start in augmented or member in _LOGGING:
            yield instruction, Use.LOGGED
        elif member in _MEASURING or (start and start in measured and following.opname in ("PRECALL", "CALL")):
            yield instruction, Use.MEASURED
        else:
            yield instruction, Use.READ


def _start(instruction: dis.Instruction, shift: int = 0) -> tuple[int | None, int] | None:
    span = instruction.positions
    return None if span is None or span.col_offset is None else (span.lineno, span.col_offset + shift)
