"""What each of two ranks does under `mpiexec`. It leaves its findings in a folder, for the tests to compare."""

import pickle
import sys
from functools import partial
from pathlib import Path

import numpy as np
import training_job as job

import plait

fit = partial(plait.fit, threads=1)


def plain_run(examples, comm=None, **options):
    rank, ranks = (comm.rank, comm.size) if comm else (0, 1)
    # Only the first rank's weights count.
    net, data = job.network(plain=True, seed=rank), partial(job.data, shard=(rank, ranks))
    options = {"epochs": 3, "validation": data(3), "comm": comm} | options
    history = fit(net, job.loss, job.optimizer(), data(examples), **options)
    return {name: np.array(x) for name, x in net.variables().items()}, history


def masked_run(comm=None):
    """The first rank gets far fewer labels that count."""
    shard = (comm.rank, comm.size) if comm else (0, 1)
    labels = np.where(np.arange(32) % 8 == 0, job.YS[:32], np.where(np.arange(32) % 2, job.YS[:32], -100))
    net, data = job.network(plain=True), plait.data.batches((job.XS[:32], labels), 16, shard=shard)
    history = fit(net, job.loss, job.optimizer(), data, comm=comm)
    return {name: np.array(x) for name, x in net.variables().items()}, history


def random_run(comm, folder, fatal_call=None):
    """With dropout and batch statistics. It may fail after the checkpoint of a step in the middle of an epoch."""
    batches = list(job.data(shard=(comm.rank, comm.size)))

    class Data:
        calls = 0

        def __iter__(self):
            for batch in batches:
                self.calls += 1
                if self.calls == fatal_call and comm.rank == 1:
                    raise OSError("the disk is gone")
                yield batch

    net = job.network()
    fit(net, job.loss, job.optimizer(), Data(), epochs=3, comm=comm, checkpoint=folder, checkpoint_every=1)
    return job.bits(net), plait.random.get_state().tolist()


def failure(action):
    try:
        action()
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def main(folder):
    from mpi4py.MPI import COMM_WORLD as comm

    poisoned = [(job.XS[:4] * (np.nan if comm.rank and step == 2 else 1), job.YS[:4]) for step in (1, 2)]
    findings = {
        "uneven": plain_run(95, comm),
        "idle": plain_run(97, comm),
        "first epoch": plain_run(95, comm, epochs=1, checkpoint=folder / "shared"),
        "again": plain_run(95, comm, epochs=1, checkpoint=folder / "shared"),
        "other data": failure(lambda: plain_run(94, comm, epochs=1, checkpoint=folder / "shared")),
        "masked": masked_run(comm),
        "whole": random_run(comm, folder / "whole"),
        "failed": failure(lambda: random_run(comm, folder / "broken", 6)),
        "resumed": random_run(comm, folder / "broken"),
        "diverged": failure(lambda: fit(job.network(plain=True), job.loss, job.optimizer(), poisoned, comm=comm)),
    }
    (folder / f"{comm.rank}.pickle").write_bytes(pickle.dumps(findings))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
