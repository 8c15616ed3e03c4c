"""Float32 matrix products on one core, as a share of its peak, which is measured in the same run.

python -m benchmarks.matmul
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from benchmarks.timing import best_medians
from plait.backends.cpu.executable import Executable
from plait.backends.cpu.image import Options
from plait.backends.cpu.profile import peak_loop
from plait.ir.graph import type_of
from plait.kernel.target import host
from plait.ops import Tensor, asarray, gelu
from plait.ops.tracing import record

EPILOGUES = {"": lambda y, bias: y, "bias": lambda y, bias: y + bias, "bias, GELU": lambda y, bias: gelu(y + bias)}
CONSTANT = [
    (128, 384, 1536, "bias"),
    (128, 384, 1536, "bias, GELU"),
    (18, 384, 1536, ""),
    (3136, 64, 256, ""),
    (196, 1024, 256, ""),
    (1024, 1024, 1024, ""),
    (128, 1536, 384, ""),
]
AT_RUN_TIME = [(128, 384, 1536), (3136, 64, 256), (196, 1024, 256), (1024, 1024, 1024), (128, 1536, 384)]


def product(m: int, k: int, n: int, *, epilogue: str = "", turned: str = "", frozen: bool) -> Callable[[], object]:
    """A checked call of the product. `turned` names the operands that are stored transposed."""
    random = np.random.default_rng(0)
    shapes = [(k, m) if "A" in turned else (m, k), (n, k) if "B" in turned else (k, n), (n,)]
    arrays = [random.standard_normal(shape, np.float32) for shape in shapes]

    def function(a: Tensor, b: Tensor, bias: Tensor) -> Tensor:
        return EPILOGUES[epilogue]((a.mT if "A" in turned else a) @ (b.mT if "B" in turned else b), bias)

    inputs = arrays[:1] if frozen else arrays
    constants = {position: arrays[position] for position in range(len(inputs), 3)}
    executable = Executable(record(function, map(type_of, arrays)), constants, Options(host(), threads=1))
    run = partial(executable.run, executable.prepare([x.shape for x in inputs]), inputs)
    expected = np.asarray(function(*(asarray(x, "float64") for x in arrays)))
    np.testing.assert_allclose(run()[0], expected, atol=1e-5 * abs(expected).max())
    return run


def share_of_peak(call: Callable[[], object], operations: int) -> str:
    """The clock drifts, so the peak is measured beside each product, in alternating rounds."""
    peak, peak_operations = peak_loop()
    own, limit = best_medians(call, peak, seconds=0.05)
    rate, peak_rate = operations / own / 1e9, peak_operations / limit / 1e9
    return f"{rate / peak_rate:.0%} ({rate:.0f} of {peak_rate:.0f})"


def main() -> None:
    print(f"Share of the peak of one {host().cpu} core, with GFLOP/s in brackets.\n")
    print("| M x K x N | epilogue | constant weights |\n|---|---|---|")
    for m, k, n, epilogue in CONSTANT:
        share = share_of_peak(product(m, k, n, epilogue=epilogue, frozen=True), 2 * m * k * n)
        print(f"| {m} x {k} x {n} | {epilogue} | {share} |")
    print("\n| M x K x N, both at run time | A B | Aᵀ B | A Bᵀ | Aᵀ Bᵀ |\n|---|---|---|---|---|")
    for m, k, n in AT_RUN_TIME:
        calls = (product(m, k, n, turned=turned, frozen=False) for turned in ("", "A", "B", "AB"))
        print(f"| {m} x {k} x {n} | {' | '.join(share_of_peak(call, 2 * m * k * n) for call in calls)} |")


if __name__ == "__main__":
    main()
