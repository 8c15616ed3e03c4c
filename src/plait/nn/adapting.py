"""Fine-tuning by low-rank adapters."""

from collections.abc import Iterator
from numbers import Integral

from plait import ops
from plait.errors import ArgumentError, DTypeError
from plait.ir import dtypes
from plait.model.adapters import Adapter
from plait.model.model import Model
from plait.nn import init
from plait.nn.arguments import number
from plait.nn.dense import Linear
from plait.state.module import Module, held, matching, set_frozen
from plait.state.variable import Variable


def lora(module: Module, *patterns: str, rank: int = 8, alpha: float | None = None) -> Module:
    """Freezes the matching matrices of Linear layers and loaded models, and gives each an adapter to train instead.

    Patterns are as for `Module.freeze`. An adapter adds `alpha / rank * B @ A`, where `alpha` defaults to `rank`.
    `B` starts as zeros, so the results are at first unchanged. Returns the module, which is changed in place.

    Other parameters stay as they are, so freeze first. Products in a loaded model's branches and loops get no adapter,
    and a pattern that matches no matrix is an error. The new parameters are named like `head.lora.A`, of [rank,
    inputs], and `head.lora.B`, of [outputs, rank]. They are float32 beside a 16-bit matrix, whose full gradient is
    never formed.
    """
    _require_module("lora", module)
    if not patterns or not isinstance(rank, Integral) or rank < 1:
        raise ArgumentError(f"lora needs a pattern, and a rank of at least 1, but got {patterns} and {rank!r}.")
    matches = {pattern: matching(module, [pattern]) for pattern in patterns}
    wanted = set[Variable]().union(*matches.values())
    layouts = {owner: _matrices(owner) for owner in _owners(module) if wanted & set(owner.variables().values())}
    chosen = {x: transposed for own in layouts.values() for x, transposed in own.items() if x in wanted}
    for pattern, found in matches.items():
        if not found & chosen.keys():
            raise ArgumentError(
                f"the pattern {pattern!r} matches no matrix of a Linear or of a loaded model's products,\n"
                "  apart from any that have an adapter already."
            )
    scale = 1.0 if alpha is None else number("alpha", alpha) / rank
    adapters = {matrix: _adapter(matrix, rank, scale, transposed) for matrix, transposed in chosen.items()}
    for owner, own in layouts.items():
        if new := {matrix: adapters[matrix] for matrix in own if matrix in adapters}:
            owner._adapt({**owner._adapters, **new})
    set_frozen(module, chosen.keys(), frozen=True)
    return module


def merge_lora(module: Module) -> Module:
    """Adds each adapter into its matrix, and removes it. The matrices stay frozen.

    A `Linear` that is tied to an `Embedding` cannot be merged. Saving a loaded model merges its adapters in the file.
    """
    _require_module("merge_lora", module)
    owners = [owner for owner in _owners(module) if owner._adapters]
    if not owners:
        raise ArgumentError(f"the {type(module).__name__} has no adapter to merge.")
    adapters = {matrix: adapter for owner in owners for matrix, adapter in owner._adapters.items()}
    for name, inner in module.modules().items():
        if inner not in owners and any(isinstance(x, Variable) and x in adapters for _, x in held(inner)):
            raise ArgumentError(f"{name!r} shares an adapted matrix but not its adapter, so merging would change it.")
    for matrix, adapter in adapters.items():
        matrix.value = ops.constant(adapter.merged(matrix).compute())
        # A model that was traced earlier still has the adapter, and must not add it a second time.
        adapter.B.value = init.zeros(adapter.B.shape, dtype=adapter.B.dtype)
    for owner in owners:
        owner._adapt({})
    return module


def _require_module(operation: str, given: object) -> None:
    if not isinstance(given, Module):
        raise DTypeError(f"{operation} needs a module first, but got a {type(given).__name__}.")


def _owners(module: Module) -> Iterator[Linear | Model]:
    return (inner for inner in module.modules().values() if isinstance(inner, Linear | Model))


def _matrices(owner: Linear | Model) -> dict[Variable, bool]:
    """Those that could take an adapter, each with whether its layout is [inputs, outputs]."""
    found: dict[Variable, bool] = {owner.weight: False} if isinstance(owner, Linear) else owner._matrices()
    return {matrix: transposed for matrix, transposed in found.items() if matrix not in owner._adapters}


def _adapter(matrix: Variable, rank: int, scale: float, transposed: bool) -> Adapter:
    outputs, inputs = map(int, matrix.shape[::-1] if transposed else matrix.shape)
    dtype = dtypes.working(matrix.dtype)  # 16 bits would round small steps away.
    a, b = init.by_fan((rank, inputs), inputs, dtype), init.zeros((outputs, rank), dtype=dtype)
    return Adapter(a, b, scale, transposed)
