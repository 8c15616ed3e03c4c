import zlib

import pytest
from on_gpu import IS_SIMULATED, assemble, device, ptxas
from sampling import TRIES_ALL

import plait
from plait.backends.cuda import executable, tensors
from plait.backends.cuda.driver import ARCHITECTURES


@pytest.fixture(autouse=True, scope="session")
def the_device_exists():
    try:
        device()
    except plait.DeviceError as error:
        pytest.exit(str(error), returncode=pytest.ExitCode.TESTS_FAILED)


@pytest.fixture
def unopened(monkeypatch):
    monkeypatch.setattr(tensors, "_devices", {})


@pytest.fixture(autouse=True)
def all_that_is_simulated_assembles(monkeypatch, request):
    """For one of the architectures, which the test's name picks. A real driver assembles what it is given."""
    one = ARCHITECTURES[zlib.crc32(request.node.name.encode()) % len(ARCHITECTURES)]
    build = executable.build

    def build_and_assemble(graph, constants, target, updates, **options):
        for architecture in ARCHITECTURES if TRIES_ALL else [one]:
            assemble(graph, architecture, constants, updates)
        return build(graph, constants, target, updates, **options)

    if IS_SIMULATED and ptxas():
        monkeypatch.setattr(executable, "build", build_and_assemble)
