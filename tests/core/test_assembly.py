"""The microkernel keeps its tile in registers on every instruction set."""

import re

import pytest

from plait.backends.cpu.kernels.microkernel import Microkernel
from plait.backends.cpu.tiles import possible_tiles
from plait.ir import dtypes
from plait.kernel import jit
from plait.kernel.function import Module
from plait.kernel.target import _X86_LEVELS, Target
from plait.kernel.values import BOOL, F32, I32, PTR
from plait.lowering.arithmetic import Arithmetic

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
TARGETS = {
    **{name: Target(X86, name, features) for name, features in _X86_LEVELS.items()},
    "vnni": Target(X86, "x86-64-v4", _X86_LEVELS["x86-64-v4"] | {"avx512vnni"}),
    "neon": Target(ARM, "generic", frozenset({"neon"})),
    "i8mm": Target(ARM, "generic", frozenset({"neon", "i8mm"})),
}
MULTIPLY = re.compile(r"\b(vfmadd\w+|mulps|v?pmaddwd|vpdpbusd|fmla|usdot|mul\s+v\d+)")
VECTOR_ON_STACK = re.compile(r"%[xyz]mm.*\(%r[sb]p\)|\(%r[sb]p\).*%[xyz]mm|\bq\d+, \[sp")


def inner_loops(assembly):
    """The blocks that jump back to their own start and multiply."""
    blocks = re.findall(r"^(\.LBB\w+):\n((?:\t.*\n)+)", assembly, re.MULTILINE)
    return [
        body
        for label, body in blocks
        if re.search(rf"{re.escape(label)}$", body, re.MULTILINE) and MULTIPLY.search(body)
    ]


@pytest.mark.parametrize("of_bytes", [False, True], ids=["float32", "bytes"])
@pytest.mark.parametrize("name", TARGETS)
def test_no_vector_is_spilled_in_the_inner_loop(name, of_bytes):
    target = TARGETS[name]
    for tile in possible_tiles(dtypes.int32 if of_bytes else dtypes.float32, target, of_bytes=of_bytes):
        module = Module(target)
        with module.function("entry", [PTR, BOOL], export=True) as function:
            anywhere, resume = function.parameters
            micro = Microkernel(I32 if of_bytes else F32, of_bytes, tile, 16, (1,), ())
            micro.call(Arithmetic(function), anywhere, 1, 384, anywhere, anywhere, resume, anywhere)
        loops = inner_loops(jit.assembly(module))
        assert loops
        assert [line for loop in loops for line in loop.splitlines() if VECTOR_ON_STACK.search(line)] == [], tile
