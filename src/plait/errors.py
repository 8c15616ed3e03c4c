"""The errors that a user can cause. Each is also the built-in kind that Python code would catch."""


class Error(Exception):
    """The base of every error that plait raises on purpose."""


class ShapeError(Error, ValueError):
    """Sizes, ranks or axes do not fit together."""


class DTypeError(Error, TypeError):
    """An element type is not one that the operation takes."""


class ArgumentError(Error, ValueError):
    """An input, attribute or option is missing, unknown or has a value that makes no sense."""


class OutOfRangeError(Error, IndexError):
    """An index lies outside its axis."""


class TracingError(Error, TypeError):
    """Python asked for a value that exists only when the graph runs."""


class FormatError(Error, ValueError):
    """A file is damaged, or is not what it should be."""


class MissingFileError(Error, FileNotFoundError):
    """A file cannot be found or fetched."""


class UnsupportedError(Error, ValueError, NotImplementedError):
    """The request is valid, but plait cannot do it."""


class DivergenceError(Error, FloatingPointError):
    """Training has led to a loss or a weight that is not finite."""


class NotFiniteError(Error, FloatingPointError):
    """`plait.debug.check_finite` has met a NaN or an infinity."""


class OutOfMemoryError(Error, MemoryError):
    """A run needs more memory than the system gives."""


class CancelledError(Error, RuntimeError):
    """Another thread has stopped the run."""

    def __init__(self, message: str = "the run was cancelled.") -> None:
        super().__init__(message)


class DeadlineError(CancelledError, TimeoutError):
    """A run has taken longer than its `timeout`."""

    def __init__(self, message: str = "the run took longer than its timeout.") -> None:
        super().__init__(message)


class DeviceError(Error, RuntimeError):
    """A GPU or its driver is missing, or has failed."""
