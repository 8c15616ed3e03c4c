"""Discrete Fourier transforms, with NumPy's names and conventions. A complex tensor is a `Complex` pair."""

from plait.fft.frequencies import fftfreq, fftshift, ifftshift, rfftfreq
from plait.fft.pairs import Complex
from plait.fft.transforms import fft, fftn, ifft, ifftn, irfft, irfftn, rfft, rfftn

__all__ = [
    "Complex", "fft", "fftfreq", "fftn", "fftshift", "ifft", "ifftn", "ifftshift", "irfft", "irfftn", "rfft",
    "rfftfreq", "rfftn",
]  # fmt: skip
