"""What `enable_profiling` records. A run is one native call, so there is no event for a node."""

import json
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any


class Profiler:
    def __init__(self, prefix: str) -> None:
        self.start_time_ns, self._origin = time.time_ns(), time.perf_counter_ns()
        self._path = f"{prefix}_{datetime.now():%Y-%m-%d_%H-%M-%S_%f}.json"
        self._events: list[dict[str, Any]] = []

    @contextmanager
    def event(self, name: str) -> Iterator[None]:
        start = time.perf_counter_ns()
        yield
        microseconds = {"ts": (start - self._origin) // 1000, "dur": (time.perf_counter_ns() - start) // 1000}
        where = {"pid": os.getpid(), "tid": threading.get_native_id()}
        self._events.append({"cat": "Session", "name": name, "ph": "X", "args": {}, **where, **microseconds})

    def write(self) -> str:
        Path(self._path).write_text(json.dumps(self._events))
        return self._path
