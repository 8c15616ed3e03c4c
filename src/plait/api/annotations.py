"""Shapes as types: holds a function's arguments and result to the element types and named sizes in its annotations.

An annotation is jaxtyping's, or an `Annotated` tensor.
"""

import functools
import inspect
import logging
import operator
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import UnionType
from typing import Annotated, Any, NamedTuple, ParamSpec, TypeVar, Union, get_args, get_origin

import numpy as np

from plait import ops
from plait.api.trees import is_tensor_like
from plait.errors import ArgumentError, DTypeError, Error, ShapeError
from plait.ir import sizes
from plait.ir.dtypes import DType
from plait.ir.graph import TensorType, type_of
from plait.ir.sizes import Expr, Shape
from plait.ops import Tensor, complain
from plait.settings import require_functions
from plait.state.module import Module
from plait.state.variable import Variable

_TOKEN = re.compile(r"([*#?_]*)(?:\w+=)?([*#?_]*)(.*)")
_P = ParamSpec("_P")
_T = TypeVar("_T")
_log = logging.getLogger("plait")


class Axis(NamedTuple):
    #: A name, a number or arithmetic on them. It is empty where any size will do.
    size: str
    #: Whether it stands for any number of axes.
    many: bool
    #: Whether a size of 1 will do as well.
    broadcasts: bool


class Layout(NamedTuple):
    spelling: str
    axes: tuple[Axis, ...]
    #: Names of element types, or patterns for them. None allows all.
    dtypes: tuple[str | re.Pattern[str], ...] | None

    def takes_dtype(self, dtype: DType) -> bool:
        return self.dtypes is None or any(re.fullmatch(pattern, dtype.name) for pattern in self.dtypes)

    def takes_rank(self, type: TensorType) -> bool:
        single = sum(not axis.many for axis in self.axes)
        return type.ndim == single or (type.ndim > single and single < len(self.axes))


def layout_of(annotation: Any) -> Layout | None:
    """What an annotation demands of one tensor, if anything."""
    if get_origin(annotation) is Annotated:
        base, *notes = get_args(annotation)
        text = next((note for note in notes if isinstance(note, str)), None)
        if text is not None and isinstance(base, type) and issubclass(base, Tensor | Variable):
            return Layout(f"[{text}]", _axes(text), None)
    # jaxtyping's annotations are classes, known here by their attributes so that it need not be installed.
    elif isinstance(annotation, type) and isinstance(text := getattr(annotation, "dim_str", None), str):
        dtypes = getattr(annotation, "dtypes", None)
        kind = annotation.__name__.partition("[")[0]
        return Layout(f"{kind}[{text}]", _axes(text), dtypes if isinstance(dtypes, tuple) else None)
    return None


def _axes(text: str) -> tuple[Axis, ...]:
    axes = []
    for token in text.split():
        match = _TOKEN.fullmatch("*_" if token == "..." else token)
        assert match is not None
        marks = match[1] + match[2]
        axes.append(Axis("" if "_" in marks else match[3], "*" in marks, "#" in marks))
    several = [axis.size for axis in axes if axis.many]
    if (
        "," in re.sub(r"\(\S*\)", "", text)
        or len(several) > 1
        or not all(name.isidentifier() for name in several if name)
    ):
        need = "sizes with spaces between them, and at most one `*name` or `...`"
        raise complain("a shape annotation", need, repr(text), kind=ArgumentError)
    return tuple(axes)


