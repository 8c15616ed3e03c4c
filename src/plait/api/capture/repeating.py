"""The body of a loop, a branch or `vmap` is traced once, and so must not depend on how often Python runs it."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

from plait import passes
from plait.api.capture.bytecode import Use
from plait.api.capture.reach import ABSENT
from plait.api.capture.snapshots import Draws, Snapshot, is_dead, is_same
from plait.api.trees import Tree
from plait.cache.keys import array_digest
from plait.errors import TracingError
from plait.ir.dtypes import Array
from plait.ir.graph import Graph, Payload, Value, map_attr, must_run
from plait.ops import Tensor
from plait.ops.origins import current_origin
from plait.ops.tracing import close_over, current_trace, identity
from plait.state.variable import Scope, Variable


def traced_once(operation: str, function: Callable[..., Any], *, may_not_run: bool = False) -> Callable[..., Any]:
    """`function`, which raises if it changes Python state in a way that would make a difference.

    Filling a cache makes none, nor does leaving a tensor in an attribute for a later line of the same call.
    """

    def refusal(what: str) -> TracingError:
        return TracingError(
            f"{operation} {current_origin()} traces its function once for all its runs, but that changes {what}.\n"
            "  Keep state in a plait.Variable, and draw random numbers with plait.random."
        )

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        before = Snapshot([function, args, kwargs], least=Use.STORED if may_not_run else Use.MEASURED)
        draws = Draws(before)
        result = function(*args, **kwargs)
        if source := draws.drawn():
            raise refusal(source)
        if before.is_current():
            return result
        after = before.retaken()
        if after == before and not _replaced_tracer(before, after):
            return result
        before.restore(after)
        overwritten = _overwritten(before, after)
        if (may_not_run and overwritten) or not _settles(before, lambda: function(*args, **kwargs)):
            raise refusal(overwritten or _replaced_tracer(before, after) or before.difference(after))
        after.restore(before)
        return result

    return wrapper


def _replaced_tracer(before: Snapshot, after: Snapshot) -> str | None:
    """The name of one, since equal snapshots may hold different tracers."""
    pairs = zip(before.found, after.found, strict=False)
    return next((old.name for old, new in pairs if is_dead(old.value) and old.value is not new.value), None)


def _overwritten(before: Snapshot, after: Snapshot) -> str | None:
    """The name of a place whose value has been replaced by one that can be read outside the trace."""
    for key, old in before.places.items():
        new = after.places.get(key)
        if (
            new
            and old.value is not None
            and old.value is not ABSENT
            and new.value is not old.value
            and not is_dead(new.value)
        ):
            return old.name
    return None


def _are_alike(first: Snapshot, second: Snapshot) -> bool:
    """Whether two calls have left the same state, but for the tracers and variables that each has made."""
    if first.places.keys() != second.places.keys() or first.changed_without_places():
        return False
    pairs = ((found.value, second.places[key].value) for key, found in first.places.items())
    return all(is_same(a, b) or (type(a) is type(b) and _is_made(a) and _is_made(b)) for a, b in pairs)


def _is_made(value: object) -> bool:
    return is_dead(value) or isinstance(value, Variable) or (type(value) is tuple and any(map(_is_made, value)))


def _settles(start: Snapshot, function: Callable[[], Any]) -> bool:
    """Whether a second call does as the first did, and changes nothing further. It leaves the state at `start`."""
    states: list[Snapshot] = []

    def graph_of_call() -> Hashable:
        def call() -> list[Tensor]:
            with Scope() as scope:
                results = Tree(function()).tensors
            states.append(start.retaken())
            return [*results, *(x for variable, x in scope.written.items() if variable not in scope.made)]

        graph, captured = close_over(call, ())
        return fingerprint(graph), tuple(map(identity, captured))

    try:
        first = graph_of_call()
        for key, found in states[0].places.items():
            is_new = key not in start.places or start.places[key].value is not found.value
            # A value of the body itself would seem to be at hand in the next iteration.
            if found.place and is_new and is_dead(found.value) and found.value._trace is current_trace():
                found.place.set(Tensor(found.value.type))
        return graph_of_call() == first and _are_alike(*states)
    except TracingError:
        return False
    finally:
        start.restore(start.retaken())


def fingerprint(graph: Graph) -> int:
    """A hash of what a graph computes, whatever the order of its nodes and their origins. It lasts for this process."""
    hashes: dict[Value, int] = {value: hash((i, value.type)) for i, value in enumerate(graph.inputs)}
    effects = []
    for node in graph.nodes:
        attrs = tuple((name, _spelt(attr)) for name, attr in node.attrs.items() if name != "complaint")
        own = hash((node.op.name, tuple(hashes[value] for value in node.operands), attrs))
        hashes.update({value: hash((own, value.position)) for value in node.results})
        effects += [own] * (must_run(node) and node.op.name != "check")
    return hash((tuple(hashes[value] for value in graph.outputs), tuple(effects)))


def _spelt(attr: object) -> str:
    """As text, since symbols and functions are made anew in each trace, and `hash(-1) == hash(-2)`."""
    if isinstance(attr, Payload):
        return array_digest(attr.array)
    return "function" if callable(attr) else repr(map_attr(attr, lambda size: size, fingerprint))


def folded_fingerprint(graph: Graph, constants: Mapping[int, Array]) -> int:
    """That of the graph with those inputs frozen, and all that follows from constants computed."""
    return fingerprint(passes.simplify(graph, constants))
