"""Finds the minimum of Rosenbrock's function by Newton's method. Each step is one call of native code."""

from typing import Annotated

import plait

Vector = Annotated[plait.Tensor, "n"]
Scalar = Annotated[plait.Tensor, ""]

MOST_STEPS, TOLERANCE = 100, 1e-10


def rosenbrock(x: Vector) -> Scalar:
    """A curved valley, with its floor at (1, 1, ... 1)."""
    return plait.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


@plait.jit
def newton_step(x: Vector) -> tuple[Vector, Scalar, Scalar]:
    """The next point, and the value and the length of the gradient at this one."""
    value, gradient = plait.value_and_grad(rosenbrock)(x)
    direction = plait.linalg.solve(plait.hessian(rosenbrock)(x), gradient)
    # Far from the minimum a whole step can overshoot, so this takes the best of 1, 1/2, 1/4 and so on.
    trials = x - 0.5 ** plait.arange(8, dtype=x.dtype)[:, None] * direction
    best = plait.argmin(plait.vmap(rosenbrock)(trials))
    return trials[best], value, plait.linalg.norm(gradient)


def main() -> None:
    x = plait.zeros(6, dtype=plait.float64)
    print("step      value   gradient")
    for step in range(MOST_STEPS):
        following, value, slope = newton_step(x)
        print(f"{step:4} {float(value):10.2e} {float(slope):10.2e}")
        if slope < TOLERANCE:
            print("The minimum is at", *(f"{float(element):.9f}" for element in x))
            return
        x = following
    raise SystemExit(f"No minimum after {MOST_STEPS} steps.")


if __name__ == "__main__":
    main()
