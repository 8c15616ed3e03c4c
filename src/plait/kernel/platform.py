"""What generated code needs to know about the system that it runs on, apart from the instruction set."""

from typing import NamedTuple


class Platform(NamedTuple):
    #: The vendor and system of an LLVM triple, which fix the object format and the calling convention.
    system: str
    #: Whether code may call the C library's maths.
    has_libm: bool = True
    #: The number of CLOCK_MONOTONIC.
    monotonic_clock: int = 1
    #: What `madvise` takes to back memory with huge pages, if it can.
    huge_page_advice: int | None = None


LINUX = Platform("unknown-linux-gnu", huge_page_advice=14)
MACOS = Platform("apple-darwin", monotonic_clock=6)
CUDA = Platform("nvidia-cuda", has_libm=False)
