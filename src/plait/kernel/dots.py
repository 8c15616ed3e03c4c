"""Exact dot products of bytes: four unsigned by four signed, in each 32-bit lane."""

from plait.kernel.target import Target
from plait.kernel.values import I32, U16, Type, Value, joined, unify

_I8, _I16 = Type("i", 8), Type("i", 16)
_PAIRWISE = {128: "sse2.pmadd.wd", 256: "avx2.pmadd.wd", 512: "avx512.pmaddw.d.512"}


def has_byte_dots(target: Target) -> bool:
    """Whether `add_byte_products` is one instruction."""
    return (
        "avx512vnni" in target.features
        or "i8mm" in target.features
        or ("avxvnni" in target.features and target.vector_bytes < 64)
    )


def multiplies_halves(target: Target) -> bool:
    """Whether the unsigned bytes are better widened to 16 bits beforehand, for `add_half_products`."""
    return target.is_x86 and not has_byte_dots(target)


def add_half_products(widened: Value, signed: Value, total: Value) -> Value:
    """As `add_byte_products`, for one 64-bit word of four widened bytes. Each lane has two neighbouring totals."""
    function = total.function
    bits = 8 * function.target.vector_bytes if "avx2" in function.target.features else 128
    a, b, count = widened.splat(bits // 64).viewed(_I16), signed.viewed(_I8), bits // 16
    pieces = (b.shuffle(range(start, start + count)).to(_I16) for start in range(0, b.lanes, count))
    return total + joined(
        [function.call_external(f"llvm.x86.{_PAIRWISE[bits]}", I32.times(bits // 32), a, piece) for piece in pieces]
    )


def add_neighbours(vector: Value) -> Value:
    return vector.shuffle(range(0, vector.lanes, 2)) + vector.shuffle(range(1, vector.lanes, 2))


def add_byte_products(unsigned: Value, signed: Value, total: Value) -> Value:
    """`total` plus the four products in each lane. Nothing saturates, so every processor agrees."""
    a, b, total = unify(unsigned, signed, total)
    function, bits = total.function, 32 * total.lanes
    target = function.target
    if has_byte_dots(target) and target.is_x86:
        return function.call_external(f"llvm.x86.avx512.vpdpbusd.{bits}", total.type, total, a, b)
    if has_byte_dots(target):
        octets = (x.viewed(_I8) for x in (a, b))
        return function.call_external("llvm.aarch64.neon.usdot.v4i32.v16i8", total.type, total, *octets)
    if "dotprod" in target.features:
        # It multiplies only like signs, so 128 is taken from the unsigned bytes and made up for by itself.
        shift = a.like(0x80808080)
        return _signed_dot(total - _signed_dot(total.like(0), shift, b), a ^ shift, b)
    wide_a, wide_b = a.viewed(U16), b.viewed(_I16)
    for x, y in (((wide_a & 255).viewed(_I16), (wide_b << 8) >> 8), ((wide_a >> 8).viewed(_I16), wide_b >> 8)):
        total += add_neighbours((x * y).to(I32))
    return total


def _signed_dot(total: Value, a: Value, b: Value) -> Value:
    function, operands = total.function, [total, *(x.viewed(_I8) for x in (a, b))]
    callee = function.module.declare("llvm.aarch64.neon.sdot.v4i32.v16i8", total.type, [x.type for x in operands])
    return function.pure(total.type, f"call {total.type} {callee}({', '.join(map(str, operands))})", *operands)
