"""What a function's bytecode tells: which names it uses and how, and where the result of a call goes.

Instructions differ between versions of Python, so uses are told by their neighbours and their place in the source.
Whatever is not recognised counts as read.
"""

import dis
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from enum import IntEnum
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FrameType
from typing import NamedTuple

import numpy as np


class Use(IntEnum):
    """Each takes in those before it."""

    NONE = 0
    #: Only counted up or appended to, as a log is.
    LOGGED = 1
    #: Only assigned to.
    STORED = 2
    #: Only its length or shape is taken.
    MEASURED = 3
    #: Only indexed by strings that are written in the code.
    KEYED = 4
    READ = 5


class Names(NamedTuple):
    #: Globals, and variables of enclosing functions.
    variables: Mapping[str, Use]
    #: Of any object.
    attributes: Mapping[str, Use]
    #: The variables and attributes that it assigns to.
    assigned: frozenset[str]
    strings: frozenset[str]
    imports: frozenset[str]
    #: Whether it may use an attribute that it does not name.
    reflects: bool
    #: Whether it may ask for the type of a number.
    asks_types: bool


_VARIABLE_OPS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "STORE_GLOBAL", "STORE_DEREF")
_MEMBER_OPS = ("LOAD_ATTR", "LOAD_METHOD")
_ATTRIBUTE_OPS = (*_MEMBER_OPS, "LOAD_SUPER_ATTR", "STORE_ATTR", "DELETE_ATTR", "IMPORT_FROM")
_APPENDING = {"append", "appendleft", "extend", "add"}
_MEASURING = {"shape", "ndim", "size", "dtype"}
_TYPE_TESTS = {"isinstance", "type", "__class__", "MATCH_CLASS"}
_NUMBER_TYPES = {"int", "float", "Number", "Real", "Integral", "Tensor", "ndarray", "__name__"}
_BY_NAME = {"hasattr", "getattr", "setattr"}
_REFLECTING = {"vars", "__dict__", "asdict", "astuple", "attrgetter"}
_IN_EXPRESSIONS = ("LOAD_", "BINARY_", "UNARY_", "COMPARE_", "CALL", "FORMAT_", "BUILD_", "PUSH_NULL", "CONVERT_")
_REPORTING = {"print", "debug", "info", "warning", "warn", "log", "write", "add_scalar", "set_postfix"}


@lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names:
    """Those of nested functions and comprehensions too."""
    variables: dict[str, Use] = {}
    attributes: dict[str, Use] = {}
    everything: list[dis.Instruction] = []
    for instructions in map(_instructions, _with_nested(code)):
        everything += instructions
        for instruction, use in zip(instructions, _uses(instructions), strict=True):
            if instruction.opname in _VARIABLE_OPS + _ATTRIBUTE_OPS:
                table = variables if instruction.opname in _VARIABLE_OPS else attributes
                table[instruction.argval] = max(use, table.get(instruction.argval, Use.NONE))
    words = {*variables, *attributes, *(x.opname for x in everything)}
    strings = frozenset(x.argval for x in everything if _is_string(x))
    assigned = frozenset(x.argval for x in everything if x.opname.startswith(("STORE_", "DELETE_")))
    if words & _BY_NAME:
        attributes.update(dict.fromkeys(strings, Use.READ))
    by_name = (i for i, x in enumerate(everything) if x.opname == "LOAD_GLOBAL" and x.argval in _BY_NAME)
    reflects = bool(words & _REFLECTING) or not all(_names_attribute(everything[i + 1 : i + 9]) for i in by_name)
    tests_class = words & _TYPE_TESTS and words & _NUMBER_TYPES
    tests_members = words & _BY_NAME and strings & _MEASURING
    tests_identity = any(type(a.argval) is bool and b.opname == "IS_OP" for a, b in pairwise(everything))
    imports = frozenset(x.argval for x in everything if x.opname == "IMPORT_NAME")
    asks_types = bool(tests_class or tests_members or tests_identity or "isscalar" in words)
    return Names(variables, attributes, assigned, strings, imports, reflects or "setattr" in words, asks_types)


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


