"""`plait.register_operator`: ONNX operators of the user's own."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from plait import ops
from plait.errors import ArgumentError, DTypeError
from plait.formats.source.converters import REGISTERED, is_registered
from plait.formats.source.graph import SourceGraph
from plait.formats.source.importer import every_graph
from plait.formats.source.signatures import may_be_left_out, parameters_of
from plait.ir.graph import quoted
from plait.ops import Tensor

_F = TypeVar("_F", bound=Callable[..., Any])


def register_operator(domain: str, name: str, *, since: int = 1) -> Callable[[_F], _F]:
    """A decorator that makes a function of Tensors the meaning of an ONNX operator, in models loaded later.

    The function takes the node's inputs by position and its attributes as keyword-only arguments, and returns
    a Tensor or a tuple of them. It serves from version `since` of the domain, ahead of any converter of plait's.
    """
    if not isinstance(domain, str) or not isinstance(name, str):
        raise DTypeError(f"an operator's domain and name are strings, but got {domain!r} and {name!r}.")
    if not isinstance(since, int) or since < 1:
        raise ArgumentError(f"since must be a version of at least 1, but got {since!r}.")
    key = ("" if domain == "ai.onnx" else domain, name)
    if key == ("", "Constant"):
        raise ArgumentError("Constant holds a model's data, and cannot be registered.")

    def register(function: _F) -> _F:
        from plait.api.trees import is_tensor_like  # Every load imports this module, and that one is slow.

        signature = _signature(name, function)

        def converter(*inputs: Tensor | None, **attrs: Any) -> list[Tensor]:
            returned = function(*inputs, **attrs)
            results = returned if isinstance(returned, tuple | list) else [returned]
            if not all(map(is_tensor_like, results)):
                need = "its registered function to return a Tensor or a tuple of them"
                raise ops.complain(name, need, repr(returned), kind=DTypeError)
            return list(map(ops.asarray, results))

        converter.__signature__ = signature  # type: ignore[attr-defined]
        REGISTERED.setdefault(key, {})[since] = converter
        return function

    return register


def _signature(name: str, function: Callable[..., Any]) -> inspect.Signature:
    """That of the function, in which every input is a plain Tensor however the user has annotated it."""
    if not callable(function):
        raise DTypeError(f"the operator {quoted(name)} needs a function, but got {function!r}.")
    parameters = []
    for p in parameters_of(function):
        is_input = p.kind is not p.KEYWORD_ONLY
        if p.kind is p.VAR_KEYWORD or (is_input and p.default is not None and p.default is not p.empty):
            raise ArgumentError(
                f"the function for {quoted(name)} must name each attribute after a *, as in f(x, *, alpha=1.0),\n"
                f"  but it takes {p}."
            )
        parameters.append(p.replace(annotation=Tensor | None if may_be_left_out(p) else Tensor) if is_input else p)
    return inspect.Signature(parameters)


def registrations() -> list[tuple[str, str, int]]:
    """What decides which nodes go to the user's functions."""
    return sorted((*key, since) for key, versions in REGISTERED.items() for since in versions)


def uses_registered(source: SourceGraph) -> bool:
    return any(is_registered(node) for graph in every_graph(source) for node in graph.nodes)
