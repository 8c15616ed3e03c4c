"""The microkernel keeps its tile in registers on every instruction set."""

import re

import numpy as np
import pytest

from plait.backends.cpu.kernels.microkernel import Microkernel
from plait.backends.cpu.tiles import possible_tiles
from plait.ir import dtypes
from plait.kernel import jit
from plait.kernel.dots import must_widen
from plait.kernel.function import Module
from plait.kernel.target import STANDARD
from plait.kernel.values import BOOL, PTR
from plait.lowering.arithmetic import Arithmetic
from plait.lowering.contraction import Dot
from plait.lowering.scalar_code import register_type

MULTIPLY = re.compile(r"\b(vfmadd\w+|mulps|v?pmaddwd|vdpbf16ps|vpdpbusd|fmla|u?sdot|bfdot|mul\s+v\d+)")
VECTOR_ON_STACK = re.compile(r"%[xyz]mm.*\(%r[sb]p\)|\(%r[sb]p\).*%[xyz]mm|\bq\d+, \[sp")


def inner_loops(assembly):
    """The blocks that jump back to their own start and multiply."""
    blocks = re.findall(r"^(\.LBB\w+):\n((?:\t.*\n)+)", assembly, re.MULTILINE)
    return [
        body
        for label, body in blocks
        if re.search(rf"{re.escape(label)}$", body, re.MULTILINE) and MULTIPLY.search(body)
    ]


@pytest.mark.parametrize(
    ("dot", "weights"),
    [(Dot.PLAIN, None), (Dot.INT8, 0x3F3F3F3F), (Dot.INT8, 0x7F7F7F7F), (Dot.BFLOAT16, None)],
    ids=["float32", "seven bits", "bytes", "bfloat16"],
)
@pytest.mark.parametrize("name", STANDARD)
def test_no_vector_is_spilled_in_the_inner_loop(name, dot, weights):
    target, dtype = STANDARD[name], dtypes.float32
    if dot is Dot.BFLOAT16 and not target.has_bfloat16_dots:
        pytest.skip("the target has no dot product of bfloat16")
    if dot is Dot.INT8:
        dtype = dtypes.int64 if must_widen(target, np.int32([weights])) else dtypes.int32
    for tile in possible_tiles(dtype, target, dot):
        module = Module(target)
        with module.function("entry", [PTR, BOOL], export=True) as function:
            anywhere, resume = function.parameters
            micro = Microkernel(register_type(dtypes.int32 if dot is Dot.BFLOAT16 else dtype), dot, tile, 16, (1,), ())
            micro.call(Arithmetic(function), anywhere, 1, 384, anywhere, anywhere, resume, anywhere)
        loops = inner_loops(jit.assembly(module))
        assert loops
        assert [line for loop in loops for line in loop.splitlines() if VECTOR_ON_STACK.search(line)] == [], tile
