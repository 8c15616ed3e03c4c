"""A model's own functions, and the bound on what inlining them may cost."""

from collections.abc import Iterable

import onnx

from plait.errors import UnsupportedError
from plait.formats.onnx.parsing import MOST_NESTING, text, too_deep
from plait.formats.onnx.scopes import FunctionKey, domain_of

#: Functions that each call the next twice would otherwise turn a tiny file into billions of nodes.
_MOST_INLINED = 200_000


class Functions:
    def __init__(self, protos: Iterable[onnx.FunctionProto]) -> None:
        self._protos = {(domain_of(f.domain), text(f.name), f.overload): f for f in protos}
        self._sizes: dict[FunctionKey, int] = {}
        self._inlined = 0

    def find(self, key: FunctionKey) -> onnx.FunctionProto | None:
        """The function, if the model has it. One that is too large is refused before any of it is read."""
        if key in self._protos:
            _require_affordable(self._size(key, 0))
        return self._protos.get(key)

    def count_inlined_node(self) -> None:
        self._inlined += 1
        _require_affordable(self._inlined)

    def _size(self, key: FunctionKey, depth: int) -> int:
        if key in self._protos and key not in self._sizes:
            if depth > MOST_NESTING:
                raise too_deep()
            # A recursive call counts as nothing here, and is refused when it is inlined.
            self._sizes[key] = size = 0
            pending = list(self._protos[key].node)
            while pending:
                node = pending.pop()
                pending.extend(inner for item in node.attribute for inner in item.g.node)
                size += 1 + self._size((domain_of(node.domain), text(node.op_type), node.overload), depth + 1)
            self._sizes[key] = size
        return self._sizes.get(key, 0)


def _require_affordable(nodes: int) -> None:
    if nodes > _MOST_INLINED:
        raise UnsupportedError(f"the model's functions expand to more than {_MOST_INLINED:,} nodes.")
