"""What a user chooses about a compilation. `jit`, `Model.compile`, `fit`, `stream` and `export` each make one."""

import re
from dataclasses import dataclass
from numbers import Integral

from plait.errors import ArgumentError

MOST_THREADS = 256
PRECISIONS = ("float32", "bfloat16")


@dataclass(frozen=True)
class CompileOptions:
    #: None for the cores that the process may use.
    threads: int | None = None
    #: What the operands of float32 matrix products and convolutions may be rounded to.
    precision: str = "float32"
    winograd: bool = True
    device: str = "cpu"
    checked: bool = False
    #: Whether code for many rows may keep its own copy of narrow weights, in the order in which it decodes them.
    repack: bool = True

    def __post_init__(self) -> None:
        threads, precision, device = self.threads, self.precision, self.device
        if threads is not None and not (isinstance(threads, Integral) and 1 <= threads <= MOST_THREADS):
            raise ArgumentError(f"threads must be a whole number from 1 to {MOST_THREADS}, but got {threads!r}.")
        if not (isinstance(precision, str) and precision in PRECISIONS):
            raise ArgumentError(f'precision must be "float32" or "bfloat16", but got {precision!r}.')
        if not isinstance(device, str) or not re.fullmatch(r"cpu|cuda(:([0-9]+|simulated))?", device):
            raise ArgumentError(f'device must be "cpu", "cuda", "cuda:N" or "cuda:simulated", but got {device!r}.')
        if threads is not None and device != "cpu":
            raise ArgumentError(f"threads is for the CPU, but the device is {device}.")
