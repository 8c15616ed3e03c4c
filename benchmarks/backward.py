"""Convolution, pooling and resizing: each reverse derivative against its forward pass, with channels last."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import plait
from benchmarks.timing import best_medians
from plait import nn

THREADS = 2
RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((8, 56, 56, 64), np.float32)
DENSE, DEPTHWISE = (RANDOM.standard_normal((64, inputs, 3, 3), np.float32) for inputs in (64, 1))


def doubled(x: Any) -> Any:
    """Nearest-neighbour resizing, as a loaded Resize is computed."""
    for axis in (2, 3):
        x = plait.take(x, plait.arange(2 * x.shape[axis]) // 2, axis=axis)
    return x


#: A function of an image and a kernel, the kernel, and which of the two it is differentiated by.
CASES: dict[str, tuple[Callable[..., Any], Any, int]] = {
    "conv 3x3, by its input": (partial(nn.conv2d, padding=1), DENSE, 0),
    "conv 3x3, by its kernel": (partial(nn.conv2d, padding=1), DENSE, 1),
    "conv 3x3 stride 2, by its input": (partial(nn.conv2d, stride=2, padding=1), DENSE, 0),
    "conv 3x3 stride 2, by its kernel": (partial(nn.conv2d, stride=2, padding=1), DENSE, 1),
    "depthwise 3x3, by its input": (partial(nn.conv2d, padding=1, groups=64), DEPTHWISE, 0),
    "depthwise 3x3, by its kernel": (partial(nn.conv2d, padding=1, groups=64), DEPTHWISE, 1),
    "max pool 2x2": (lambda x, _: nn.max_pool2d(x, 2), DENSE, 0),
    "max pool 3x3 stride 2": (lambda x, _: nn.max_pool2d(x, 3, 2, 1), DENSE, 0),
    "average pool 3x3 stride 2": (lambda x, _: nn.avg_pool2d(x, 3, 2, 1), DENSE, 0),
    "resize by 2": (lambda x, _: doubled(x), DENSE, 0),
}


def seconds(function: Callable[..., Any], kernel: Any, varied: int) -> list[float]:
    def forward(x: Any, kernel: Any) -> Any:
        return plait.moveaxis(function(plait.moveaxis(x, -1, 1), kernel), 1, -1)

    def backward(x: Any, kernel: Any, cotangent: Any) -> Any:
        return plait.vjp(forward, x, kernel)[1](cotangent)[varied]

    fast_forward, fast_backward = plait.jit(forward, threads=THREADS), plait.jit(backward, threads=THREADS)
    cotangent = fast_forward(X, kernel)
    expected = np.asarray(backward(X, kernel, cotangent))
    np.testing.assert_allclose(fast_backward(X, kernel, cotangent), expected, atol=1e-4 * abs(expected).max())
    return best_medians(lambda: fast_forward(X, kernel), lambda: fast_backward(X, kernel, cotangent), seconds=0.05)


def main() -> None:
    print("| operator | forward ms | backward ms | ratio |\n|---|---:|---:|---:|")
    for title, case in CASES.items():
        forward, backward = seconds(*case)
        print(f"| {title} | {forward * 1e3:.2f} | {backward * 1e3:.2f} | {backward / forward:.1f} |")


if __name__ == "__main__":
    main()
