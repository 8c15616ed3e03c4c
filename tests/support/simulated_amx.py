"""AMX's instructions as plain vector code, after the pseudo-code in Intel's manual, for processors that lack them."""

from contextlib import nullcontext

import pytest

from plait.backends.cpu.kernels import microkernel
from plait.kernel import amx, conversion, jit, memory
from plait.kernel.function import Variable
from plait.kernel.target import host
from plait.kernel.values import F32, I32
from plait.lowering.contraction import BFLOAT16_BITS, Dot
from plait.lowering.scalar_code import CODE

_ROW = I32.times(amx.SIDE)


def install(monkeypatch, target):
    """Code that is written for `target` is then made for this machine. Returns the target."""
    if not host().is_x86:
        pytest.skip("the simulation is made for x86")
    new_machine, machine = jit._new_machine, jit._machine
    monkeypatch.setattr(jit, "_new_machine", lambda _: new_machine(host()))
    monkeypatch.setattr(jit, "_machine", lambda _: machine(host()))
    monkeypatch.setattr(amx, "in_use", lambda _: nullcontext())
    monkeypatch.setattr(amx, "_run", _run)
    monkeypatch.setitem(CODE, BFLOAT16_BITS, conversion.to_bfloat16)
    for name in ("INT8", "BFLOAT16"):
        monkeypatch.setitem(microkernel._ACCUMULATE, Dot[name], _PRODUCTS[name])
    return target


def _run(function, instruction, registers, pointer=None, stride=None):
    """The registers lie on the stack, since only one function ever uses them."""
    if not hasattr(function, "tiles"):
        function.tiles = function.stack(amx.COUNT * amx.BYTES)
    total, *operands = (function.tiles.offset(number, amx.BYTES) for number in registers)
    with function.loop(0, amx.SIDE) as row:
        own = total.offset(row, amx.ROW_BYTES)
        if instruction == "tilezero":
            memory.store(function.constant(_ROW, 0), own)
        elif instruction == "tileloadd64":
            memory.store(memory.load(_ROW, pointer.offset(row * stride)), own)
        elif instruction == "tilestored64":
            memory.store(memory.load(_ROW, own), pointer.offset(row * stride))
        else:
            kind, type = {"tdpbusd": ("INT8", _ROW), "tdpbf16ps": ("BFLOAT16", F32.times(amx.SIDE))}[instruction]
            (left, right), sums = operands, Variable(memory.load(type, own))
            with function.loop(0, amx.SIDE) as step:
                word = memory.load(I32, left.offset(row, amx.ROW_BYTES).offset(step, 4))
                sums.set(_PRODUCTS[kind](word, memory.load(_ROW, right.offset(step, amx.ROW_BYTES)), sums.get()))
            memory.store(sums.get(), own)


def _add_byte_products(unsigned, signed, total):
    for shift in (0, 8, 16, 24):
        total += ((unsigned >> shift) & 255) * ((signed << (24 - shift)) >> 24)
    return total


def _add_bfloat16_products(a, b, total):
    for half in (lambda x: x << 16, lambda x: x & -65536):
        total += half(a).viewed(F32) * half(b).viewed(F32)
    return total


_PRODUCTS = {"INT8": _add_byte_products, "BFLOAT16": _add_bfloat16_products}
