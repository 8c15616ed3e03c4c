"""RNN, GRU and LSTM. The inputs of all steps are projected at once, before the loop."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from plait import ops
from plait.formats.source.arguments import checked_lengths, chosen, require_length, require_rank
from plait.formats.source.converters import CONVERTERS, converts
from plait.layers.recurrent import Activation, Activations, LstmGates, gru_cell, lstm_cell
from plait.ops import Complaint, Tensor
from plait.ops.loops import Tensors

# Each activation with the parameters that it takes. All but two are operators too.
_PARAMETERS = {
    **dict.fromkeys(("Relu", "Tanh", "Sigmoid", "Softsign", "Softplus"), ()),
    **dict.fromkeys(("LeakyRelu", "ThresholdedRelu", "Elu"), ("alpha",)),
    **dict.fromkeys(("HardSigmoid", "Affine", "ScaledTanh"), ("alpha", "beta")),
}


def _affine(x: Tensor, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
    return alpha * x + beta


def _scaled_tanh(x: Tensor, alpha: float = 1.0, beta: float = 1.0) -> Tensor:
    return alpha * ops.tanh(beta * x)


def _activation(operation: str, name: str, values: dict[str, Iterator[float]]) -> Activation:
    """Takes the parameters that it needs from `values`, as long as they last."""
    name = next((known for known in _PARAMETERS if known.lower() == name.lower()), name)
    keys = _PARAMETERS[chosen(operation, "each activation", name, _PARAMETERS)]
    function: Any = {"Affine": _affine, "ScaledTanh": _scaled_tanh}.get(name) or CONVERTERS["", name][1]
    return partial(function, **{key: value for key in keys if (value := next(values[key], None)) is not None})


class _Cell(NamedTuple):
    """What one direction needs in each step."""

    #: [hidden, gates * hidden].
    recurrence: Tensor
    #: The biases of the input and of the recurrence.
    biases: Tensors
    peepholes: Tensors
    activations: Activations


def _clipping(functions: Sequence[Activation], limit: float | None) -> Activations:
    """The limit holds for what goes into a gate or a candidate, and not for the cell state."""

    def clipped(function: Activation) -> Activation:
        return function if limit is None else lambda x: function(ops.clip(x, -limit, limit))

    return Activations(*map(clipped, functions[:2]), *functions[2:])


def _gates(x: Tensor, count: int) -> list[Tensor]:
    return ops.split(x, [x.shape[-1] // count] * count, -1)


def _rnn_step(cell: _Cell, x: Tensor, state: Tensors, variant: int) -> Tensors:
    return [cell.activations.gate(x + state[0] @ cell.recurrence + cell.biases[1])]


def _gru_step(cell: _Cell, x: Tensor, state: Tensors, linear_before_reset: int) -> Tensors:
    (h,) = state
    (xz, xr, xh), (rz, rr, rh), (bz, br, bh) = (_gates(t, 3) for t in (x, cell.recurrence, cell.biases[1]))

    def after_reset(reset: Tensor) -> Tensor:
        return reset * (h @ rh + bh) if linear_before_reset else (reset * h) @ rh + bh

    return [gru_cell([xr, xz, xh], [h @ rr + br, h @ rz + bz], after_reset, h, cell.activations)]


def _lstm_step(cell: _Cell, x: Tensor, state: Tensors, input_forget: int) -> Tensors:
    h, c = state
    input, output, forget, candidate = _gates(x + h @ cell.recurrence + cell.biases[1], 4)
    if cell.peepholes:
        input, forget = input + cell.peepholes[0] * c, forget + cell.peepholes[2] * c
    gates = LstmGates(input, None if input_forget else forget, candidate, output)
    return lstm_cell(gates, c, cell.activations, cell.peepholes[1] if cell.peepholes else None)


class _Kind(NamedTuple):
    name: str
    gates: int
    states: int
    activations: tuple[str, ...]
    step: Callable[[_Cell, Tensor, Tensors, int], Tensors]


def _run(
    kind: _Kind, cell: _Cell, variant: int, projected: Tensor, first: Tensors, lengths: Tensor | None, reverse: bool
) -> Tensors:
    def step(state: Tensors, row: Tensors) -> tuple[Tensors, Tensors]:
        new = kind.step(cell, row[0], state, variant)
        if lengths is None:
            return new, new[:1]
        live = (row[1] < lengths)[:, None]
        return [ops.where(live, a, b) for a, b in zip(new, state, strict=True)], [ops.where(live, new[0], 0)]

    steps = projected.shape[0]
    last, (every,) = ops.scan(step, first, [projected, ops.iota(steps)], steps, reverse=reverse)
    return [every, *last]


def layer(
    kind: _Kind,
    x: Tensor,
    weights: Tensor,
    recurrence: Tensor,
    biases: Tensor | None = None,
    lengths: Tensor | None = None,
    first_h: Tensor | None = None,
    first_c: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
    output_sequence: int = 0,
) -> Tensors:
    """The schemas give `input_forget` to LSTM alone, and `linear_before_reset` to GRU alone.

    `output_sequence` only says whether the first output may be left out.
    """
    name, dtype, each = kind.name, x.dtype, len(kind.activations)
    ways = 2 if chosen(name, "direction", direction, ("forward", "reverse", "bidirectional")) == "bidirectional" else 1
    require_rank(name, x, 3, 3)
    require_rank(name, recurrence, 3, 3)
    x = ops.widened(ops.moveaxis(x, 0, 1) if layout else x)
    batch, hidden = x.shape[1], recurrence.shape[2] if hidden_size is None else hidden_size

    def by_way(what: str, given: Tensor | None, *shape: Any) -> Tensor:
        if given is None:
            return ops.full((ways, *shape), 0, x.dtype)
        complaint = Complaint(name, f"{what} to match the other inputs", (given.type, (ways, *shape)))
        return ops.conform(given, (ways, *shape), complaint).astype(x.dtype)

    width = kind.gates * hidden
    weights, recurrence = by_way("W", weights, width, x.shape[2]), by_way("R", recurrence, width, hidden)
    biases = by_way("B", biases, 2 * width)
    given = (ops.moveaxis(s, 0, 1) if layout and s is not None else s for s in (first_h, first_c)[: kind.states])
    firsts = [by_way("the initial state", state, batch, hidden) for state in given]
    if lengths is not None:
        lengths = checked_lengths(name, "sequence_lens", ops.reshape(lengths, (batch,)), x.shape[0])
    # The default in RNN's schema names two activations, even for one direction.
    names = (activations[:ways] if each == 1 else activations) or kind.activations * ways
    require_length(name, "activations", names, each * ways)
    values = {"alpha": iter(activation_alpha), "beta": iter(activation_beta)}
    functions = [_activation(name, activation, values) for activation in names]

    results = []
    for way in range(ways):
        holes = () if peepholes is None else _gates(by_way("P", peepholes, 3 * hidden)[way], 3)
        own = _clipping(functions[way * each :][:each], clip)
        cell = _Cell(recurrence[way].mT, _gates(biases[way], 2), holes, own)
        projected, first = x @ weights[way].mT + cell.biases[0], [state[way] for state in firsts]
        backwards = way == 1 or direction == "reverse"
        results.append(_run(kind, cell, input_forget or linear_before_reset, projected, first, lengths, backwards))
    stacked = (ops.stack(parts, -3).astype(dtype) for parts in zip(*results, strict=True))
    return [ops.moveaxis(y, -2, 0) if layout else y for y in stacked]


LSTM = _Kind("LSTM", 4, 2, ("Sigmoid", "Tanh", "Tanh"), _lstm_step)
for _kind in (_Kind("RNN", 1, 1, ("Tanh",), _rnn_step), _Kind("GRU", 3, 1, ("Sigmoid", "Tanh"), _gru_step), LSTM):
    converts(_kind.name)(partial(layer, _kind))
