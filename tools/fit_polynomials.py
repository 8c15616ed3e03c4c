"""Prints the coefficient tables of `plait.kernel.coefficients`. Needs `mpmath`.

Each fit is a weighted least-squares fit at Chebyshev nodes, reweighted until its relative error is level.
"""

from collections.abc import Callable

import mpmath as mp

mp.mp.dps = 50


def fit(function: Callable, low: float, high: float, top: int, bottom: int = 0) -> list[list[float]]:
    """Polynomials P and Q of the given degrees, lowest power first, with Q(0) = 1 and P / Q near `function`."""
    count = 6 * (top + bottom + 2)
    xs = [(low + high) / 2 + (high - low) / 2 * mp.cos(mp.pi * (i + 0.5) / count) for i in range(count)]
    ys = [function(x) for x in xs]
    weights, q = [mp.mpf(1)] * count, [mp.mpf(1)]
    for _ in range(12):
        scales = [mp.sqrt(w) / (y * mp.polyval(q[::-1], x)) for x, y, w in zip(xs, ys, weights, strict=True)]
        rows = [
            [s * x**k for k in range(top + 1)] + [-s * y * x**k for k in range(1, bottom + 1)]
            for x, y, s in zip(xs, ys, scales, strict=True)
        ]
        solution = list(mp.lu_solve(mp.matrix(rows), mp.matrix([s * y for s, y in zip(scales, ys, strict=True)])))
        p, q = solution[: top + 1], [1, *solution[top + 1 :]]
        errors = [abs(mp.polyval(p[::-1], x) / mp.polyval(q[::-1], x) / y - 1) for x, y in zip(xs, ys, strict=True)]
        weights = [w * e / max(errors) + 1e-12 for w, e in zip(weights, errors, strict=True)]
    print(f"# Relative error {float(max(errors)):.1e}.")
    return [[float(c) for c in p], [float(c) for c in q]][: 2 if bottom else 1]


def of_square(function: Callable) -> Callable:
    return lambda z: function(mp.sqrt(z))


def scaled_erfc(t: float) -> float:
    x = 2 * (1 + t) / (1 - t)
    return mp.erfc(x) * mp.exp(x * x)


HALF_LN2, QUARTER_TURN = 0.3466, 0.79
expm1_tail = lambda r: (mp.expm1(r) - r) / r**2  # noqa: E731
log_tail = of_square(lambda s: (2 * mp.atanh(s) - 2 * s) / s**3)
sin_tail = of_square(lambda r: (mp.sin(r) - r) / r**3)
cos_tail = of_square(lambda r: (mp.cos(r) - 1) / r**2)
atan_tail = of_square(lambda t: (mp.atan(t) - t) / t**3)
erf_over_x = of_square(lambda x: mp.erf(x) / x)

TABLES = {
    "EXPM1_32": (expm1_tail, -HALF_LN2, HALF_LN2, 4),
    "EXPM1_64": (expm1_tail, -HALF_LN2, HALF_LN2, 10),
    "LOG_32": (log_tail, 0, 0.0295, 2),
    "LOG_64": (log_tail, 0, 0.0295, 6),
    "SIN_64": (sin_tail, 0, QUARTER_TURN**2, 5),
    "COS_64": (cos_tail, 0, QUARTER_TURN**2, 6),
    "ATAN_32": (atan_tail, 0, 1, 8),
    "ATAN_64": (atan_tail, 0, 1, 20),
    "TANH_32": (of_square(lambda x: mp.tanh(x) / x), 0, 81, 4, 4),
    "ERF_32": (erf_over_x, 0, 16, 5, 5),
    "ERF_NEAR_64": (erf_over_x, 0, 1, 12),
    "ERF_FAR_64": (scaled_erfc, -1 / 3, 0.5, 16),
}

if __name__ == "__main__":
    for name, arguments in TABLES.items():
        parts = [tuple(part) for part in fit(*arguments)]
        print(f"{name} = {parts[0] if len(parts) == 1 else tuple(parts)}")
