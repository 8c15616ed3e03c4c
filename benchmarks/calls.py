"""Small jitted functions called from Python, against JAX. Each engine has a process of its own.

python -m benchmarks.calls
"""

import importlib
import json
import subprocess
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.timing import best_medians

ENGINES = {"plait": "plait", "jax": "jax.numpy"}
ROUNDS, CALLS_PER_TIMING = 3, 100


def workloads(engine: Any, xp: Any) -> dict[str, tuple[Callable[..., Any], list[Any]]]:
    random = np.random.default_rng(0)
    layers = [
        (m**-0.5 * random.standard_normal((m, n), np.float32), random.standard_normal(n, np.float32))
        for m, n in ((16, 64), (64, 64), (64, 1))
    ]

    def network(x: Any) -> Any:
        for weight, bias in layers[:-1]:
            x = xp.tanh(x @ weight + bias)
        return (x @ layers[-1][0] + layers[-1][1])[0]

    point, tiny = (random.standard_normal(16, np.float32), [random.standard_normal(4, np.float32) for _ in range(2)])
    affine = engine.jit(lambda x, y: x * y + x)
    return {
        "Hessian of a 16-64-64-1 tanh network": (engine.jit(engine.hessian(network)), [xp.asarray(point)]),
        "`x * y + x` on 4 elements, the engine's own arrays": (affine, [xp.asarray(x) for x in tiny]),
        "`x * y + x` on 4 elements, NumPy arrays": (affine, tiny),
    }


def measure(name: str) -> dict[str, tuple[float, Any]]:
    """Seconds a call, and the result. JAX may return before it has computed, so it is made to wait at the end."""
    found = {}
    for title, (function, args) in workloads(
        importlib.import_module(name), importlib.import_module(ENGINES[name])
    ).items():

        def calls(function: Callable[..., Any] = function, args: list[Any] = args) -> Any:
            for _ in range(CALLS_PER_TIMING):
                result = function(*args)
            return np.asarray(result)

        result = calls().tolist()
        found[title] = (best_medians(calls, seconds=0.1)[0] / CALLS_PER_TIMING, result)
    return found


def main() -> None:
    def in_process(name: str) -> Any:
        return json.loads(subprocess.check_output([sys.executable, "-m", "benchmarks.calls", name]))

    rounds = [{name: in_process(name) for name in ENGINES} for _ in range(ROUNDS)]
    print("| function | plait µs | JAX µs | ratio |\n|---|---:|---:|---:|")
    for title in rounds[0]["plait"]:
        np.testing.assert_allclose(*(rounds[0][name][title][1] for name in ENGINES), atol=1e-5)
        own, peer = (min(found[name][title][0] for found in rounds) for name in ENGINES)
        print(f"| {title} | {own * 1e6:.2f} | {peer * 1e6:.2f} | {own / peer:.2f} |")


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1]))) if sys.argv[1:] else main()
