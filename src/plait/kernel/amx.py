"""The eight matrix registers of Intel's AMX, each of 16 rows of 16 words. The caller allots them, by number."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from plait.kernel.function import Function, Module
from plait.kernel.values import U8, Value

SIDE, ROW_BYTES, COUNT = 16, 64, 8
BYTES = SIDE * ROW_BYTES
# The first palette, then the width in bytes of each of 16 possible registers, and then the height of each.
_SHAPES = [1, *[0] * 15, *[ROW_BYTES, 0] * COUNT, *[0, 0] * COUNT, *[SIDE] * COUNT, *[0] * COUNT]


_CONFIGURE = "llvm.x86.ldtilecfg"


def are_used_in(module: Module) -> bool:
    return module.has(_CONFIGURE)


@contextmanager
def in_use(function: Function) -> Iterator[None]:
    """Surrounds all other use. Once they are released, the system need not save them when it switches threads."""
    function.run_external(_CONFIGURE, function.address_of(function.module.table(U8, _SHAPES)))
    yield
    function.run_external("llvm.x86.tilerelease")


@contextmanager
def summing(places: Mapping[int, Value], row_stride: int, resume: Value) -> Iterator[None]:
    """These registers start from zero, or with `resume`, from their places in memory. At the end they go there."""
    function = resume.function
    with function.when(resume):
        for register, place in places.items():
            load(register, place, row_stride)
    with function.when(~resume):
        for register in places:
            _run(function, "tilezero", [register])
    yield
    for register, place in places.items():
        _run(function, "tilestored64", [register], place, function.index(row_stride))


def load(register: int, pointer: Value, row_stride: int) -> None:
    _run(pointer.function, "tileloadd64", [register], pointer, pointer.function.index(row_stride))


def add_byte_products(function: Function, unsigned: int, signed: int, total: int) -> None:
    """A product of matrices whose words multiply as in `dots.add_byte_products`."""
    _run(function, "tdpbusd", [total, unsigned, signed])


def add_bfloat16_products(function: Function, left: int, right: int, total: int) -> None:
    """A product of matrices whose words multiply as in `dots.add_bfloat16_products`."""
    _run(function, "tdpbf16ps", [total, left, right])


def _run(function: Function, instruction: str, registers: list[int], *operands: Value) -> None:
    function.run_external(f"llvm.x86.{instruction}", *(function.constant(U8, n) for n in registers), *operands)
