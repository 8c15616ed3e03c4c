"""plait: a tensor compiler in pure Python."""

from plait import debug, testing
from plait.api.control import checkpoint, cond, scan, while_loop
from plait.api.derivatives import (
    grad,
    hessian,
    hvp,
    jacfwd,
    jacrev,
    jvp,
    linearize,
    stop_gradient,
    value_and_grad,
    vjp,
)
from plait.api.extension import callback, custom_jvp, custom_vjp, elementwise
from plait.api.jit import jit
from plait.api.loading import load
from plait.api.model import Model
from plait.api.tracing import spec, trace
from plait.api.vmap import vmap
from plait.errors import (
    ArgumentError,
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
from plait.ops import Tensor, asarray
from plait.state.variable import Parameter, Variable

__all__ = [
    "ArgumentError",
    "DTypeError",
    "Error",
    "FormatError",
    "MissingFileError",
    "Model",
    "OutOfMemoryError",
    "OutOfRangeError",
    "Parameter",
    "ShapeError",
    "Tensor",
    "TracingError",
    "UnsupportedError",
    "Variable",
    "asarray",
    "callback",
    "checkpoint",
    "cond",
    "custom_jvp",
    "custom_vjp",
    "debug",
    "elementwise",
    "grad",
    "hessian",
    "hvp",
    "jacfwd",
    "jacrev",
    "jit",
    "jvp",
    "linearize",
    "load",
    "scan",
    "spec",
    "stop_gradient",
    "testing",
    "trace",
    "value_and_grad",
    "vjp",
    "vmap",
    "while_loop",
]
