"""One step of AdamW on each network in each engine, from the same weights. An engine imports only its own library."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.cases import MINILM
from benchmarks.inputs import tokens

#: From a batch, which is the inputs and then the labels, to the loss.
Step = Callable[..., float]
Batch = tuple[NDArray[Any], ...]

RATES = {"mlp": 1e-3, "cnn": 1e-3, "minilm": 2e-5}
# Enough that no network learns them by heart while it is timed, which would fill the moments with denormals.
BATCHES = 64


def batches(row: str) -> list[Batch]:
    generator = np.random.default_rng(0)
    if row == "minilm":
        inputs = tokens(BATCHES * 8, 64).values()
    else:
        inputs = [generator.random((BATCHES * 64, *{"mlp": (784,), "cnn": (1, 28, 28)}[row]), np.float32)]
    columns = [*inputs, generator.integers(0, 10, len(next(iter(inputs))))]
    return list(zip(*(np.split(column, BATCHES) for column in columns), strict=True))


def _network(row: str, nn: Any) -> Any:
    """PyTorch and plait spell these alike."""
    if row == "mlp":
        return nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10))
    return nn.Sequential(
        *(nn.Conv2d(1, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(64 * 7 * 7, 10)),
    )


def _weights(row: str) -> list[NDArray[np.float32]]:
    """Each layer's weight, and then its bias."""
    shapes = {"mlp": [(256, 784), (10, 256)], "cnn": [(32, 1, 3, 3), (64, 32, 3, 3), (10, 64 * 7 * 7)]}[row]
    generator = np.random.default_rng(1)
    return [
        (generator.uniform(-1, 1, part) / np.sqrt(np.prod(shape[1:]))).astype(np.float32)
        for shape in shapes
        for part in (shape, shape[:1])
    ]


def plait_step(row: str, threads: int | None, device: str = "cpu") -> Step:
    import plait

    if row == "minilm":
        net = plait.load(MINILM.path())
    else:
        net = _network(row, plait.nn)
        for parameter, weight in zip(net.parameters().values(), _weights(row), strict=True):
            parameter.value = weight
    opt = plait.optim.AdamW(RATES[row])

    def loss(net: Any, *batch: Any) -> Any:
        scores = net(*batch[:-1])
        # The first token's features stand for scores, so that there is no weight but the file's.
        return plait.nn.cross_entropy(scores[:, 0] if row == "minilm" else scores, batch[-1])

    def step(net: Any, opt: Any, *batch: Any) -> Any:
        value, grads = plait.value_and_grad(loss)(net, *batch)
        opt.update(net, grads)
        return value

    compiled = plait.jit(step, threads=threads, device=device)
    return lambda *batch: float(compiled(net, opt, *batch))


def torch_minilm() -> Any:
    from transformers import AutoModel, logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    # Like the ONNX file, it has no pooler and no dropout.
    return AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2", add_pooling_layer=False).eval()


def torch_step(row: str, threads: int, device: str = "cpu") -> Step:
    import torch

    torch.set_num_threads(threads)
    if row == "minilm":
        net = torch_minilm()
    else:
        net = _network(row, torch.nn)
        net.load_state_dict(dict(zip(net.state_dict(), map(torch.from_numpy, _weights(row)), strict=True)))
    opt = torch.optim.AdamW(net.to(device).parameters(), RATES[row], fused=True)

    def step(*batch: Any) -> float:
        *inputs, labels = (torch.from_numpy(x).to(device) for x in batch)
        opt.zero_grad()
        scores = net(*inputs).last_hidden_state[:, 0] if row == "minilm" else net(*inputs)
        loss = torch.nn.functional.cross_entropy(scores, labels)
        loss.backward()
        opt.step()
        return loss.item()

    return step


def jax_step(row: str, threads: int) -> Step:
    """JAX has no setting for `threads`. It uses every core that the process may."""
    import jax
    import jax.numpy as jnp

    def loss(weights: list[Any], x: Any, labels: Any) -> Any:
        *hidden, last = zip(weights[::2], weights[1::2], strict=True)
        if row == "mlp":
            x = jax.nn.relu(x @ hidden[0][0].T + hidden[0][1])
        else:
            x, window = jnp.moveaxis(x, 1, -1), (1, 2, 2, 1)
            for w, b in hidden:
                x = jax.lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=("NHWC", "OIHW", "NHWC"))
                x = jax.lax.reduce_window(jax.nn.relu(x + b), -jnp.inf, jax.lax.max, window, window, "VALID")
            x = jnp.moveaxis(x, -1, 1).reshape(len(x), -1)
        return -jnp.take_along_axis(jax.nn.log_softmax(x @ last[0].T + last[1]), labels[:, None], 1).mean()

    def advance(state: Any, *batch: Any) -> Any:
        weights, means, squares, count = state
        value, grads = jax.value_and_grad(loss)(weights, *batch)
        means = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, means, grads)
        squares = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, squares, grads)
        rate, first, second = RATES[row], 1 - 0.9**count, jnp.sqrt(1 - 0.999**count)

        def moved(w: Any, m: Any, v: Any) -> Any:
            return (1 - rate * 0.01) * w - rate * second / first * m / (jnp.sqrt(v) + 1e-8 * second)

        return (jax.tree.map(moved, weights, means, squares), means, squares, count + 1), value

    compiled = jax.jit(advance, donate_argnums=0)
    state = (*(list(map(make, _weights(row))) for make in (jnp.array, jnp.zeros_like, jnp.zeros_like)), jnp.float32(1))

    def step(*batch: Any) -> float:
        nonlocal state
        state, value = compiled(state, *batch)
        return float(value)

    return step


ENGINES = {"plait": plait_step, "torch": torch_step, "jax": jax_step}
