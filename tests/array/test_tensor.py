"""A Tensor as a Python object: its methods, and how it passes to and from other libraries."""

import operator
import pickle
import subprocess
import sys
from array import array
from types import ModuleType

import numpy as np
import pytest

import plait

X = np.arange(1, 7, dtype=np.float32).reshape(2, 3)


def test_the_namespace_lists_its_public_names():
    public = {n for n, item in vars(plait).items() if n[0] != "_" and not isinstance(item, ModuleType)}
    assert public <= set(plait.__all__)
    assert all(hasattr(plait, name) for name in plait.__all__)
    assert plait.zeros(1).__array_namespace__(api_version="2024.12") is plait
    assert pickle.loads(pickle.dumps(plait.tanh)) is plait.tanh


def test_bfloat16_is_imported_only_when_asked_for():
    script = "import sys, plait; print('ml_dtypes' in sys.modules, plait.finfo(plait.bfloat16).eps)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False 0.0078125\n"


@pytest.mark.parametrize("name", ["sum", "prod", "mean", "var", "std", "max", "min", "argmax", "argmin", "all", "any"])
def test_reductions_are_methods_too(name):
    x = plait.asarray(X)
    np.testing.assert_allclose(getattr(x, name)(1, keepdims=True), getattr(X, name)(1, keepdims=True))
    np.testing.assert_allclose(getattr(np, name)(x), getattr(np, name)(X), rtol=1e-6)


def test_numpy_can_reshape_and_take_a_sample_variance():
    assert np.reshape(plait.asarray(X), (3, 2)).tolist() == X.reshape(3, 2).tolist()
    assert np.var(plait.asarray(X), ddof=1).item() == 3.5


def test_conversions_to_python():
    x = plait.asarray(X)
    assert x.T.tolist() == X.T.tolist()
    assert x.reshape(3, 2).shape == x.reshape((3, -1)).shape == (3, 2)
    assert (x[0, 1].item(), complex(+x[0, 1]), f"{x[0, 1]:.2f}", f"{x}") == (2.0, 2 + 0j, "2.00", str(x))
    assert x.to_device(x.device) is x


def test_an_array_that_could_change_is_copied_unless_told_otherwise():
    source = X.copy()
    view = source.view()
    view.flags.writeable = False
    copies = [plait.asarray(source), plait.asarray(view), plait.asarray(plait.from_dlpack(source), copy=True)]
    assert not any(np.shares_memory(x, source) for x in [*copies, plait.from_dlpack(source, copy=True)])
    assert np.shares_memory(plait.asarray(source, copy=False), source)
    source.flags.writeable = False
    assert np.shares_memory(plait.asarray(source), source)
    assert plait.asarray(array("d", [0.1]), copy=False).tolist() == [0.1]


def test_dlpack_shares_memory_only_if_told_to():
    source = X.copy()
    tensor = plait.from_dlpack(source)
    source += 1
    np.from_dlpack(tensor)[...] = 0
    assert tensor.tolist() == X.tolist()
    back = np.from_dlpack(plait.from_dlpack(source, copy=False), copy=False)
    assert np.shares_memory(back, source)
    assert not back.flags.writeable
    assert np.from_dlpack(plait.asarray(X).T[::-1] * 2).tolist() == (X.T[::-1] * 2).tolist()
    with pytest.raises(BufferError) as error:
        np.from_dlpack(plait.zeros(2, plait.bfloat16))
    assert isinstance(error.value, plait.Error)


def test_a_consumer_that_knows_no_read_only_memory_gets_a_copy():
    class Old:
        def __dlpack__(self, stream=None):
            return x.__dlpack__()

    x = plait.asarray(X)
    got = np.from_dlpack(Old())
    assert got.tolist() == X.tolist()
    assert not np.shares_memory(got, x)


@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "lt", "eq", "ne"])
def test_a_variable_is_an_operand_on_either_side(name):
    function, a, b = getattr(operator, name), X[:, :2], X[:, 1:]
    for other in (b, plait.asarray(b), b.tolist()):
        np.testing.assert_allclose(function(plait.Variable(a), other).compute(), function(a, b), strict=True)
        np.testing.assert_allclose(function(other, plait.Variable(a)).compute(), function(b, a), strict=True)


def test_augmented_assignment_changes_a_variable(run):
    class Counter(plait.state.module.Module):
        def __init__(self):
            self.total = plait.Variable([0.0, 1.0])

        def forward(self, x):
            self.total += x
            return (2 * self.total)[1] - self.total.sum()

    counter = Counter()
    variable, step = counter.total, run(counter)
    assert [float(step(np.float32([1, 2]))) for _ in range(3)] == [2, 3, 4]
    assert counter.total is variable
    assert variable.tolist() == [3, 7]


def test_variables_are_compared_with_each_other_by_identity():
    a, b = plait.Variable(X), plait.Variable(X)
    assert [b, a].index(a) == 1
    assert len({a, b}) == 2


def test_a_mapped_file_is_copied(tmp_path):
    np.save(path := tmp_path / "x.npy", X)
    tensor = plait.asarray(np.load(path, mmap_mode="r"))
    np.save(path, X + 1)
    assert tensor.tolist() == X.tolist()
