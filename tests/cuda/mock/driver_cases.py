"""Tests of the driver's calls, for a process that has the mock in place of libcuda. `test_driver.py` starts it.

As a plug-in of pytest, it also gives the mock a simulated twin of each kernel.
"""

import ctypes
import gc
import multiprocessing
from contextlib import contextmanager

import numpy as np
import pytest

import plait
from plait.backends.cuda import executable
from plait.backends.cuda.driver import Gpu
from plait.backends.cuda.simulation import Simulation
from plait.kernel import jit, linking

MOCK = ctypes.CDLL("libcuda.so.1")
X = np.arange(6, dtype=np.float32)
_twins = []


@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)
def _simulated_kernel(name):
    return _twins[-1].addresses[name.decode()]


def pytest_configure():
    build = executable.build

    def build_both(graph, constants, target, updates, **options):
        real, twin = (build(graph, constants, each, updates, **options) for each in (target, Simulation().target))
        launches = [[launch for each in image.launches.values() for launch in each] for image in (real, twin)]
        assert repr(launches[0]) == repr(launches[1]), "the simulation has another plan"
        if names := {launch.name for launch in launches[1]}:
            _twins.append(linking.library(jit.machine_code(twin.module), list(names)))
        return real

    executable.build = build_both
    ctypes.c_void_p.in_dll(MOCK, "simulated_kernel").value = ctypes.cast(_simulated_kernel, ctypes.c_void_p).value


def state(name):
    return ctypes.c_long.in_dll(MOCK, name)


@contextmanager
def mocked(**settings):
    before = {name: state(name).value for name in settings}
    for name, value in settings.items():
        state(name).value = value
    try:
        yield
    finally:
        for name, value in before.items():
            state(name).value = value


@pytest.fixture(autouse=True)
def no_context_is_left_current():
    yield
    assert MOCK.contexts_on_this_thread() == 0


def negation(device="cuda"):
    return plait.jit(lambda x: -x, device=device)


@pytest.mark.parametrize(
    ("settings", "device", "message"),
    [
        ({"devices": 0}, "cuda", "no device cuda:0: NVIDIA's driver finds none"),
        ({}, "cuda:2", "no device cuda:2: NVIDIA's driver finds 2"),
        ({"capability": 70}, "cuda", "7.5 or later, but cuda:0 has 7.0"),
        ({"init_status": 803}, "cuda", "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH to cuInit"),
    ],
)
def test_a_device_that_cannot_be_used_is_an_error(unopened, settings, device, message):
    model = plait.trace(lambda x: -x, x=plait.spec("float32", 6))
    for use in (negation, model.compile):
        with mocked(**settings), pytest.raises(plait.DeviceError, match=message):
            use(device=device)


@pytest.mark.parametrize(("capability", "architecture"), [(75, 75), (89, 80), (90, 90), (120, 90)])
def test_each_generation_gets_code_that_it_can_run(unopened, capability, architecture):
    with mocked(capability=capability):
        assert negation()(X).tolist() == (-X).tolist()
    assert state("architecture_loaded").value == architecture


@pytest.mark.parametrize(
    ("settings", "kind", "message"),
    [
        ({"load_status": 222}, plait.DeviceError, "CUDA_ERROR_UNSUPPORTED_PTX_VERSION to cuModuleLoadData"),
        ({"load_status": 2}, plait.OutOfMemoryError, "CUDA_ERROR_OUT_OF_MEMORY to cuModuleLoadData"),
        ({"launch_status": 701}, plait.DeviceError, "CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES to cuLaunchKernel"),
        ({"kernel_status": 700}, plait.DeviceError, "CUDA_ERROR_ILLEGAL_ADDRESS"),
    ],
)
def test_a_failed_call_is_an_error(settings, kind, message):
    with mocked(**settings), pytest.raises(kind, match=message):
        negation()(X)


def test_spare_memory_is_given_back_before_a_run_is_refused():
    negate = negation()
    with mocked(capacity=state("bytes_in_use").value + 3_000_000):
        for count in (250_000, 250_001, 250_002):
            assert negate(np.ones(count, np.float32)).tolist()[-1] == -1
        with pytest.raises(plait.OutOfMemoryError, match="cuda:0 does not have free"):
            negate(np.ones(1 << 24, np.float32))


def test_memory_and_modules_do_not_pile_up(unopened):
    gc.collect()
    memory, modules = state("bytes_in_use").value, state("modules_in_use").value
    for _ in range(4):
        negate = negation()
        for count in range(100, 200):
            negate(np.ones(count, np.int8))
        del negate
        gc.collect()
    assert state("modules_in_use").value - modules <= 2
    assert state("bytes_in_use").value - memory <= 70 * 200


def test_a_tensor_passes_between_two_gpus():
    y = negation("cuda:1")(negation("cuda:0")(X))
    assert (y.__dlpack_device__(), y.tolist()) == ((2, 1), X.tolist())


def test_a_forked_child_is_told_to_spawn():
    negate = negation()
    negate(X)

    def child():
        with pytest.raises(plait.DeviceError, match="spawn"):
            negate(X)

    (process := multiprocessing.get_context("fork").Process(target=child)).start()
    process.join()
    assert process.exitcode == 0


def test_the_mock_refuses_a_call_outside_a_context():
    with pytest.raises(plait.DeviceError, match="CUDA_ERROR_INVALID_CONTEXT"):
        Gpu(0).wait()
