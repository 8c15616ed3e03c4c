"""The run whose checkpoints are stored, one for each version of the format. Never write one of those again.

To add that of a new version: python tests/support/training_stored.py <version>
"""

import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np

import plait

FOLDER = Path(__file__).parents[1] / "training" / "checkpoints"


def run(folder, lr=1e-3, fatal_step=None):
    """Six steps of `lr` on a bfloat16 weight of 1. Every third is saved."""

    class Data:
        steps = 0

        def __iter__(self):
            for size in (2, 1):
                self.steps += 1
                if self.steps == fatal_step:
                    raise KeyboardInterrupt
                yield np.ones(size, np.float32)

    net, opt = plait.nn.Module(), plait.optim.SGD(lr)
    net.w = plait.Parameter(plait.asarray(1, dtype=plait.bfloat16))
    options = {"epochs": 3, "checkpoint": folder, "checkpoint_every": 3, "threads": 1}
    return net, opt, plait.fit(net, lambda net, x: plait.mean(net.w * x), opt, Data(), **options)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        with suppress(KeyboardInterrupt):
            run(scratch, fatal_step=4)
        shutil.copy(Path(scratch) / "checkpoint.safetensors", FOLDER / f"version-{sys.argv[1]}.safetensors")
