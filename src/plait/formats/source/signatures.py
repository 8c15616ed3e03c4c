"""What a converter's own signature says of an operator that has no schema."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from types import NoneType, UnionType
from typing import Any, TypeVar, Union, get_args, get_origin

_C = TypeVar("_C", bound=Callable[..., Any])
_SCALAR_KINDS = {int: "INT", float: "FLOAT", str: "STRING"}


def parameters_of(converter: Callable[..., Any]) -> list[inspect.Parameter]:
    """With annotations evaluated, unless they name something that exists only for type checkers."""
    with suppress(NameError):
        return list(inspect.signature(converter, eval_str=True).parameters.values())
    return list(inspect.signature(converter).parameters.values())


def _choices(annotation: Any) -> tuple[Any, ...]:
    return get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)


def may_be_left_out(input: inspect.Parameter) -> bool:
    return input.default is None or NoneType in _choices(input.annotation)


def kind_of(attribute: inspect.Parameter) -> str | None:
    """ONNX's name for the kind that the annotation, or else the default, asks for. None if any will do."""
    annotation = type(attribute.default) if attribute.annotation is attribute.empty else attribute.annotation
    match [choice for choice in _choices(annotation) if choice is not NoneType]:
        case [listed] if get_origin(listed) in (Sequence, tuple, list):
            kind = _SCALAR_KINDS.get(next(iter(get_args(listed)), NoneType))
            return kind and f"{kind}S"
        case [scalar]:
            return _SCALAR_KINDS.get(scalar)
    return None


def with_attributes_of(other: Callable[..., Any], *, without: Sequence[str] = ()) -> Callable[[_C], _C]:
    """Says that a converter's `**attrs` are the attributes of `other`, to which it passes them on."""

    def declare(converter: _C) -> _C:
        own = [p for p in parameters_of(converter) if p.kind is not p.VAR_KEYWORD]
        taken = {*without, *(p.name for p in own)}
        borrowed = [p for p in parameters_of(other) if p.kind is p.KEYWORD_ONLY and p.name not in taken]
        converter.__signature__ = inspect.Signature([*own, *borrowed])  # type: ignore[attr-defined]
        return converter

    return declare
