"""A small run that uses all that a checkpoint must hold. Tests import it, and start it as a process to kill."""

import argparse
import itertools
import os
import signal

import numpy as np

import plait
from plait import nn, optim

_generator = np.random.default_rng(0)
XS = _generator.standard_normal((97, 20), np.float32)
YS = (XS[:, :3] + 0.1 * _generator.standard_normal((97, 3))).argmax(1)


def network(*, plain=False, seed=0):
    """A `plain` one treats each example by itself, and draws no random numbers."""
    plait.random.seed(seed)
    middle = [] if plain else [nn.BatchNorm1d(24), nn.Dropout(0.1)]
    return nn.Sequential(nn.Linear(20, 24), nn.Linear(24, 24, bias=False), *middle, nn.Tanh(), nn.Linear(24, 3)).freeze(
        "0"
    )


def optimizer(**options):
    return optim.AdamW(0.02, schedule=optim.ExponentialLR(0.99), clip_norm=1, **options)


def loss(net, x, y):
    scores = net(x)
    return nn.cross_entropy(scores, y), {"accuracy": plait.mean((scores.argmax(axis=1) == y).astype(plait.float32))}


def data(examples=94, **options):
    return plait.data.batches((XS[:examples], YS[:examples]), 32, shuffle=True, **options)


def bits(net):
    return {name: np.asarray(variable).tobytes() for name, variable in net.variables().items()}


def die_while_writing(count):
    """Kills this process when it has written half of that many checkpoints."""
    writes, sync = itertools.count(1), os.fsync

    def fatal(descriptor):
        if next(writes) == count:
            os.ftruncate(descriptor, os.fstat(descriptor).st_size // 2)
            os.kill(os.getpid(), signal.SIGKILL)
        sync(descriptor)

    os.fsync = fatal


def killable(folder, **options):
    net = network()
    options |= {"checkpoint": folder, "checkpoint_every": 1, "threads": 1}
    return net, plait.fit(net, loss, optimizer(accumulate=2), data(), epochs=40, **options)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder")
    parser.add_argument("fatal_write", type=int)
    arguments = parser.parse_args()
    die_while_writing(arguments.fatal_write)
    killable(arguments.folder)
