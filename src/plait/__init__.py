"""plait: a tensor compiler in pure Python."""

import importlib as _importlib
import typing as _typing

from plait import array as _array
from plait.api.annotations import typed
from plait.api.control import checkpoint, cond, scan, while_loop
from plait.api.derivatives import grad, hessian, hvp, jacfwd, jacrev, jvp, linearize, stop_gradient, value_and_grad, vjp
from plait.api.extension import callback, custom_jvp, custom_vjp, elementwise
from plait.api.jit import jit
from plait.api.loading import load
from plait.api.model import Model
from plait.api.registration import register_operator
from plait.api.tracing import spec, trace
from plait.api.vmap import vmap
from plait.array import *  # noqa: F403
from plait.errors import (
    ArgumentError,
    DeviceError,
    DivergenceError,
    DTypeError,
    Error,
    FormatError,
    MissingFileError,
    OutOfMemoryError,
    OutOfRangeError,
    ShapeError,
    TracingError,
    UnsupportedError,
)
from plait.ir import dtypes as _dtypes
from plait.ops import Tensor
from plait.ops.special import digamma, lgamma
from plait.state.variable import Parameter, Variable

if _typing.TYPE_CHECKING:
    from plait import backend, data, debug, fft, linalg, models, nn, onnxruntime, optim, random, testing
    from plait.api.exporting import export
    from plait.api.quantization.quantize import quantize
    from plait.api.streams.stream import Stream, stream
    from plait.training import fit

    bfloat16: _dtypes.DType

__all__ = [
    "ArgumentError", "DTypeError", "DeviceError", "DivergenceError", "Error", "FormatError", "MissingFileError",
    "Model", "OutOfMemoryError", "OutOfRangeError", "Parameter", "ShapeError", "Stream", "Tensor", "TracingError",
    "UnsupportedError", "Variable", "bfloat16", "callback", "checkpoint", "cond", "custom_jvp", "custom_vjp", "data",
    "debug", "digamma", "elementwise", "export", "fft", "fit", "grad", "hessian", "hvp", "jacfwd", "jacrev", "jit",
    "jvp", "lgamma", "linalg", "linearize", "load", "models", "nn", "optim", "quantize", "random", "register_operator",
    "scan", "spec", "stop_gradient", "stream", "testing", "trace", "typed", "value_and_grad", "vjp", "vmap",
    "while_loop",
]  # fmt: skip
__all__ += _array.__all__
_SUBMODULES = ("backend", "data", "debug", "fft", "linalg", "models", "nn", "onnxruntime", "optim", "random", "testing")
_LATE = {
    "Stream": "api.streams.stream",
    "export": "api.exporting",
    "fit": "training",
    "quantize": "api.quantization.quantize",
    "stream": "api.streams.stream",
}


def __getattr__(name: str) -> _typing.Any:
    """These come on first use, so that a process that only runs a model does not pay for them."""
    if name == "bfloat16":
        return _dtypes.bfloat16()
    if name in _LATE:
        return getattr(_importlib.import_module(f"plait.{_LATE[name]}"), name)
    if name in _SUBMODULES:
        return _importlib.import_module(f"plait.{name}")
    raise AttributeError(f"module 'plait' has no attribute {name!r}")
