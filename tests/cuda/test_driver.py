"""NVIDIA's own bindings, over a mock of its driver or over none."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

import pytest
from c_programs import tool

import plait

HERE = Path(__file__).parent
HEADERS = sorted(Path("/usr/local").glob("cuda*/include/cuda.h"))


def compile_mock(*options):
    command = [tool("cc", "gcc"), "-Wall", "-Wextra", "-Werror", HERE / "mock" / "libcuda.c", *options]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.skipif(not HEADERS, reason="needs cuda.h, from the CUDA toolkit")
def test_the_mock_has_the_signatures_of_nvidias_header():
    compile_mock("-fsyntax-only", "-include", HEADERS[-1])


@pytest.mark.slow
def test_every_call_passes_through_the_bindings(tmp_path):
    pytest.importorskip("cuda.bindings")
    compile_mock("-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", tmp_path / "libcuda.so.1")
    files = [HERE / "mock" / "driver_cases.py", HERE / "test_running.py", HERE / "test_dlpack.py"]
    settings = {
        "LD_LIBRARY_PATH": str(tmp_path),
        "PLAIT_TEST_DEVICE": "cuda",
        "PYTHONPATH": os.pathsep.join([str(HERE / "mock"), *sys.path]),
    }
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "driver_cases",
        "-p",
        "no:cacheprovider",
        "-k",
        "not pytorch",
    ]
    done = subprocess.run([*command, *files], env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_missing_bindings_are_an_error(unopened, monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with pytest.raises(plait.DeviceError, match='extra "cuda"'):
        plait.jit(abs, device="cuda")


def test_a_missing_driver_is_an_error(unopened):
    pytest.importorskip("cuda.bindings")
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        with pytest.raises(plait.DeviceError, match="driver, which cannot be loaded"):
            plait.jit(abs, device="cuda")
    else:
        pytest.skip("this machine has a driver")
