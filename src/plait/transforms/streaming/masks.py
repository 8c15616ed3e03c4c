"""Which keys a query sees. A probe of the mask suggests a band, and symbolic execution proves it for longer signals."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np

from plait import ops
from plait.ir import dtypes
from plait.ir.dtypes import Array
from plait.ir.graph import Value
from plait.ir.sizes import Shape
from plait.ops.axes import replaced
from plait.ops.checks import GREATEST_SIZE, RETYPE
from plait.ops.elementwise import CAST, WHERE
from plait.ops.shapes import BROADCAST
from plait.transforms.streaming.arithmetic import as_float, extremes
from plait.transforms.streaming.elements import Elements, Index
from plait.transforms.streaming.polyhedra import INFINITY, Affine, Case, Polyhedron, TooManyCasesError, cases
from plait.transforms.streaming.probing import Probe
from plait.transforms.streaming.signals import Signal, refusal

#: A score so far below the greatest has no weight: 2^48 such keys together have 5e-8.
NEGLIGIBLE = 50
# A bias this low is meant to hide a key. The mildest in use is BERT's -10,000, to which other biases may be added.
_HIDING = -5000
# A cache for a longer window grows as the keys come, so that a short signal does not pay for all of it.
_LONGEST_FIXED_WINDOW = 1023
# A window that holds this far is kept, and limits the length. Positions in float32 fail soon after.
_LONG_SIGNAL = 1 << 20
FULL = "each frame attends to all later ones; only a mask that hides them lets attention stream"


@dataclass(frozen=True)
class _Sum:
    first: "Bias"
    second: "Bias"


@dataclass(frozen=True)
class _Choice:
    #: None if the data decide. The greater of the two then bounds it.
    condition: Value | None
    first: "Bias"
    second: "Bias"


#: What positions add to the scores. None is nothing. The layers of a model that share a mask have equal ones.
Bias: TypeAlias = Value | _Sum | _Choice | None


class Scores(NamedTuple):
    bias: Bias
    #: The other terms of the sum, and those of them to which a bias is added, so that they may outweigh it.
    terms: tuple[Value, ...] = ()
    rivals: tuple[Value, ...] = ()


def split_scores(probe: Probe, signals: Mapping[Value, Signal], value: Value) -> Scores:
    """Tells what follows from positions from what follows from the data."""
    node, times = value.node, signals[value].times
    split = partial(split_scores, probe, signals)
    if len(times) < 2:
        return Scores(None, (value,))
    if probe.can_compute(value) and times[0].uniform == times[1].uniform:
        return Scores(probe.unrepeated(value))
    if node.op in (RETYPE, BROADCAST) or (node.op is CAST and dtypes.is_float(node.operands[0].type.dtype)):
        return split(node.operands[0])
    if node.op is ops.add:
        a, b = map(split, node.operands)
        rivals = (*(a.terms if b.bias else a.rivals), *(b.terms if a.bias else b.rivals))
        return Scores(_Sum(a.bias, b.bias) if a.bias and b.bias else a.bias or b.bias, a.terms + b.terms, rivals)
    if node.op is WHERE:
        condition, a, b = node.operands[0], *map(split, node.operands[1:])
        known = probe.unrepeated(condition) if probe.can_compute(condition) else None
        return Scores(_Choice(known, a.bias, b.bias), a.terms + b.terms, a.rivals + b.rivals)
    return Scores(None, (value,))


class Mask(NamedTuple):
    bias: Bias
    #: The values whose maximum along the keys is taken, as by a guard for queries that see none.
    maxima: tuple[Value, ...]
    #: That of the scores, with 1 where the mask only repeats.
    shape: Shape
    query_axis: int
    key_axis: int


class Band(NamedTuple):
    """The keys that a query may see."""

    #: How far back, or None for all the way, and how far ahead.
    back: int | None
    ahead: int
    #: Whether the cache grows until it is full.
    grows: bool
    #: The longest input for which that is certain.
    horizon: int
    #: For inputs up to each length in turn, the greatest bias of a key outside the band.
    ceilings: tuple[tuple[int, float], ...]


def mask_of(bias: Bias, maxima: Sequence[Value], shape: Shape, query_axis: int, key_axis: int) -> Mask:
    parts = [*_leaves(bias), *maxima]
    used = {query_axis, key_axis, *(axis for part in parts for axis, size in enumerate(part.type.shape) if size != 1)}
    least_shape = tuple(size if axis in used else 1 for axis, size in enumerate(shape))
    return Mask(bias, tuple(maxima), least_shape, query_axis, key_axis)


def band_of(probe: Probe, mask: Mask, length: int) -> Band:
    """`length` is that of the input to probe with."""
    if not any(_leaves(mask.bias)):
        raise refusal(FULL)
    for value in mask.maxima:
        shape = value.type.shape
        if len(shape) != len(mask.shape) or 1 in (shape[mask.query_axis], shape[mask.key_axis]):
            raise refusal("it takes a maximum over keys that do not line up with its scores")
    band = _band(probe, mask, length)
    # Nothing can be proved of a mask that is cut from a stored table. But all of it can be seen.
    if probe.most and band.horizon < probe.most:
        longest_side = math.isqrt(max(map(probe.largest_table, _leaves(mask.bias))))
        if probe.most <= max(longest_side, 2 * length):
            return _band(probe, mask, probe.most)
    return band


def _band(probe: Probe, mask: Mask, length: int) -> Band:
    bias = _plane(mask, _computed(probe, mask.bias, length))
    back, ahead = _visible_gaps(bias > _HIDING)
    half = bias.shape[1] // 2
    if ahead >= half:
        raise refusal(FULL)
    longest = probe.most or GREATEST_SIZE
    is_exhaustive = all(map(probe.is_exhaustive, (*_leaves(mask.bias), *mask.maxima)))
    seen = length if is_exhaustive else 0

    def beyond(side: int, reach: int) -> _Hidden:
        return _hidden(probe, mask, side, reach) if seen < longest else _Hidden(seen, [])

    later = beyond(1, ahead)
    if (horizon := max(later.horizon, seen)) < min(length, longest):
        raise refusal("its mask cannot be shown to hide later frames at every length and batch size")
    wanted = min(horizon, longest, _LONG_SIGNAL)
    window: int | None = back
    grows = back >= half or back > _LONGEST_FIXED_WINDOW
    if grows or max((earlier := beyond(-1, back)).horizon, seen) < wanted:
        window, grows = _proved_window(probe, mask) if seen < longest else None, True
        if window is None or max((earlier := beyond(-1, window)).horizon, seen) < wanted:
            window, earlier = None, _Hidden(GREATEST_SIZE, [])
    horizon = min(horizon, max(earlier.horizon, seen))

    rows, columns = np.ogrid[: bias.shape[0], : bias.shape[1]]
    outside = (columns > rows + ahead) | (columns < (0 if window is None else rows - window))
    for maximum in mask.maxima:
        values = np.moveaxis(probe(maximum, length), (mask.query_axis, mask.key_axis), (-2, -1))
        if (np.where(outside, values.min(), values).max(-1) != values.max(-1)).any():
            raise refusal("it takes a maximum over keys that its mask hides")
    probed = [(seen, float(bias.max(where=outside, initial=-np.inf)))] if seen else []
    proved = _ceilings([*later.biases, *earlier.biases], length, min(horizon, longest)) if horizon > seen else []
    ceilings = (*probed, *((limit, ceiling) for limit, ceiling in proved if limit > seen))
    return Band(window, ahead, grows, horizon if horizon < longest else GREATEST_SIZE, ceilings)


def _leaves(bias: Bias) -> Iterator[Value]:
    if isinstance(bias, _Sum | _Choice):
        if isinstance(bias, _Choice):
            yield from _leaves(bias.condition)
        yield from _leaves(bias.first)
        yield from _leaves(bias.second)
    elif bias is not None:
        yield bias


def _computed(probe: Probe, bias: Bias, length: int) -> Array:
    if not isinstance(bias, _Sum | _Choice):
        values = np.zeros((), np.float32) if bias is None else probe(bias, length)
        return values.astype(dtypes.working(values.dtype), copy=False)
    first, second = _computed(probe, bias.first, length), _computed(probe, bias.second, length)
    if isinstance(bias, _Sum):
        with np.errstate(all="ignore"):
            return np.asarray(first + second)
    return np.where(first > second if bias.condition is None else probe(bias.condition, length), first, second)


def _plane(mask: Mask, bias: Array) -> Array:
    """The greatest bias of each query and key, over the heads. NaN counts as none."""
    others = tuple(axis for axis in range(bias.ndim) if axis not in (mask.query_axis, mask.key_axis))
    plane: Array = bias.max(others).astype(np.promote_types(bias.dtype, np.float32), copy=False)
    plane[np.isnan(plane)] = 0
    return plane


def _visible_gaps(visible: Array) -> tuple[int, int]:
    count, rows = visible.shape[1], np.flatnonzero(visible.any(1))
    back = (rows - visible.argmax(1)[rows]).max(initial=0)
    ahead = (count - 1 - visible[:, ::-1].argmax(1)[rows] - rows).max(initial=0)
    return int(back), int(ahead)


def _element(elements: Elements, case: Case, bias: Bias, index: Index) -> Affine:
    if not isinstance(bias, _Sum | _Choice):
        return Affine(0) if bias is None else elements.at(bias, index)
    part = partial(_element, elements, case, index=index)
    if isinstance(bias, _Sum):
        first, second = part(bias.first), part(bias.second)
        return Affine(-INFINITY) if Affine(-INFINITY) in (first, second) else first + second
    if bias.condition is None:
        return case.maximum(part(bias.first), part(bias.second))
    return part(bias.first if elements.holds(bias.condition, index) else bias.second)


class _Hidden(NamedTuple):
    """What has been proved of the keys on one side of the band."""

    horizon: int
    #: For each case in which their bias is finite: a region, and in it the bias and the input's length.
    biases: list[tuple[Polyhedron, list[Affine]]]


def _hidden(probe: Probe, mask: Mask, side: int, reach: int) -> _Hidden:
    """The keys that lie more than `reach` frames after their query, or with a `side` of -1, before it."""

    def execute(case: Case) -> tuple[Affine, Affine]:
        elements = Elements.of_any_signal(probe.facts, case)
        index = elements.any_index(mask.shape)
        case.assume((index[mask.key_axis] - index[mask.query_axis]) * side - reach - 1)
        for maximum in mask.maxima:
            if _may_be_greatest(elements, case, mask, maximum, index):
                return Affine(0), elements.length
        return _element(elements, case, mask.bias, index), elements.length

    try:
        biases = [region.image(*forms) for region, forms in cases(execute) if forms[0] != Affine(-INFINITY)]
    except TooManyCasesError:
        return _Hidden(0, [])
    failures = (region.where(bias + NEGLIGIBLE).bounds(length)[0] for region, (bias, length) in biases)
    return _Hidden(math.ceil(min([GREATEST_SIZE + 1, *failures])) - 1, biases)


def _may_be_greatest(elements: Elements, case: Case, mask: Mask, value: Value, index: Index) -> bool:
    """Whether an element outside the band may exceed all those inside, where the diagonal lies."""
    element, query = elements.at(value, index), index[mask.query_axis]
    if element == Affine(extremes(value.type.dtype)[0]):
        return False
    has_diagonal = case.decide(elements.size(mask.shape[mask.key_axis]) - query - 1)
    return not has_diagonal or not case.decide(elements.at(value, replaced(index, mask.key_axis, query)) - element)


def _proved_window(probe: Probe, mask: Mask) -> int | None:
    """How far back any query of a long signal sees, if that is not all the way."""

    def execute(case: Case) -> Affine:
        elements = Elements.of_any_signal(probe.facts, case)
        index = elements.any_index(mask.shape)
        gap = index[mask.query_axis] - index[mask.key_axis]
        case.assume(gap, -elements.length + _LONG_SIGNAL)
        case.assume(_element(elements, case, mask.bias, index) - _HIDING)
        return gap

    try:
        window = math.floor(max([0, *(region.bounds(gap)[1] for region, gap in cases(execute))]))
    except TooManyCasesError:
        return None
    return window if window < min(probe.most or _LONG_SIGNAL, _LONG_SIGNAL) // 2 else None


def _ceilings(
    biases: Sequence[tuple[Polyhedron, list[Affine]]], shortest: int, longest: int
) -> list[tuple[int, float]]:
    """A bias such as ALiBi rises with the distance, so its bound is taken anew each time that the length doubles."""
    limits = [min(shortest << doublings, longest) for doublings in range((longest // shortest).bit_length() + 1)]
    last_length_of: dict[float, int] = {}
    for limit in limits:
        highs = (region.where(-length + limit).bounds(bias)[1] for region, (bias, length) in biases)
        last_length_of[as_float(max(highs, default=-INFINITY))] = limit
    return [(limit, ceiling) for ceiling, limit in last_length_of.items()]
