"""`plait.jit`: finds or makes native code for each call of a function."""

from __future__ import annotations

import functools
import logging
from collections import deque
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from plait.api.annotations import checked
from plait.api.calls import Call
from plait.api.devices import Compiler, Host, device_named
from plait.api.model import Model
from plait.api.snapshots import Snapshots
from plait.api.specialization import Specialization, specialize
from plait.api.trees import with_tensors
from plait.errors import ShapeError
from plait.ir import dtypes
from plait.ops import Tensor
from plait.ops.tracing import current_trace
from plait.settings import require_functions
from plait.state.module import Module
from plait.state.variable import epoch

MOST_SPECIALIZATIONS = 32
_MOST_REMEMBERED_CALLS = 256
# NumPy's flags for "contiguous" and "aligned".
_READY = 0x101
_log = logging.getLogger("plait.jit")


def jit(
    function: Callable[..., Any],
    *,
    threads: int | None = None,
    winograd: bool = True,
    dynamic: bool = False,
    device: str = "cpu",
) -> Callable[..., Any]:
    """`function` as native code, compiled on the first call. Inside another transform it is simply called.

    It takes and returns nested containers of tensors, arrays and numbers. A size or a Python number that
    changes between calls becomes a variable of the code, unless the function needs its value to trace.
    With `dynamic`, every size is one from the first call.
    Any other argument is compiled in. `threads`, `winograd` and `device` are as for `Model.compile`.
    """
    require_functions("jit", function)
    owner = getattr(function, "__self__", function)
    if isinstance(owner, Module) and not isinstance(owner, Model):
        return _watching(owner, function, threads=threads, winograd=winograd, dynamic=dynamic, device=device)
    place = device_named(device)
    cache = _Cache(function, place, functools.partial(place.compiler, threads, winograd=winograd), dynamic)
    remembered, snapshots = cache.remembered, Snapshots()

    @functools.wraps(function, updated=())
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if current_trace() is not None:
            return checked(function)(*with_tensors(args), **with_tensors(kwargs))
        # The common call, with arrays alone by position, is recognised without looking into containers.
        key: list[Any] = []
        arrays = []
        for x in args:
            array = x._array if type(x) is Tensor else x
            if type(array) is not np.ndarray or array.flags.num & _READY != _READY:
                break
            key += array.shape, array.dtype
            arrays.append(array)
        else:
            if not kwargs:
                # Comparing with the last call is quicker still than hashing.
                last_key, found = cache.last
                if last_key != key:
                    cache.last = _, found = key, remembered.get(tuple(key))
                if found and found[0].epoch == epoch[0]:
                    try:
                        return found[0].run(found[1], arrays)
                    except ShapeError:
                        pass
                # Arrays that have to be converted must not come this way again.
                is_native = all(array.dtype in dtypes.NATIVE for array in arrays)
                return cache.call(Call(args, kwargs, place, snapshots), tuple(key) if is_native else None)
        return cache.call(Call(args, kwargs, place, snapshots), None)

    return wrapper


def _watching(module: Module, function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Makes a module an argument of its own method, so that a change of its settings is seen."""

    def method(_: Module, /, *args: Any, **kwargs: Any) -> Any:
        return checked(function)(*args, **kwargs)

    method.__qualname__ = getattr(function, "__qualname__", type(module).__name__)
    compiled = jit(method, **options)
    return functools.wraps(function, updated=())(lambda *args, **kwargs: compiled(module, *args, **kwargs))


class _Cache:
    def __init__(
        self, function: Callable[..., Any], device: Host, compiler: Callable[[], Compiler], dynamic: bool
    ) -> None:
        self._function, self._device, self._compiler, self._dynamic = function, device, compiler, dynamic
        self._name = getattr(function, "__qualname__", type(function).__name__)
        self._specializations: deque[Specialization] = deque(maxlen=MOST_SPECIALIZATIONS)
        self.remembered: dict[Hashable, tuple[Specialization, Any]] = {}
        self.last: tuple[object, tuple[Specialization, Any] | None] = (None, None)

    def call(self, call: Call, short_key: Hashable | None) -> Any:
        self.last = (None, None)
        key = (call.family, *(array.shape for array in call.arrays)) if short_key is None else short_key
        found = self.remembered.get(key)
        if found is None or not found[0].serves(call, same_sizes=True):
            # Fixed sizes first, then the oldest, so that a later compilation never changes how a call rounds.
            oldest_first = reversed(self._specializations.copy())
            candidates = sorted(oldest_first, key=lambda special: special.is_symbolic)
            special = next((s for s in candidates if s.serves(call)), None) or self._specialize(call)
            found = special, special.prepare(call)
        try:
            result = found[0].run(found[1], found[0].inputs(call))
        except ShapeError:
            if not found[0].is_symbolic or found[0].reports:
                raise
            # A check inside a branch or loop has failed. With sizes as numbers, Python's rules decide.
            special = self._specialize(call, exact=True)
            found = special, special.prepare(call)
            result = special.run(found[1], special.inputs(call))
        if len(self.remembered) >= _MOST_REMEMBERED_CALLS:
            self.remembered.clear()
        if not found[0].provisional:
            self.remembered[key] = found
        return result

    def _specialize(self, call: Call, *, exact: bool = False) -> Specialization:
        earlier = self._specializations.copy()
        relatives = [special for special in earlier if special.call.family == call.family]
        if _log.isEnabledFor(logging.DEBUG):
            nearest = next(iter(relatives or earlier), None)
            _log.debug("tracing %s: %s", self._name, nearest.why_not(call) if nearest else "it is the first call")
        function = checked(self._function)
        special = specialize(
            function, call, relatives, earlier, self._device, self._compiler(), exact=exact, dynamic=self._dynamic
        )
        if len(earlier) == MOST_SPECIALIZATIONS:
            self.remembered.clear()
        self._specializations.appendleft(special)
        return special
