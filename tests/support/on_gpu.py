"""The device that `tests/cuda` runs on, and NVIDIA's assembler.

PLAIT_TEST_DEVICE names the device, which is simulated unless it says otherwise.
PLAIT_TEST_ALL=1 tries every element type and architecture, in place of a sample.
"""

import os
import re
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
from compiling import assert_same, traced

from plait.backends.cuda.building import build
from plait.backends.cuda.executable import Executable
from plait.kernel import jit
from plait.kernel.target import gpu
from plait.ops.interpreter import interpret
from plait.runtime.program import backend_for

DEVICE = os.environ.get("PLAIT_TEST_DEVICE", "cuda:simulated")
IS_SIMULATED = DEVICE == "cuda:simulated"


def device():
    return backend_for(DEVICE).device


def in_each_order(call):
    """What a call gives. A simulation makes it twice, with its threads in either order."""
    for backwards in (False, True) if IS_SIMULATED else (False,):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(device(), "backwards", backwards, raising=False)
            result = call()
        yield result


def each_run(executable, inputs):
    prepared = executable.prepare([x.shape for x in inputs])
    return in_each_order(lambda: [x.to_host() for x in executable.run(prepared, inputs)])


def check(function, *arrays, symbolic=False, others=(), **tolerance):
    """Asserts that the device does as the interpreter does, for `arrays`, and with the same code for `others`."""
    graph = traced(function, arrays, symbolic=symbolic)
    executable = Executable(graph, {}, device())
    for inputs in (arrays, *others):
        wanted = interpret(graph, *inputs)
        for got in each_run(executable, inputs):
            assert_same(got, wanted, **tolerance)


@cache
def ptxas():
    """The one from NVIDIA's wheel, which is the oldest that the tests know, or else the system's."""
    from_wheel = (Path(folder, "nvidia/cuda_nvcc/bin/ptxas") for folder in sys.path)
    return next((str(path) for path in from_wheel if path.exists()), None) or shutil.which("ptxas")


def assemble(graph, architecture, constants=None, updates=()):
    """Asserts that the graph's PTX stands alone and assembles, and returns what ptxas says of each kernel."""
    text = jit.ptx(build(graph, constants or {}, gpu(f"sm_{architecture}"), updates).module)
    assert not re.search(r"\.extern|\bcall\b", text), "it calls a library"
    # Without a rounding mode, ptxas is free to fuse a product with a sum.
    assert not re.search(r"\.ftz|\.approx|div\.full|\b(add|sub|mul)\.f(32|64)", text), "its arithmetic is not IEEE's"
    if ".entry" not in text:
        return ""
    command = [ptxas(), "--verbose", "--warning-as-error", f"--gpu-name=sm_{architecture}", "-o", os.devnull, "-"]
    done = subprocess.run(command, input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stderr
