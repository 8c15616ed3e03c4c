"""Recurrent layers. All the steps' inputs are projected by one product, and only the state's is left in the loop."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

from plait import ops
from plait.api.control import scan
from plait.array.arguments import require_choice
from plait.errors import ArgumentError
from plait.ir import dtypes
from plait.layers.recurrent import Activations, LstmGates, gru_cell, lstm_cell
from plait.nn import init
from plait.nn.arguments import probability, strict
from plait.nn.dense import linear
from plait.nn.dropping import dropout as drop
from plait.ops import Tensor
from plait.ops.sources import TensorLike
from plait.settings import count
from plait.state.module import Module
from plait.state.variable import Parameter

#: The hidden state, and for an LSTM the cell's too.
_State = tuple[Tensor, ...]


class _Weights(NamedTuple):
    """Those of one layer in one direction, under PyTorch's names."""

    weight_ih: Parameter
    weight_hh: Parameter
    bias_ih: Parameter | None
    bias_hh: Parameter | None
    weight_hr: Parameter | None


class _Recurrent(Module):
    _gates: ClassVar[int]
    proj_size = 0

    @strict
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        dtype: Any = None,
    ) -> None:
        self.input_size = count("input_size", input_size, least=0)
        self.hidden_size, self.num_layers = count("hidden_size", hidden_size), count("num_layers", num_layers)
        self.batch_first, self.dropout = batch_first, probability("dropout", dropout)
        self.bidirectional = bool(bidirectional)
        rows, width = self._gates * hidden_size, self._widths[0]
        for layer in range(num_layers):
            inputs = width * (1 + self.bidirectional) if layer else input_size
            biases, projection = rows if bias else None, (width, hidden_size) if self.proj_size else None
            shapes = dict(
                zip(_Weights._fields, [(rows, inputs), (rows, width), biases, biases, projection], strict=True)
            )
            for suffix in self._suffixes(layer):
                for name, shape in shapes.items():
                    setattr(self, name + suffix, shape and Parameter(init.by_fan(shape, hidden_size, dtype)))

    @property
    def _widths(self) -> tuple[int, ...]:
        """The size of each part of the state."""
        return (self.hidden_size,)

    def _suffixes(self, layer: int) -> list[str]:
        return [f"_l{layer}", f"_l{layer}_reverse"][: 1 + self.bidirectional]

    def _step(self, projected: Tensor, state: _State, weights: _Weights) -> _State:
        raise NotImplementedError

    def forward(self, input: TensorLike, hx: Any = None) -> tuple[Tensor, Any]:
        """From [steps, batch, input_size] and the first state, to the last layer's outputs and the last state.

        A state is [num_layers * directions, batch, size], and zeros by default. The batch may be left out.
        """
        x = ops.asarray(input)
        if x.ndim not in (2, 3):
            raise ops.complain(type(self).__name__, "an input of rank 2 or 3", x.type)
        swaps = self.batch_first and x.ndim == 3
        x = ops.moveaxis(x, 0, 1) if swaps else x
        first, last = self._first_state(x, hx), list[_State]()
        for layer in range(self.num_layers):
            x, outputs = drop(x, self.dropout, self.training) if layer else x, []
            for backwards, suffix in enumerate(self._suffixes(layer)):
                state, ys = self._run(x, tuple(part[len(last)] for part in first), suffix, bool(backwards))
                last.append(state)
                outputs.append(ys)
            x = ops.concat(outputs, -1)
        parts = tuple(map(ops.stack, zip(*last, strict=True)))
        return ops.moveaxis(x, 0, 1) if swaps else x, parts if len(parts) > 1 else parts[0]

    def _run(self, x: Tensor, first: _State, suffix: str, backwards: bool) -> tuple[_State, Tensor]:
        weights = _Weights(*(getattr(self, name + suffix) for name in _Weights._fields))

        def iteration(state: _State, projected: Tensor) -> tuple[_State, Tensor]:
            state = self._step(projected, state, weights)
            return state, state[0]

        return scan(iteration, first, linear(x, weights.weight_ih, weights.bias_ih), reverse=backwards)

    def _first_state(self, x: Tensor, given: Any) -> Sequence[Tensor]:
        dtype = dtypes.promote(x.dtype, vars(self)["weight_ih_l0"].dtype)
        shapes = [(self.num_layers * (1 + self.bidirectional), *x.type.shape[1:-1], width) for width in self._widths]
        if given is None:
            return [ops.full(shape, 0, dtype) for shape in shapes]
        has_parts = isinstance(given, tuple) or (isinstance(given, list) and len(shapes) > 1)
        parts = [ops.asarray(part, dtype) for part in (given if has_parts else [given])]
        need = f"a state of {' and '.join(str(list(shape)) for shape in shapes)}"
        complaint = ops.Complaint(type(self).__name__, need, tuple(part.type for part in parts) or ("nothing",))
        if len(parts) != len(shapes):
            raise complaint.error()
        return [ops.conform(part, shape, complaint) for part, shape in zip(parts, shapes, strict=True)]

    def _split(self, gates: Tensor) -> list[Tensor]:
        return [gates[..., i * self.hidden_size : (i + 1) * self.hidden_size] for i in range(self._gates)]


class RNN(_Recurrent):
    """Elman's network, whose `nonlinearity` is "tanh" or "relu"."""

    _gates = 1

    @strict
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        dtype: Any = None,
    ) -> None:
        require_choice("RNN", "nonlinearity", nonlinearity, ("tanh", "relu"))
        super().__init__(input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional, dtype=dtype)
        self.nonlinearity = nonlinearity

    def _step(self, projected: Tensor, state: _State, weights: _Weights) -> _State:
        total = projected + linear(state[0], weights.weight_hh, weights.bias_hh)
        return (ops.tanh(total) if self.nonlinearity == "tanh" else ops.relu(total),)


class GRU(_Recurrent):
    """Gated recurrent units. The weights' rows are those of the reset gate, the update gate and the candidate."""

    _gates = 3

    def _step(self, projected: Tensor, state: _State, weights: _Weights) -> _State:
        (h,), new = state, self._split(projected)
        old = self._split(linear(h, weights.weight_hh, weights.bias_hh))
        return (gru_cell(new, old, lambda reset: reset * old[2], h, Activations()),)


class LSTM(_Recurrent):
    """Long short-term memory, whose state is a pair (h, c). With `proj_size`, h is projected to that size.

    The weights' rows are those of the input gate, the forget gate, the cell gate and the output gate.
    """

    _gates = 4

    @strict
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        *,
        dtype: Any = None,
    ) -> None:
        if count("proj_size", proj_size, least=0) >= count("hidden_size", hidden_size):
            raise ops.complain("LSTM", "a proj_size below hidden_size", proj_size, kind=ArgumentError)
        self.proj_size = proj_size
        super().__init__(input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional, dtype=dtype)

    @property
    def _widths(self) -> tuple[int, ...]:
        return self.proj_size or self.hidden_size, self.hidden_size

    def _step(self, projected: Tensor, state: _State, weights: _Weights) -> _State:
        h, c = state
        gates = projected + linear(h, weights.weight_hh, weights.bias_hh)
        h, c = lstm_cell(LstmGates(*self._split(gates)), c, Activations())
        return h if weights.weight_hr is None else linear(h, weights.weight_hr), c