def typed(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Decorates a function so that each call is checked against the sizes and element types that it names.

    Write them as `Annotated[plait.Tensor, "batch 3 h w"]`, or with jaxtyping. `jit`, `trace`, `vmap` and the
    derivatives do this to the function that they are given, without the decorator.
    """

    require_functions("typed", function)

    # Annotations may name what is defined only later, so they are read on the first call.
    @functools.cache
    def prepared() -> Callable[_P, _T]:
        source = _annotated(function)
        return _checking(function, inspect.unwrap(source)) if hasattr(source, "__wrapped__") else checked(function)

    @functools.wraps(function, updated=())
    def wrapper(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        return prepared()(*args, **kwargs)

    return wrapper


def checked(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """`function`, with its checks if it has any, for a transform that is about to trace it."""
    if isinstance(function, functools.partial):
        return functools.partial(checked(function.func), *function.args, **function.keywords)
    source = _annotated(function)
    # A wrapper has copied annotations that may not be true of it, as those of `vmap` and `grad` are not.
    return function if hasattr(source, "__wrapped__") else _checking(function, source)


def _called(function: Any) -> Any:
    """What takes the arguments of a call."""
    is_plain_module = isinstance(function, Module) and type(function).__call__ is Module.__call__
    return function.forward if is_plain_module else function


def _annotated(function: Any) -> Any:
    """The function in whose definition the annotations stand."""
    function = _called(function)
    is_object = callable(function) and not inspect.isroutine(function) and not hasattr(function, "__wrapped__")
    return function.__call__ if is_object else function


def _checking(function: Callable[_P, _T], source: Any) -> Callable[_P, _T]:
    written = getattr(source, "__annotations__", {}) if hasattr(source, "__code__") else {}
    hints = {name: hint for name, text in written.items() if _names_sizes(hint := _evaluated(text, source))}
    if not hints:
        return function
    signature, code = inspect.signature(_called(function)), source.__code__
    operation = f"{source.__name__} (defined at {code.co_filename}:{code.co_firstlineno})"

    def wrapper(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        try:
            call = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise ops.complain(
                operation, f"the arguments ({', '.join(signature.parameters)})", f"others: {error}", kind=DTypeError
            ) from None
        given = [item for name in call.arguments for item in _arguments(call, name, hints.get(name))]
        call.apply_defaults()
        owner = {"self": source.__self__} if inspect.ismethod(source) else {}
        names = _Names(operation, {**owner, **call.arguments})
        names.check(given)
        result = function(*args, **kwargs)
        names.check(list(_annotated_values("the result", hints.get("return"), result)))
        return result

    return wrapper


def _evaluated(annotation: Any, source: Any) -> Any:
    """An annotation as an object, though `from __future__ import annotations` has left it as text."""
    if not isinstance(annotation, str):
        return annotation
    try:
        return eval(annotation, source.__globals__)
    except Exception as error:
        # Most are types imported for a type checker alone. Only one with a string in it looks like a shape.
        if re.search(r",\s*['\"]", annotation):
            _log.warning("plait cannot check %s in %s: %s", annotation, source.__qualname__, error)
        return None


def _names_sizes(hint: Any) -> bool:
    return layout_of(hint) is not None or any(map(_names_sizes, get_args(hint)))


class _Value(NamedTuple):
    label: str
    layout: Layout
    #: A type, or the description of what came in place of a tensor.
    type: TensorType | str


def _arguments(call: inspect.BoundArguments, name: str, hint: Any) -> Iterator[_Value]:
    parameter, value = call.signature.parameters[name], call.arguments[name]
    if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _annotated_values(f"{name}[{key!r}]", hint, item)
    elif value is not None or parameter.default is not None:
        yield from _annotated_values(name, hint, value)


def _annotated_values(label: str, hint: Any, value: Any) -> Iterator[_Value]:
    """Each tensor of which `hint` demands something, through unions and containers."""
    origin, members = get_origin(hint), get_args(hint)
    if layout := layout_of(hint):
        yield _Value(label, layout, _type(value))
    elif not _names_sizes(hint):
        return
    elif origin is Annotated:
        yield from _annotated_values(label, members[0], value)
    elif origin in (Union, UnionType):
        choices = [list(_annotated_values(label, m, value)) for m in members if _names_sizes(m)]
        fitting = [choice for choice in choices if all(map(_could_fit, choice))]
        plain = (get_origin(member) or member for member in members if not _names_sizes(member))
        if fitting or not any(_is_a(value, kind) for kind in plain):
            yield from (fitting or choices)[0]
    elif isinstance(origin, type) and issubclass(origin, Mapping) and isinstance(value, Mapping):
        for key, item in value.items():
            yield from _annotated_values(f"{label}[{key!r}]", members[-1], item)
    elif isinstance(origin, type) and issubclass(origin, Sequence | Mapping):
        fixed = origin is tuple and members[-1] is not ...
        if not isinstance(value, Sequence) or issubclass(origin, Mapping) or (fixed and len(value) != len(members)):
            need = f"a tuple of {len(members)}" if fixed else f"a {origin.__name__}"
            got = f"a {type(value).__name__}" + (f" of {len(value)}" if isinstance(value, Sequence) else "")
            yield _Value(label, Layout(need, (), None), got)
            return
        for i, item in enumerate(value):
            yield from _annotated_values(f"{label}[{i}]", members[i if fixed else 0], item)


def _is_a(value: Any, kind: Any) -> bool:
    # `jit` may have turned a Python number into a tensor that stands for one.
    if kind in (int, float) and (type(value) is int or getattr(value, "_weak", False)):
        return True
    return kind is Any or not isinstance(kind, type) or isinstance(value, kind)


def _type(value: Any) -> TensorType | str:
    if isinstance(value, np.ndarray):
        return type_of(value)
    return ops.asarray(value).type if is_tensor_like(value) else f"a {type(value).__name__}"


def _could_fit(value: _Value) -> bool:
    layout, type = value.layout, value.type
    if isinstance(type, str) or not layout.takes_dtype(type.dtype) or not layout.takes_rank(type):
        return False
    literal = ((axis, shape) for axis, shape in _matched(value) if axis.size.isdigit() and not axis.broadcasts)
    return all(sizes.equal(shape[0], int(axis.size)) is not False for axis, shape in literal)


def _matched(value: _Value) -> Iterator[tuple[Axis, Shape]]:
    """Each axis of the layout, with the sizes that fall to it."""
    assert isinstance(value.type, TensorType)
    shape, spare = value.type.shape, value.type.ndim - len(value.layout.axes) + 1
    for axis in value.layout.axes:
        count = spare if axis.many else 1
        yield axis, shape[:count]
        shape = shape[count:]


class _Names:
    """The sizes that the names stand for in one call, and which value gave each."""

    def __init__(self, operation: str, arguments: Mapping[str, Any]) -> None:
        self._operation, self._arguments = operation, arguments
        self._bound: dict[str, tuple[Shape, str]] = {}
        #: The shapes given for each `*#name`, which need only broadcast together.
        self._loose: dict[str, list[tuple[Shape, str]]] = {}

    def check(self, values: Sequence[_Value]) -> None:
        for value in values:
            if isinstance(value.type, str) or not value.layout.takes_dtype(value.type.dtype):
                raise self._complaint(value)._replace(kind=DTypeError).error()
            if not value.layout.takes_rank(value.type):
                raise self._complaint(value).error()
        axes = [(value, axis, shape) for value in values for axis, shape in _matched(value) if axis.size]
        # Plain names come first, so that arithmetic may use one that a later parameter gives.
        axes.sort(key=lambda item: (not item[1].size.isidentifier(), item[1].broadcasts))
        for value, axis, shape in axes:
            if axis.many and axis.broadcasts:
                self._check_loose(value, axis.size, shape)
            elif not (axis.broadcasts and shape == (1,)):
                self._check_exact(value, axis, shape)

    def _check_exact(self, value: _Value, axis: Axis, shape: Shape) -> None:
        if axis.size.isidentifier():
            name = f"*{axis.size}" if axis.many else axis.size
            wanted, _ = self._bound.setdefault(name, (shape, value.label))
            complaint = self._complaint(value, name)
        else:
            used = [name for name in re.findall(r"\w+", axis.size) if name in self._bound]
            wanted, complaint = (self._computed(value, axis.size),), self._complaint(value, *used)
        if len(shape) != len(wanted):
            raise complaint.error()
        for have, want in zip(shape, wanted, strict=True):
            ops.require_equal(have, want, complaint)

    def _check_loose(self, value: _Value, name: str, shape: Shape) -> None:
        exact, earlier = self._bound.get(f"*{name}"), self._loose.setdefault(name, [])
        for other, label in [exact] if exact else earlier:
            got = (value.type, (f"*{name} =", other, f"from {label}"))
            complaint = self._complaint(value)._replace(got=got)
            joined = ops.broadcast_shapes([shape, other], complaint)
            if exact and (len(joined) > len(other) or any(a == 1 != b for a, b in zip(other, joined, strict=True))):
                raise complaint.error()
        earlier.append((shape, value.label))

    def _computed(self, value: _Value, text: str) -> sizes.Size:
        """A number or arithmetic. As in jaxtyping, what stands in braces is Python code on the arguments."""
        known = {name: shape[0] for name, (shape, _) in self._bound.items() if name.isidentifier()}
        try:
            filled = re.sub(r"{(.*?)}", lambda code: str(operator.index(eval(code[1], {}, self._arguments))), text)
            size = eval(filled, {"__builtins__": {}, "min": sizes.minimum, "max": sizes.maximum}, known)
        except Error:
            raise
        except Exception as error:
            size = error
        if not isinstance(size, int | Expr):
            need = f"the size {text!r} of {value.label} to be whole arithmetic on names that parameters give"
            raise ops.complain(self._operation, need, size, kind=ArgumentError)
        return size

    def _complaint(self, value: _Value, *names: str) -> ops.Complaint:
        givers = (
            (f"{name} =", shape if name.startswith("*") else shape[0], f"from {label}")
            for name in dict.fromkeys(names)
            for shape, label in [self._bound[name]]
        )
        return ops.Complaint(
            self._operation, f"{value.label} to be {value.layout.spelling}", (value.type, *givers), ShapeError
        )
