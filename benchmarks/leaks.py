"""What stays in a process that loads, compiles, runs and drops 1,000 different models. It needs glibc."""

import ctypes
import gc
import os
import re
import tempfile
from pathlib import Path

import numpy as np
import onnx

import plait
from benchmarks.loading import chain, layer
from benchmarks.report import table

MARKS = (100, 250, 500, 750, 1000)


def use(number: int, path: Path) -> None:
    """Each model has a weight of about a megabyte, in a file that is mapped, and its own sizes and code."""
    width = 400 + number % 250
    model = onnx.ModelProto.FromString(chain(lambda x, y: layer(x, y, width), 1, width))
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = f"rows{number}"
    path.with_name("data").unlink(missing_ok=True)
    onnx.save(model, path, save_as_external_data=True, convert_attribute=True, location="data")
    (y,) = plait.load(path).run({"t0": np.ones((8, width), np.float32)}).values()
    assert (y == 1).all()


def allocated_bytes() -> int:
    """Unlike resident memory, this leaves out what `malloc` has had back and keeps for later."""

    class Statistics(ctypes.Structure):
        _fields_ = [("words", ctypes.c_size_t * 10)]

    ask = ctypes.CDLL(None).mallinfo2
    ask.restype = Statistics
    *_, mapped, _, _, in_use, _, _ = ask().words
    return mapped + in_use


def held() -> list[str]:
    gc.collect()
    kibibytes = int(re.findall(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    mappings = Path("/proc/self/maps").read_text().count("\n")
    counts = (len(gc.get_objects()), mappings, *(len(os.listdir(f"/proc/self/{part}")) for part in ("fd", "task")))
    return [f"{kibibytes / 1024:.1f}", f"{allocated_bytes() / 2**20:.1f}", *(f"{count:,}" for count in counts)]


def main() -> None:
    os.environ["PLAIT_CACHE_DIR"] = ""
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for number in range(1, MARKS[-1] + 1):
            use(number, Path(folder, "model.onnx"))
            if number in MARKS:
                rows.append([f"{number:,}", *held()])
    print(
        table(["models", "resident MiB", "allocated MiB", "Python objects", "mappings", "open files", "threads"], rows)
    )


if __name__ == "__main__":
    main()
