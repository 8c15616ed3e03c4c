"""`import onnxruntime` gives the stand-in. Each test needs a process in which that has not been imported."""

import math
import subprocess
import sys
import textwrap

import numpy as np
import pytest

from benchmarks.packages.__main__ import distance

INSTALL = "import sys, plait.onnxruntime; plait.onnxruntime.install()\n"
# Makes the path finder overlook the real package and its metadata.
WITHOUT_ONNXRUNTIME = """
import importlib.machinery as m, importlib.metadata as d
find, listed = m.PathFinder.find_spec, d.MetadataPathFinder.find_distributions
m.PathFinder.find_spec = lambda name, *rest: None if name == "onnxruntime" else find(name, *rest)
d.MetadataPathFinder.find_distributions = lambda *given: (x for x in listed(*given) if x.name != "onnxruntime")
"""


def run(*parts, cwd=None):
    done = subprocess.run([sys.executable, "-c", "\n".join(map(textwrap.dedent, parts))], capture_output=True, cwd=cwd)
    assert done.returncode == 0, done.stderr.decode()


@pytest.mark.parametrize("setting", ["", WITHOUT_ONNXRUNTIME], ids=["beside", "without"])
def test_every_way_to_ask_for_it(setting):
    code = """
        from importlib import metadata, util
        assert util.find_spec("onnxruntime") and not util.find_spec("onnxruntime.training")
        import onnxruntime.capi._pybind_state, onnxruntime.transformers.onnx_model
        from onnxruntime import InferenceSession, quantization
        from onnxruntime.capi.onnxruntime_pybind11_state import NoSuchFile
        plait.onnxruntime.install()
        assert InferenceSession is plait.onnxruntime.InferenceSession
        assert metadata.version("onnxruntime") == onnxruntime.__version__
        assert [x.name for x in metadata.distributions()].count("onnxruntime") == 1
        try:
            InferenceSession("absent.onnx")
        except NoSuchFile:
            pass
    """
    run(setting, INSTALL, code)


def test_an_entry_in_sys_modules_still_serves():
    run("""
        import sys, plait
        sys.modules["onnxruntime"] = plait.onnxruntime
        from onnxruntime.capi.onnxruntime_pybind11_state import Fail
        assert Fail is plait.onnxruntime.errors.Fail
        plait.onnxruntime.install()
        import onnxruntime.quantization
    """)


def test_it_is_refused_once_the_real_one_is_imported():
    run("import onnxruntime, plait, pytest; pytest.raises(plait.UnsupportedError, plait.onnxruntime.install)")


def test_the_real_tools_run_on_the_stand_in(tmp_path):
    code = """
        import numpy as np, onnx, onnxruntime, onnxruntime.backend, pytest
        from onnxruntime.quantization import quantize_dynamic
        text = "g (float[1, 2] x) => (float[1, 2] y) <float[2, 2] w = {1, 2, 3, 4}> {y = MatMul(x, w)}"
        onnx.save(onnx.parser.parse_model('<ir_version: 9, opset_import: ["": 18]>' + text), "float.onnx")
        quantize_dynamic("float.onnx", "int8.onnx")
        x = np.ones((1, 2), np.float32)
        np.testing.assert_allclose(onnxruntime.backend.run("int8.onnx", x)[0], [[4, 6]], 0.02)
        assert not [m for m in sys.modules.values() if "onnxruntime_pybind11_state.cpython" in repr(m)]
        with pytest.raises(plait.UnsupportedError, match="with itself"):
            plait.debug.compare("float.onnx", {"x": x}, "onnxruntime")
    """
    run(INSTALL, code, cwd=tmp_path)


def test_absent_tools_can_be_imported_but_not_used():
    code = """
        import numpy as np, pytest
        from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_dynamic
        from onnxruntime.transformers.io_binding_helper import TypeHelper
        class Reader(CalibrationDataReader):
            kind: QuantType | None = QuantType.QInt8
        with pytest.raises(plait.UnsupportedError, match="onnxruntime.quantization.quantize_dynamic"):
            quantize_dynamic("a.onnx", "b.onnx")
        assert TypeHelper.ort_type_to_numpy_type("tensor(float)") is np.float32
        assert TypeHelper.ort_type_to_onnx_type("tensor(int64)") == 7
    """
    run(WITHOUT_ONNXRUNTIME, INSTALL, code)


def test_the_comparison_of_packages_overlooks_nothing():
    want = [{"label": "cat", "score": 0.5}, np.array([1.0, 4.0])]
    assert distance([want[0], np.array([2.0, 4.0])], want) == 0.25
    for got in ([want[0]], [{**want[0], "label": "dog"}, want[1]], [want[0], want[1] * np.nan], [want[0], np.ones(3)]):
        assert distance(got, want) == math.inf
