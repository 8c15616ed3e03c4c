"""The engines behind one interface. Each imports its library only when asked, since that is timed too."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from benchmarks.inputs import Inputs

#: In the order of the file.
Outputs = list[NDArray[Any]]
Runner = Callable[[Inputs], Outputs]


def load_plait(path: Path, threads: int, precision: str = "float32") -> Runner:
    import plait

    compiled = plait.load(path).compile(threads=threads, precision=precision)
    return lambda inputs: list(compiled.run(inputs).values())


def load_file(path: Path, threads: int) -> Runner:
    import plait

    compiled = plait.load_compiled(path, threads=threads)
    return lambda inputs: list(compiled.run(inputs).values())


def load_onnxruntime(path: Path, threads: int, precision: str = "float32", *, exact: bool = False) -> Runner:
    """On x86 it has only float32. Without `exact`, its products of bytes saturate on a processor that lacks VNNI."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3  # Errors only.
    options.add_session_config_entry("session.x64quantprecision", str(int(exact)))
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda inputs: session.run(None, inputs)


def load_openvino(path: Path, threads: int, precision: str = "float32") -> Runner:
    # Makes importing it fail even where it is installed. OpenVINO then uses a stub.
    sys.modules["openvino_telemetry"] = None
    import openvino

    # Left alone, it computes in 16 bits on a CPU that can.
    options = {"INFERENCE_NUM_THREADS": threads} | (
        {"INFERENCE_PRECISION_HINT": "f32"} if precision == "float32" else {}
    )
    request = openvino.Core().compile_model(path, "CPU", options).create_infer_request()
    return lambda inputs: list(request.infer(inputs, share_inputs=True).values())


def load_reference(engine: str, path: Path) -> Runner:
    """An engine whose outputs others are checked against."""
    return load_onnxruntime(path, 1, exact=True) if engine == "onnxruntime" else ENGINES[engine](path, 1)


#: By the name of the package.
ENGINES = {"plait": load_plait, "onnxruntime": load_onnxruntime, "openvino": load_openvino}
