"""onnxruntime's exception classes, and errors that are of one of those and of one of plait's at once."""

from collections.abc import Mapping
from functools import cache
from typing import Any, TypeAlias

from plait import errors

Kinds: TypeAlias = tuple[type[Exception], ...]


# fmt: off
class DeviceReset(Exception): ...
class EPFail(Exception): ...
class EngineError(Exception): ...
class Fail(Exception): ...
class InvalidArgument(Exception): ...
class InvalidGraph(Exception): ...
class InvalidProtobuf(Exception): ...
class ModelLoadCanceled(Exception): ...
class ModelLoaded(Exception): ...
class ModelRequiresCompilation(Exception): ...
class NoModel(Exception): ...
class NoSuchFile(Exception): ...
class NotFound(Exception): ...
class NotImplemented(Exception): ...
class RuntimeException(Exception): ...
# fmt: on


# Where onnxruntime's choice depends on which of its checks or kernels objects, the error is of each class that it uses.
WHILE_LOADING: Mapping[type[Exception], Kinds] = {
    errors.MissingFileError: (NoSuchFile, Fail),
    errors.FormatError: (InvalidGraph, InvalidArgument, Fail),
    errors.UnsupportedError: (NotImplemented, InvalidGraph, Fail),
    errors.Error: (Fail, InvalidGraph, InvalidArgument),
}
WHILE_RUNNING: Mapping[type[Exception], Kinds] = {
    errors.CancelledError: (Fail,),
    errors.OutOfMemoryError: (Fail, RuntimeException),
    errors.UnsupportedError: (NotImplemented, Fail),
    errors.Error: (InvalidArgument, Fail, RuntimeException),
}


def also(error: Exception, *kinds: type[Exception]) -> Exception:
    """The same error, which `except` catches as any of `kinds` too."""
    return _made((*getattr(error, "_kinds", [type(error)]), *kinds), error.args).with_traceback(error.__traceback__)


def translated(error: errors.Error, table: Mapping[type[Exception], Kinds]) -> Exception:
    """One that has onnxruntime's class already keeps it."""
    return error if hasattr(error, "_kinds") else also(error, *next(table[k] for k in table if isinstance(error, k)))


def misuse(message: str) -> Exception:
    """What onnxruntime's bindings report themselves is a RuntimeError."""
    return also(errors.ArgumentError(message), RuntimeError)


def refusal(what: str, reason: str) -> Exception:
    error = errors.UnsupportedError(f"plait does not support {what}: {reason}")
    return also(error, NotImplemented, InvalidArgument, Fail)


def _made(kinds: Any, args: tuple[Any, ...]) -> Exception:
    return _union(kinds)(*args)


@cache
def _union(kinds: Kinds) -> type[Exception]:
    first, *others = dict.fromkeys(kinds)
    bases = (first, *(kind for kind in others if not issubclass(first, kind)))
    # Pickle could not find this class by its name, and a pool of processes sends errors back.
    members = {"__module__": first.__module__, "_kinds": bases, "__reduce__": lambda self: (_made, (bases, self.args))}
    return type(first.__name__, bases, members)
