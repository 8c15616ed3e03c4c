"""How many threads a run uses by default."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress

from plait.options import MOST_THREADS

_CGROUPS, _OWN_CGROUPS = "/sys/fs/cgroup", "/proc/self/cgroup"


def available_threads() -> int:
    """The cores that this process may use, within its affinity mask and its cgroup's quota."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for files in _quota_files():
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join(map(_text_of, files)).split())
            count = min(count, math.ceil(quota / period)) if quota > 0 else count
    return min(count, MOST_THREADS)


def _text_of(path: str) -> str:
    with open(path) as file:
        return file.read()


def _quota_files() -> Iterator[list[str]]:
    """Those of the process's own groups and of all above them, in either version of cgroups."""
    groups = {""}
    with suppress(OSError, ValueError):
        for _, controllers, name in (line.split(":", 2) for line in _text_of(_OWN_CGROUPS).splitlines()):
            if not controllers or "cpu" in controllers.split(","):
                parts = name.strip("/").split("/")
                groups.update("/".join(parts[: depth + 1]) for depth in range(len(parts)))
    for group in groups:
        yield [f"{_CGROUPS}/{group}/cpu.max"]
        yield [f"{_CGROUPS}/cpu/{group}/cpu.cfs_{part}_us" for part in ("quota", "period")]
