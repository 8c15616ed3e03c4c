"""Operators on the characters of strings, which run as Python."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from operator import add, methodcaller
from typing import Any

import numpy as np

from plait import ops
from plait.errors import ArgumentError, DTypeError, UnsupportedError
from plait.formats.source.arguments import chosen
from plait.formats.source.converters import converts
from plait.formats.source.element_types import STRING
from plait.formats.source.values import AnyTensor, Coded, in_python, moved
from plait.ir import dtypes
from plait.ir.dtypes import Array, DType
from plait.ir.graph import TensorType, quoted
from plait.ops import Complaint, Tensor

_CASE_CHANGES: dict[str, Callable[[str], str]] = {"NONE": str, "LOWER": str.lower, "UPPER": str.upper}
# These have rules of their own for the case of "i", which Python does not know.
_UNLIKE_UNICODE = ("tr", "az", "lt")


def _require_strings(operation: str, *operands: AnyTensor) -> None:
    if any(x.dtype != STRING for x in operands):
        raise ops.complain(operation, "strings", *(x.type for x in operands), kind=DTypeError)


def for_each(function: Callable[..., Any], dtype: DType, *operands: AnyTensor) -> Any:
    """A tensor of `dtype`, from a Python function of one element of each operand. They have one shape."""
    return in_python(partial(_mapped, function, dtype), [TensorType(dtype, operands[0].shape)], operands)[0]


def _mapped(function: Callable[..., Any], dtype: DType, *arrays: Array) -> list[Array]:
    return [np.array(list(map(function, *(array.flat for array in arrays))), dtype).reshape(arrays[0].shape)]


@converts("StringConcat")
def concatenate(a: Coded, b: Coded) -> Coded:
    _require_strings("StringConcat", a, b)
    shape = ops.broadcast_shapes(
        [a.shape, b.shape], Complaint("StringConcat", "sizes that are equal or 1", (a.type, b.type))
    )
    joined: Coded = for_each(add, STRING, *(moved(lambda x: ops.broadcast_to(x, shape), x) for x in (a, b)))
    return joined


@converts("StringSplit")
def split(x: Coded, *, delimiter: str = "", maxsplit: int = -1) -> list[AnyTensor]:
    _require_strings("StringSplit", x)
    pieces = methodcaller("split", delimiter or None, maxsplit)
    counts = for_each(partial(_count, pieces), dtypes.int64, x)
    most = ops.maximum(ops.max(counts), 0)
    shape = (*x.shape, ops.as_size(most, "pieces"))
    return [*in_python(partial(_padded, pieces), [TensorType(STRING, shape)], [x, most]), counts]


def _count(pieces: Callable[[str], list[str]], string: str) -> int:
    return len(pieces(string))


def _padded(pieces: Callable[[str], list[str]], texts: Array, width: Array) -> list[Array]:
    rows = [row + [""] * (int(width) - len(row)) for row in map(pieces, texts.flat)]
    return [np.array(rows, STRING).reshape(*texts.shape, int(width))]


@converts("RegexFullMatch")
def full_match(x: Coded, *, pattern: str = "") -> Tensor:
    """RE2 is the standard's choice, and takes linear time on any pattern."""
    _require_strings("RegexFullMatch", x)
    try:
        import re2
    except ImportError:
        raise UnsupportedError("RegexFullMatch needs the package google-re2: pip install 'plait[operators]'.") from None
    options = re2.Options()
    options.log_errors = False
    try:
        compiled = re2.compile(pattern, options)
    except re2.error:
        raise ops.complain("RegexFullMatch", "a pattern in RE2's syntax", quoted(pattern), kind=ArgumentError) from None
    matches: Tensor = for_each(partial(_matches, compiled), dtypes.bool_, x)
    return matches


def _matches(pattern: Any, string: str) -> bool:
    return pattern.fullmatch(string) is not None


@converts("StringNormalizer")
def normalize(
    x: Coded,
    *,
    case_change_action: str = "NONE",
    is_case_sensitive: int = 0,
    locale: str = "",
    stopwords: Sequence[str] = (),
) -> Coded:
    name = "StringNormalizer"
    _require_strings(name, x)
    change = _CASE_CHANGES[chosen(name, "case_change_action", case_change_action, _CASE_CHANGES)]
    if re.split("[-_.]", locale)[0].lower() in _UNLIKE_UNICODE:
        raise ops.complain(name, "a locale that changes case as Unicode does", quoted(locale), kind=UnsupportedError)
    complaint = Complaint(name, "a vector or a single row", (x.type,))
    x = moved(lambda codes: ops.conform(codes, (*(1,) * (x.ndim == 2), codes.size), complaint), x)
    if stopwords:
        fold = str if is_case_sensitive else str.lower
        is_kept = partial(_is_absent, frozenset(map(fold, stopwords)), fold)
        kept = ops.reshape(for_each(is_kept, dtypes.bool_, x), (x.codes.size,))
        # If nothing is kept, an empty string is.
        (places,) = ops.nonzero(ops.concat([kept, ~ops.max(kept)[None]]))
        x = moved(lambda codes: ops.take(ops.pad(codes, {x.ndim - 1: ops.Padding(high=1)}), places, -1), x)
    return x if change is str else for_each(change, STRING, x)


def _is_absent(words: frozenset[str], fold: Callable[[str], str], string: str) -> bool:
    return fold(string) not in words
