"""The kernels of one model, slowest first, beside what this machine can do at most."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

import plait
from benchmarks.arguments import make_parser
from benchmarks.cases import RACES
from benchmarks.matmul import peak_loop
from benchmarks.report import table
from benchmarks.timing import best_medians
from plait.backends.cpu.image import Options
from plait.backends.cpu.profile import KernelProfile, TimedExecutable
from plait.ir.graph import Graph, subgraphs
from plait.kernel.target import host

RUNS, ROWS = 25, 20
QUIET = {"constant", "broadcast", "reshape", "transpose", "retype", "fused"}


def limits(threads: int) -> tuple[float, float]:
    """Operations a second on registers, and bytes a second from memory."""
    peak, operations = peak_loop()
    data, total = (np.ones((1 << 13, 1 << 13), np.float32), plait.jit(lambda x: plait.sum(x, axis=1), threads=threads))
    total(data)
    computing, reading = best_medians(peak, lambda: total(data), seconds=0.05)
    return threads * operations / computing, data.nbytes / reading


def operators(graph: Graph) -> Iterator[str]:
    for node in graph.nodes:
        yield node.op.name
        for inner in subgraphs(node):
            yield from operators(inner)


def profile(name: str, threads: int) -> list[KernelProfile]:
    race = RACES[name]
    model, feeds = plait.load(race.source.path()), race.make_inputs(*race.arguments)
    general, inputs = model._variants.general, [feeds[name] for name in model.inputs]
    weights = {len(inputs) + i: np.asarray(weight) for i, weight in enumerate(general.weights)}
    executable = TimedExecutable(general.graph, weights, Options(host(), threads))
    return executable.profile(executable.prepare([x.shape for x in inputs]), inputs, RUNS)


def main() -> None:
    options = make_parser("benchmarks.profile", __doc__, RACES).parse_args()
    peak, bandwidth = limits(options.threads)
    print(f"Limits: {peak / 1e9:.0f} float32 GFLOP/s, and {bandwidth / 1e9:.0f} GB/s from memory.")
    print("The share is of the nearer one. Bytes, and data that is in a cache, can exceed it.")
    for name in options.names:
        alike = defaultdict(list)
        for kernel in profile(name, options.threads):
            names = dict.fromkeys(op for op in operators(kernel.node.attrs["body"]) if op not in QUIET)
            alike[" ".join(names) or "copy", str(kernel.types[-1]), kernel.operations].append(kernel)
        rows = []
        for (title, result, _), kernels in alike.items():
            seconds, operations, nbytes = np.sum([(k.seconds, k.operations, k.nbytes) for k in kernels], axis=0)
            rates = operations / seconds, nbytes / seconds
            share = max(rates[0] / peak, rates[1] / bandwidth)
            rows.append(
                (
                    seconds,
                    [
                        title,
                        result,
                        str(len(kernels)),
                        f"{seconds * 1e6:.1f}",
                        *(f"{r / 1e9:.0f}" for r in rates),
                        f"{share:.0%}",
                    ],
                )
            )
        print(f"\n{name}: {sum(seconds for seconds, _ in rows) * 1e3:.3g} ms in kernels\n")
        header = ["kernel", "result", "count", "µs", "GFLOP/s", "GB/s", "share"]
        print(table(header, [row for _, row in sorted(rows, reverse=True)[:ROWS]], text_columns=2))


if __name__ == "__main__":
    main()
