"""plait against eager PyTorch on one GPU, in float32 without TF32. Each pair's results are compared before it is timed.

python -m benchmarks.gpu [--device cuda:1]

`--device cuda:simulated` tries this script at tiny sizes, with PyTorch on the CPU. Its times mean nothing.
"""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

import plait
from benchmarks.cases import MINILM
from benchmarks.inputs import tokens
from benchmarks.timing import best_medians
from benchmarks.training_steps import batches, plait_step, torch_minilm, torch_step

#: plait's call and PyTorch's. Each returns when its device has finished.
Pair = tuple[Callable[[], Any], Callable[[], Any]]


class Devices(NamedTuple):
    ours: str
    theirs: str


def product(devices: Devices, m: int, k: int, n: int) -> Pair:
    """The operands and the result stay on the device."""
    random = np.random.default_rng(0)
    operands = [random.standard_normal(shape, np.float32) for shape in ((m, k), (k, n))]
    ours = plait.jit(lambda *arrays: arrays, device=devices.ours)(*operands)
    a, b = (torch.from_numpy(x).to(devices.theirs) for x in operands)

    def theirs() -> torch.Tensor:
        result = a @ b
        if result.is_cuda:
            torch.cuda.synchronize(result.device)
        return result

    return partial(plait.jit(plait.matmul, device=devices.ours), *ours), theirs


def minilm(devices: Devices, batch: int, length: int) -> Pair:
    """From arrays on the host to an array on the host."""
    inputs, compiled = tokens(batch, length), plait.load(MINILM.path()).compile(device=devices.ours)
    net = torch_minilm().to(devices.theirs)

    @torch.inference_mode()
    def theirs() -> torch.Tensor:
        return net(**{name: torch.from_numpy(x).to(devices.theirs) for name, x in inputs.items()})[0].cpu()

    return lambda: compiled.run(inputs)["last_hidden_state"], theirs


def training(devices: Devices, row: str, size: int) -> Pair:
    """From a batch on the host to its loss."""
    batch = [column[:size] for column in batches(row)[0]]
    return partial(plait_step(row, None, devices.ours), *batch), partial(torch_step(row, 1, devices.theirs), *batch)


ROWS = [
    ("matmul {} x {} x {}", product, [(128, 384, 1536), (1024, 1024, 1024), (4096, 4096, 4096)], (65, 17, 70)),
    ("MiniLM, {} x {} tokens", minilm, [(1, 16), (32, 128)], (1, 4)),
    ("AdamW step of {}, batch of {}", training, [("cnn", 64), ("minilm", 8)], ("cnn", 2)),
]


def require_agreement(ours: Callable[[], Any], theirs: Callable[[], Any]) -> None:
    """Several times, since a training step's loss shows the update before it."""
    for _ in range(3):
        wanted = torch.as_tensor(theirs()).cpu().numpy()
        np.testing.assert_allclose(np.asarray(ours()), wanted, rtol=0, atol=1e-4 * abs(wanted).max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cuda")
    device = parser.parse_args().device
    is_real = device != "cuda:simulated"
    if is_real and not torch.cuda.is_available():
        sys.exit("PyTorch finds no GPU.")
    devices = Devices(device, device if is_real else "cpu")
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    print(f"{torch.cuda.get_device_name(device) if is_real else 'Simulated'}, PyTorch {torch.__version__}.\n")
    print("| ms | plait | PyTorch |\n|---|---|---|")
    for title, make, full, tiny in ROWS:
        for sizes in full if is_real else [tiny]:
            require_agreement(*(pair := make(devices, *sizes)))
            ours, theirs = best_medians(*pair, seconds=0.3 * is_real)
            print(f"| {title.format(*sizes)} | {ours * 1e3:.3f} | {theirs * 1e3:.3f} |", flush=True)


if __name__ == "__main__":
    main()
