"""A free size that a program hands back to plait stays free. `conftest.py` checks that plait compares no value."""

import numpy as np
import pytest

import plait
from plait import fft, nn, random

USES = {
    "top_k": lambda x, n: plait.top_k(x, n - 1, 0)[0],
    "tile": lambda x, n: plait.tile(x, (1, n)),
    "repeat": lambda x, n: plait.repeat(x, n, axis=1),
    "full": lambda x, n: plait.full((n, n + 1), 2.0) + plait.zeros(n + 1) + plait.ones((n, 1)),
    "arange": lambda x, n: plait.arange(1, 2 * n, 2) + plait.arange(n) + plait.arange(n, 0, -1),
    "linspace": lambda x, n: plait.linspace(0, n, n),
    "eye": lambda x, n: plait.eye(n, n + 1, k=n // 2),
    "triangles": lambda x, n: plait.tril(x, n - 4) + plait.triu(x, 4 - n),
    "reshape": lambda x, n: x.reshape(-1, n).reshape(n, 1, x.size // n),
    "broadcast": lambda x, n: plait.broadcast_to(x[:1], plait.broadcast_shapes(x.shape, (n, 1, 1))),
    "roll": lambda x, n: plait.roll(x, n // 2, 0),
    "index": lambda x, n: x[n - 1] + x[n // 2 :][0] + x[: n - 1 : 2][0],
    "update": lambda x, n: x.at[n - 1].set(n).at[: n // 2].add(1),
    "arithmetic": lambda x, n: plait.clip(x * n - n**2 % 3, 0, n) / n,
    "asarray": lambda x, n: plait.asarray([n, 1, x.size]) + plait.asarray(x.shape)[0],
    "pad": lambda x, n: plait.pad(x, ((n, 0), (0, n // 2))),
    "interpolate": lambda x, n: nn.interpolate(x[None, None], size=(2 * n, n), mode="bilinear"),
    "layer_norm": lambda x, n: nn.layer_norm(x, x.shape),
    "frequencies": lambda x, n: fft.fftfreq(n),
    "random": lambda x, n: random.normal(random.key(0), (n, 2)) + random.uniform(random.split(random.key(1), n)[0]),
    "scan": lambda x, n: plait.scan(lambda c, row: (c + row, c), x[0], x, length=n)[1],
    "callback": lambda x, n: plait.callback(np.negative, plait.spec("float32", n, 3), x),
}


@pytest.mark.parametrize("name", USES)
def test_one_graph_serves_every_size(name):
    def function(x):
        return USES[name](x, x.shape[0])

    model = plait.trace(function, x=plait.spec("float32", "n", 3))
    for n in (4, 7):
        x = np.arange(n * 3, dtype=np.float32).reshape(n, 3)
        np.testing.assert_allclose(model.interpret({"x": x})["output"], function(plait.asarray(x)), atol=1e-5)


def test_a_comparison_goes_by_value_whichever_module_makes_it():
    scope = {"__name__": "json"}
    exec("def function(x): return x + (x.shape[0] * 2 == 8)", scope)
    function = plait.jit(scope["function"], dynamic=True)
    assert [float(function(np.zeros(n, np.float32))[0]) for n in (3, 4, 5)] == [0, 1, 0]
