"""Long attention against PyTorch's: time, and the memory that it takes beyond that of an idle process."""

import ctypes
import statistics
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks import BenchmarkError
from benchmarks.accuracy import TOLERANCE, relative_error
from benchmarks.arguments import make_parser
from benchmarks.report import table
from benchmarks.timing import times
from benchmarks.worker import peak_bytes


class Case(NamedTuple):
    heads: int
    tokens: int
    is_causal: bool
    #: Whether it is the gradient of the result's squares, by the queries, keys and values.
    is_gradient: bool


CASES = {
    "causal": Case(1, 32768, is_causal=True, is_gradient=False),
    "gradient": Case(12, 4096, is_causal=False, is_gradient=True),
    "causal-gradient": Case(12, 4096, is_causal=True, is_gradient=True),
}
_HEAD_SIZE = 64


def in_plait(case: Case, threads: int) -> Callable[..., Any]:
    import plait

    def attend(*qkv: plait.Tensor) -> list[plait.Tensor]:
        return [plait.nn.scaled_dot_product_attention(*qkv, is_causal=case.is_causal)]

    gradient = plait.grad(lambda *qkv: plait.sum(attend(*qkv)[0] ** 2), (0, 1, 2))
    # A model is compiled before it is run, so that the compiler's memory does not count.
    specs = dict.fromkeys("qkv", plait.spec("float32", 1, case.heads, case.tokens, _HEAD_SIZE))
    model = plait.trace(lambda q, k, v: (gradient if case.is_gradient else attend)(q, k, v), **specs)
    compiled = model.compile(threads=threads)
    return lambda *qkv: list(compiled.run(dict(zip("qkv", qkv, strict=True))).values())


def in_pytorch(case: Case, threads: int) -> Callable[..., Any]:
    import torch

    def run(*arrays: np.ndarray) -> list[np.ndarray]:
        qkv = [torch.from_numpy(array).requires_grad_(case.is_gradient) for array in arrays]
        result = torch.nn.functional.scaled_dot_product_attention(*qkv, is_causal=case.is_causal)
        return [x.numpy() for x in (torch.autograd.grad((result**2).sum(), qkv) if case.is_gradient else [result])]

    torch.set_num_threads(threads)
    run(*np.ones((3, 1, 1, 8, _HEAD_SIZE), np.float32))  # Loads its libraries.
    return run


def measure(engine: Callable[..., Any], case: Case, threads: int) -> tuple[float, int, list[np.ndarray]]:
    run = engine(case, threads)
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    idle = peak_bytes()
    qkv = np.random.default_rng(0).standard_normal((3, 1, case.heads, case.tokens, _HEAD_SIZE), np.float32)
    seconds = statistics.median(times(lambda: run(*qkv), 0, 3))
    return seconds, peak_bytes() - idle, run(*qkv)


def main() -> None:
    options, rows = make_parser("benchmarks.attention", __doc__, CASES).parse_args(), []
    for name in options.names:
        with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as child:
            found = [child.submit(measure, engine, CASES[name], options.threads) for engine in (in_plait, in_pytorch)]
            (ours, our_bytes, outputs), (theirs, their_bytes, expected) = (future.result() for future in found)
        if (error := relative_error(outputs, expected)) > TOLERANCE:
            raise BenchmarkError(f"{name} differs from PyTorch's by {error:.1e}.")
        speed = [f"{ours:.2f}", f"{theirs:.2f}", f"{theirs / ours:.2f}"]
        rows.append(
            [name, *speed, f"{our_bytes / 1e6:.0f}", f"{their_bytes / 1e6:.0f}", f"{our_bytes / their_bytes:.2f}"]
        )
    print(table(["case", "plait, s", "PyTorch", "speed-up", "plait, MB", "PyTorch", "ratio"], rows))


if __name__ == "__main__":
    main()
