"""Conversions that LLVM leaves undefined, or would hand to helper libraries that may not be loaded."""

from plait.kernel.values import F16, F32, I32, U16, U32, Type, Value, minimum, select


def saturate(x: Value, integer: Type) -> Value:
    """A float as an integer: towards zero, held within the type's range, with NaN as 0."""
    low = -(1 << (integer.bits - 1)) if integer.kind == "i" else 0
    beyond = low + (1 << integer.bits)
    if integer.bits < 32:
        # A float holds both ends of so short a range. NaN goes to the lower.
        number = select(x.eq(x), x, 0) if low else x
        return minimum(select(number > low, number, low), beyond - 1).to(I32).to(integer)
    whole = select((x > low) & (x < beyond), x, 0).to(integer)
    return select(x <= low, low, select(x >= beyond, beyond - 1, whole))


def from_bfloat16(bits: Value) -> Value:
    return (bits.to(U32) << 16).viewed(F32)


def to_bfloat16(x: Value) -> Value:
    bits = x.viewed(U32)
    nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return select(x.ne(x), 0x7FC0, nearest_even).to(U16)


_EXPONENT_GAP = (127 - 15) << 23


def from_float16(bits: Value) -> Value:
    if bits.function.target.converts_float16:
        return bits.viewed(F16).to(F32)
    magnitude = bits.to(U32) & 0x7FFF
    normal = (magnitude << 13) + select(magnitude >= 0x7C00, magnitude.like(2 * _EXPONENT_GAP), _EXPONENT_GAP)
    subnormal = (magnitude.to(F32) * 2.0**-24).viewed(U32)
    return (select(magnitude < 0x400, subnormal, normal) | ((bits.to(U32) & 0x8000) << 16)).viewed(F32)


def to_float16(x: Value) -> Value:
    if x.function.target.converts_float16:
        return x.to(F16).viewed(U16)
    size = abs(x)
    bits = size.viewed(U32)
    normal = (bits - _EXPONENT_GAP + 0xFFF + ((bits >> 13) & 1)) >> 13
    # Beside 0.5, a float32's last place is the least float16, so the addition does the rounding.
    subnormal = (size + 0.5).viewed(U32) - 0x3F000000
    magnitude = select(size >= 65536, 0x7C00, select(size < 2.0**-14, subnormal, normal))
    return (select(x.ne(x), 0x7E00, magnitude) | ((x.viewed(U32) >> 16) & 0x8000)).to(U16)
