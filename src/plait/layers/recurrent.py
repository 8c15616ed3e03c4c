"""One step of an LSTM and of a GRU. Formats order and project the gates in their own ways, and hand them over apart."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from plait import ops
from plait.ops import Tensor

Activation: TypeAlias = Callable[[Tensor], Tensor]


class Activations(NamedTuple):
    gate: Activation = ops.sigmoid
    candidate: Activation = ops.tanh
    #: Of an LSTM's cell state, on its way out.
    output: Activation = ops.tanh


class LstmGates(NamedTuple):
    input: Tensor
    #: None couples it to the input gate.
    forget: Tensor | None
    cell: Tensor
    output: Tensor


def lstm_cell(
    gates: LstmGates, c: Tensor, activations: Activations, output_peephole: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The next hidden state and cell state, from the gates before their activations."""
    forget = 1 - activations.gate(gates.input) if gates.forget is None else activations.gate(gates.forget)
    c = forget * c + activations.gate(gates.input) * activations.candidate(gates.cell)
    output = gates.output if output_peephole is None else gates.output + output_peephole * c
    return activations.gate(output) * activations.output(c), c


def gru_cell(
    from_input: list[Tensor], from_state: list[Tensor], after_reset: Activation, h: Tensor, activations: Activations
) -> Tensor:
    """The next state. The lists hold the terms of the reset gate, the update gate and, for the input, the candidate.

    `after_reset` gives the state's term of the candidate from the reset gate.
    """
    reset, update = (activations.gate(from_input[i] + from_state[i]) for i in range(2))
    candidate = activations.candidate(from_input[2] + after_reset(reset))
    return candidate + update * (h - candidate)
