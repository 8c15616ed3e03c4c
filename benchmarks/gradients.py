"""Input gradients of loaded models under `jit`: checked by finite differences, and timed against the forward run.

python -m benchmarks.gradients
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import plait
from benchmarks.cases import RACES
from benchmarks.timing import best_medians

#: For each model, the input or the weight by which it is differentiated.
VARIED = {"minilm-128": "embeddings.word_embeddings.weight", "resnet50": "x", "silero": "input"}
STEP, TOLERANCE, THREADS = 1e-6, 1e-3, 2


def scalar_function(model: plait.Model, inputs: dict[str, Any], name: str) -> tuple[Callable[..., Any], Any]:
    """A fixed random projection of the first output, as a function of what is varied and the other inputs."""
    first = next(iter(model.run(inputs).values()))
    direction = np.random.default_rng(0).standard_normal(first.shape).astype(first.dtype)

    def function(varied: Any, others: dict[str, Any]) -> Any:
        outputs = model(**others | ({name: varied} if name in inputs else {}))
        return plait.sum((outputs[0] if isinstance(outputs, tuple) else outputs) * direction)

    return function, inputs[name] if name in inputs else model.parameters()[name]


def finite_difference(model: plait.Model, inputs: dict[str, Any], name: str, direction: Any) -> float:
    """The slope along `direction`, in float64."""
    wide = model.astype("float64")
    function, varied = scalar_function(wide, inputs, name)
    start, ends = np.asarray(varied, np.float64), []
    for sign in (1, -1):
        moved = start + sign * STEP * direction
        if isinstance(varied, plait.Parameter):
            varied.value = moved
        ends.append(float(plait.jit(function)(moved, inputs)))
    return (ends[0] - ends[1]) / (2 * STEP)


def main() -> None:
    print("| model | by | error | forward ms | gradient ms | ratio |\n|---|---|---:|---:|---:|---:|")
    for case, name in VARIED.items():
        race = RACES[case]
        model, inputs = plait.load(race.source.path()), race.make_inputs(*race.arguments)
        function, varied = scalar_function(model, inputs, name)
        gradient, forward = plait.jit(plait.grad(function), threads=THREADS), model.compile(threads=THREADS)
        found = np.asarray(gradient(varied, inputs), np.float64)
        # Along the gradient itself an error in size shows, and along a random direction one in any element.
        directions = [found / np.linalg.norm(found), np.random.default_rng(1).standard_normal(found.shape)]
        errors = [abs(finite_difference(model, inputs, name, d) - np.vdot(found, d)) for d in directions]
        error = max(errors) / np.linalg.norm(found)
        if not error < TOLERANCE:
            raise SystemExit(f"The gradient of {case} is off by {error:.1e} of its length.")
        run, slope = best_medians(partial(forward.run, inputs), partial(gradient, varied, inputs), seconds=0.5)
        print(f"| {case} | `{name}` | {error:.0e} | {run * 1e3:.3g} | {slope * 1e3:.3g} | {slope / run:.2f} |")


if __name__ == "__main__":
    main()
