"""Memory on the device, lent and borrowed."""

import gc
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from on_gpu import DEVICE, IS_SIMULATED, device

import plait
from plait.backends.cuda import dlpack
from plait.ir import dtypes
from plait.runtime.program import backend_for

X = np.arange(12, dtype=np.float32).reshape(3, 4)
double = plait.jit(lambda x: x + x, device=DEVICE)


class Foreign:
    """Another library's array, which speaks DLPack and nothing else."""

    def __init__(self, tensor):
        self._tensor = tensor

    def __dlpack_device__(self):
        return self._tensor.__dlpack_device__()

    def __dlpack__(self, **options):
        self.options = options
        return self._tensor.__dlpack__(**options)


class Old(Foreign):
    def __dlpack__(self, *, stream=None):
        return self._tensor.__dlpack__(stream=stream)


def address(tensor):
    return tensor._resident.buffer.address


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "bool", "int64"])
@pytest.mark.parametrize("shape", [(3, 4), (), (0, 2)])
def test_there_and_back_without_a_copy(dtype, shape):
    x = np.resize(X, shape).astype(dtypes.as_dtype(dtype))
    with device().current():
        lent = device().holding(x)
    borrowed = plait.from_dlpack(Foreign(backend_for(DEVICE).tensor(plait.asarray(x).type, lent)), copy=False)
    assert address(borrowed) == lent.address
    assert borrowed.__dlpack_device__() == device().place
    assert_array_equal(np.asarray(borrowed), x, strict=True)


def test_a_function_takes_a_foreign_array_and_names_its_stream():
    foreign = Foreign(double(X))
    assert_array_equal(double(foreign), 4 * X)
    assert foreign.options["stream"] == 1


def test_a_copy_is_made_by_default_or_if_the_consumer_might_write():
    y = double(X)
    for copy in (plait.from_dlpack(Foreign(y)), plait.from_dlpack(Old(y))):
        assert address(copy) != address(y)
        assert_array_equal(copy, 2 * X)
    capsule = y.__dlpack__(copy=False)
    assert dlpack._label(capsule).data == address(y)


def test_memory_lives_as_long_as_its_last_holder():
    y = double(X)
    memory, unused = weakref.ref(y._resident.buffer), y.__dlpack__(copy=False)
    borrowed = plait.from_dlpack(Foreign(y), copy=False)
    del y, unused
    assert_array_equal(double(X + 1), 2 * X + 2)
    assert_array_equal(borrowed, 2 * X)
    assert memory() is not None
    del borrowed
    gc.collect()
    assert memory() is None


def test_lent_memory_is_used_again_only_after_a_wait(monkeypatch):
    y, waits = double(np.ones(1234, np.int8)), []
    place = address(y)
    y.__dlpack__(copy=False)
    del y
    monkeypatch.setattr(device(), "wait", lambda: waits.append(True))
    with device().current():
        arrays = [device().empty([1234], dtypes.int8) for _ in range(2)]
    assert place in [array.address for array in arrays]
    assert waits


def test_a_lent_variable_is_no_longer_updated_in_place():
    counter = plait.Variable(X)

    def advance():
        counter.value += 1

    advance = plait.jit(advance, device=DEVICE)
    advance()
    borrowed = plait.from_dlpack(Foreign(counter))
    advance()
    assert_array_equal(borrowed, X + 1)


def test_elements_come_to_the_host_when_asked_for():
    y = double(X)
    assert_array_equal(np.from_dlpack(y, device="cpu"), 2 * X)
    assert plait.from_dlpack(Foreign(y), device="cpu").__dlpack_device__() == (1, 0)
    with pytest.raises(BufferError, match="copy=False"):
        np.from_dlpack(y, device="cpu", copy=False)
    with pytest.raises(BufferError, match="copy=False"):
        plait.from_dlpack(Foreign(y), device="cpu", copy=False)


def test_the_hosts_arrays_pass_through_dlpack_too():
    assert_array_equal(double(Foreign(X)), 2 * X)


def test_the_host_refuses_a_foreign_array_and_takes_a_tensor():
    y, model = double(X), plait.trace(lambda x: -x, x=plait.spec("float32", 3, 4)).compile(device=DEVICE)
    for call in (plait.jit(lambda x: -x, threads=1), lambda x: model.run({"x": x})["output"]):
        with pytest.raises(plait.UnsupportedError, match=f"another library's array on {device().name}"):
            call(Foreign(y))
        assert_array_equal(call(plait.from_dlpack(Foreign(y))), -2 * X)


def test_an_array_with_gaps_is_refused():
    class Strided(Foreign):
        def __dlpack__(self, **options):
            dlpack._label(capsule := X.T.__dlpack__()).place[:] = device().place
            return capsule

    with pytest.raises(plait.UnsupportedError, match=r"(?s)dense, row-major .* the strides \(4, 16\)"):
        double(Strided(double(X)))


def test_pytorch_lends_and_borrows():
    torch = pytest.importorskip("torch")
    if IS_SIMULATED or not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    with torch.cuda.device(device().name), torch.cuda.stream(torch.cuda.Stream()):
        x = torch.ones(2048, 2048, device="cuda")
        assert (torch.from_dlpack(double(x @ x)) == 4096).all()
