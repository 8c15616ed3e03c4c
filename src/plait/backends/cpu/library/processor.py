"""Code that asks whether the processor has a target's instructions, and needs none of them itself."""

from functools import reduce

from plait.kernel import memory
from plait.kernel.function import Function
from plait.kernel.target import ARM_BITS, STANDARD, Target
from plait.kernel.values import I32, I64, Value

# `cpuid(leaf + (subleaf << 32), registers)`: push rbx; mov eax, edi; shr rdi, 32; mov ecx, edi; cpuid;
# mov [rsi], eax; mov [rsi+4], ebx; mov [rsi+8], ecx; mov [rsi+12], edx; pop rbx
_CPUID = bytes.fromhex("53 89f8 48c1ef20 89f9 0fa2 8906 895e04 894e08 89560c 5b")
# `xgetbv(number, registers)`: mov ecx, edi; xgetbv; mov [rsi], eax
_XGETBV = bytes.fromhex("89f9 0f01d0 8906")
_EAX, _EBX, _ECX = 0, 4, 8
_EXTENDED, _SEVENTH_AND_ONE = 0x80000001, 7 + (1 << 32)
#: By leaf and register, the bit of each feature. Those that every x86-64 has are left out.
_X86_BITS = {
    (1, _ECX): {
        "sse3": 0, "ssse3": 9, "fma": 12, "cx16": 13, "sse4.1": 19, "sse4.2": 20, "movbe": 22, "popcnt": 23,
        "avx": 28, "f16c": 29,
    },
    (7, _EBX): {
        "bmi": 3, "avx2": 5, "bmi2": 8, "avx512f": 16, "avx512dq": 17, "avx512cd": 28, "avx512bw": 30, "avx512vl": 31,
    },
    (7, _ECX): {"avx512vnni": 11},
    (_SEVENTH_AND_ONE, _EAX): {"avxvnni": 4, "avx512bf16": 5},
    (_EXTENDED, _ECX): {"lzcnt": 5},
}  # fmt: skip
_OSXSAVE, _SAVES_AVX, _SAVES_AVX512 = 1 << 27, 0x06, 0xE6


def baseline(target: Target) -> Target:
    return STANDARD["x86-64" if target.is_x86 else "aarch64"]


def return_unless_suited(function: Function, status: Value) -> None:
    target = function.target

    def require(word: Value, mask: int) -> None:
        with function.when((word & mask).ne(mask)):
            function.return_(status)

    def mask_of(bits: dict[str, int]) -> int:
        return reduce(int.__or__, (1 << bit for name, bit in bits.items() if name in target.features), 0)

    if not target.is_x86:
        for entry, bits in ARM_BITS.items():
            require(function.call_external("getauxval", I64, function.index(entry)), mask_of(bits))
        return
    registers = function.stack(16)

    def ask(code: bytes, question: int, register: int) -> Value:
        function.run(
            function.module.once(code, lambda: function.module.machine_function(code)),
            function.index(question),
            registers,
        )
        return memory.load(I32, registers.offset(register))

    # In this order, each answer shows that the next question may be asked.
    for (leaf, register), bits in _X86_BITS.items():
        if mask := mask_of(bits):
            if leaf == 7:
                require((ask(_CPUID, 0, _EAX) >= 7).to(I32), 1)
            require(ask(_CPUID, leaf, register), mask)
    if "avx" in target.features:
        require(ask(_CPUID, 1, _ECX), _OSXSAVE)
        require(ask(_XGETBV, 0, _EAX), _SAVES_AVX512 if "avx512f" in target.features else _SAVES_AVX)