@lru_cache(maxsize=256)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [x for x in dis.get_instructions(code) if x.opname not in ("EXTENDED_ARG", "PRECALL", "KW_NAMES", "TO_BOOL")]


def _is_literal(instruction: dis.Instruction) -> bool:
    return instruction.opname in ("LOAD_CONST", "LOAD_SMALL_INT")


def _is_string(instruction: dis.Instruction) -> bool:
    return instruction.opname == "LOAD_CONST" and isinstance(instruction.argval, str)


def _names_attribute(arguments: Sequence[dis.Instruction]) -> bool:
    """Whether they are a dotted name and then a string, as in `getattr(self.config, "depth", 1)`."""
    rest = [x for x in arguments[1:] if x.opname != "LOAD_ATTR"]
    return len(rest) > 1 and _is_string(rest[0]) and not rest[1].opname.startswith(("BINARY", "FORMAT", "LOAD_METHOD"))


def _uses(instructions: Sequence[dis.Instruction]) -> Iterator[Use]:
    counted = {_start(x) for step, x in pairwise(instructions) if _is_literal(step) and x.argrepr == "+="} - {None}
    measured = {_start(x, len("len(")) for x in instructions if x.opname == "LOAD_GLOBAL" and x.argval == "len"}
    padded = [*instructions, *[instructions[-1]] * 3]
    for instruction, following, second, third in zip(instructions, padded[1:], padded[2:], padded[3:], strict=False):
        start, member = _start(instruction), following.argval if following.opname in _MEMBER_OPS else None
        is_indexed = _is_string(following) and (second.opname.endswith("_SUBSCR") or second.argrepr == "[]")
        is_looked_up = member == "get" and _is_string(second) and third.opname in ("CALL", "LOAD_CONST")
        if start in counted or member in _APPENDING:
            yield Use.LOGGED
        elif instruction.opname.startswith("STORE_") or (is_indexed and second.opname == "STORE_SUBSCR"):
            yield Use.STORED
        elif member in _MEASURING or (start and start in measured and following.opname == "CALL"):
            yield Use.MEASURED
        else:
            yield Use.KEYED if is_indexed or is_looked_up else Use.READ


def _start(instruction: dis.Instruction, shift: int = 0) -> tuple[int, int] | None:
    span = instruction.positions
    if span is None or span.lineno is None or span.col_offset is None:
        return None
    return span.lineno, span.col_offset + shift


def is_only_reported(frame: FrameType) -> bool:
    """Whether what a frame is computing only decides a branch, or is printed, logged or put in an outer list."""
    instructions = _instructions(frame.f_code)
    # Python 3.11 may be in the PRECALL before a call, and any version may point into the caches after one.
    offsets = [x.offset for x in instructions]
    is_early = dis.opname[frame.f_code.co_code[frame.f_lasti]] == "PRECALL"
    later = instructions[bisect_right(offsets, frame.f_lasti) + is_early :]
    above = 0  # The items on the stack above the one that holds the value, or what has been made of it.
    for instruction in later:
        if instruction.opname.startswith("POP_JUMP"):
            return above == 0
        if instruction.opname == "POP_TOP":
            return above == 0 and _is_report(instructions[: instructions.index(instruction)], frame)
        if not instruction.opname.startswith(_IN_EXPRESSIONS):
            return False
        popped_early = instruction.arg if instruction.opname == "CALL" and "PRECALL" in dis.opmap else 0
        above = max(above + dis.stack_effect(instruction.opcode, instruction.arg) - (popped_early or 0), 0)
    return False


def _is_report(earlier: Sequence[dis.Instruction], frame: FrameType) -> bool:
    """Whether the last of them is a call that keeps its arguments in none of the frame's own variables."""
    start = _start(earlier[-1])
    callee = [x for x in earlier if start and _start(x) == start and x.opname.startswith("LOAD_")]
    # NumPy has a `log` and an `add` too, which can write to an array.
    if not callee or frame.f_globals.get(callee[0].argval) is np:
        return False
    is_local = callee[0].opname.startswith("LOAD_FAST") and len(callee) == 2
    return callee[-1].argval in _REPORTING or (callee[-1].argval in _APPENDING and not is_local)
