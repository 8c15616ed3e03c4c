"""Memory that starts on a cache line, as kernels like their constants and state."""

import numpy as np

from plait.ir.dtypes import Array
from plait.ir.graph import TensorType

ALIGNMENT = 64


def aligned_bytes(size: int) -> Array:
    """NumPy backs a large allocation with huge pages where it can."""
    memory = np.empty(size + ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    return memory[start : start + size]


def aligned_array(type: TensorType) -> Array:
    return aligned_bytes(int(type.nbytes)).view(type.dtype).reshape(type.static_shape or ())


def padded(size: int) -> int:
    return size + -size % ALIGNMENT
