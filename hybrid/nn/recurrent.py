"""Recurrent layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from hybrid.autograd.recurrence import Cell, recur
from hybrid.core import casting
from hybrid.core.capture import active_trace
from hybrid.core.devices import DeviceLike
from hybrid.ir.base.dtypes import DType
from hybrid.ir.base.errors import ArgumentError, ShapeError
from hybrid.ir.base.types import require_at_least
from hybrid.nn import functional as F
from hybrid.nn import init
from hybrid.nn.module import Module
from hybrid.nn.parameter import Parameter
from hybrid.nn.utils.rnn import PackedSequence, padded, repacked
from hybrid.ops import cells
from hybrid.ops.creation import zeros
from hybrid.ops.shapes import cat, require_shape
from hybrid.tensors import Tensor


def _lstm_step(sums: Tensor, hidden: Tensor, memory: Tensor) -> Sequence[Tensor]:
    return cells.lstm_cell(sums.chunk(4, 1), memory)


def _gru_step(given: Tensor, recalled: Tensor, hidden: Tensor) -> Sequence[Tensor]:
    return [cells.gru_cell(given.chunk(3, 1), recalled.chunk(3, 1), hidden)]


_LSTM, _GRU = Cell(_lstm_step, merged=True), Cell(_gru_step, merged=False)
_PLAIN = {
    "tanh": Cell(lambda sums, hidden: [sums.tanh()], merged=True),
    "relu": Cell(lambda sums, hidden: [sums.relu()], merged=True),
}
_WEIGHTS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr")


def _along(
    cell: Cell, x: Tensor, weights: Sequence[Any], starts: Sequence[Tensor], active: Tensor | None, backward: bool
) -> Sequence[Tensor]:
    """One direction of one layer: its outputs, and then its last states."""
    if weights[-1] is not None or ((trace := active_trace.get()) and trace.inference):
        return _scanned(cell, x, weights, starts, active, backward)
    weights = weights[:-1]
    if casting.active.get() is not None:  # the loops keep the weights' type
        x, *starts = (each.to(weights[0].dtype) for each in (x, *starts))
    if not backward:
        return recur(cell, x, weights, starts, active)
    outputs, *last = recur(cell, x.flip(0), weights, starts, None if active is None else active.flip(0))
    return outputs.flip(0), *last


def _scanned(
    cell: Cell, x: Tensor, weights: Sequence[Any], starts: Sequence[Tensor], active: Tensor | None, backward: bool
) -> Sequence[Tensor]:
    """A loop in a graph for inference, where the weights are packed once. Elsewhere each step goes onto the tape."""
    weight_ih, weight_hh, bias_ih, bias_hh, projection = weights

    def step(item: Tensor, *states: Tensor) -> Sequence[Tensor]:
        recalled = F.linear(states[0], weight_hh, bias_hh)
        hidden, *rest = cell.step(item + recalled, *states) if cell.merged else cell.step(item, recalled, *states)
        return hidden if projection is None else F.linear(hidden, projection), *rest

    items = F.linear(x, weight_ih, bias_ih)
    outputs, last = cells.run_cell(step, [each[0] for each in starts], items, backward, active)
    return outputs, *(each.unsqueeze(0) for each in last)


def _directions(layer: RNNBase) -> tuple[str, ...]:
    return ("", "_reverse") if layer.bidirectional else ("",)


class RNNBase(Module):
    """Layers and directions around one cell."""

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
        device: DeviceLike = None,
        dtype: DType | None = None,
    ) -> None:
        if min(hidden_size, num_layers) < 1:
            raise ArgumentError(f"expected a positive hidden_size and num_layers, got {hidden_size} and {num_layers}")
        if proj_size and not (isinstance(self, LSTM) and 0 < proj_size < hidden_size):
            raise ArgumentError(f"proj_size: only an LSTM takes one, which is below its hidden_size; got {proj_size}")
        self.proj_size, output_size = proj_size, proj_size or hidden_size
        self.input_size, self.hidden_size, self.num_layers, self.bias = input_size, hidden_size, num_layers, bias
        self.batch_first, self.dropout, self.bidirectional = batch_first, dropout, bidirectional
        rows = hidden_size * (4 if isinstance(self, LSTM) else 3 if isinstance(self, GRU) else 1)
        for layer in range(num_layers):
            width = output_size * len(_directions(self)) if layer else input_size
            shapes: dict[str, tuple[int, ...]] = {"weight_ih": (rows, width), "weight_hh": (rows, output_size)}
            shapes |= {"bias_ih": (rows,), "bias_hh": (rows,)} if bias else {}
            shapes |= {"weight_hr": (proj_size, hidden_size)} if proj_size else {}
            for direction in _directions(self):
                for name, shape in shapes.items():
                    values = zeros(shape, device=device, dtype=dtype)
                    setattr(self, f"{name}_l{layer}{direction}", Parameter(values))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws the weights anew, as for a new layer."""
        init.reset_uniform(self.parameters(), self.hidden_size)

    def flatten_parameters(self) -> None:
        """Does nothing, since the weights need not lie side by side."""

    @property
    def all_weights(self) -> list[list[Tensor]]:
        """The weights and biases of each layer and direction."""
        ends = [f"_l{layer}{direction}" for layer in range(self.num_layers) for direction in _directions(self)]
        return [[getattr(self, name + end) for name in _WEIGHTS if hasattr(self, name + end)] for end in ends]


def _run(module: RNNBase, cell: Cell, parts: int, input: Any, given: Sequence[Tensor] | None) -> tuple[Any, Any]:
    """The cell has `parts` states."""
    if isinstance(input, PackedSequence):
        output, states = _layers(module, cell, parts, *padded(input), given)
        return repacked(output, input), states
    if input.ndim == 2:
        batched = given and [each.unsqueeze(1) for each in given]
        output, states = _layers(module, cell, parts, input.unsqueeze(1), None, batched)
        return output.squeeze(1), tuple(each.squeeze(1) for each in states)
    output, states = _layers(module, cell, parts, _turned(module, input), None, given)
    return _turned(module, output), states


def _turned(module: RNNBase, x: Tensor) -> Tensor:
    return x.transpose(0, 1) if module.batch_first and x.ndim == 3 else x


def _layers(
    module: RNNBase, cell: Cell, parts: int, x: Tensor, active: Tensor | None, given: Sequence[Tensor] | None
) -> tuple[Tensor, tuple[Tensor, ...]]:
    name, directions = type(module).__name__, _directions(module)
    if x.ndim != 3:
        raise ShapeError(f"{name}: expected 2 or 3 axes, got shape {list(x.shape)}")
    require_at_least(x._type.shape[0], 1, lambda: f"{name}: expected a sequence of 1 step or more")
    sizes = (module.proj_size or module.hidden_size, module.hidden_size)[:parts]
    shapes = [(module.num_layers * len(directions), x.shape[1], size) for size in sizes]
    for each, shape in zip(given or (), shapes, strict=False):
        require_shape("the hidden state", each, shape)
    starts = zip(*(each.split(1) for each in given or map(x.new_zeros, shapes)), strict=True)
    ends = []
    for layer in range(module.num_layers):
        x = F.dropout(x, module.dropout, module.training) if layer else x
        outputs = []
        for direction in directions:
            weights = [getattr(module, f"{each}_l{layer}{direction}", None) for each in _WEIGHTS]
            hidden, *last = _along(cell, x, weights, next(starts), active, bool(direction))
            outputs.append(hidden)
            ends.append(last)
        x = cat(outputs, 2)
    return x, tuple(map(cat, zip(*ends, strict=True)))


class RNN(RNNBase):
    """Elman's network. `nonlinearity` is "tanh" or "relu"."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        *args: Any,
        **options: Any,
    ) -> None:
        if nonlinearity not in _PLAIN:
            raise ArgumentError(f"nonlinearity: expected 'tanh' or 'relu', got {nonlinearity!r}")
        super().__init__(input_size, hidden_size, num_layers, *args, **options)
        self.nonlinearity = nonlinearity

    def forward(self, input: Tensor | PackedSequence, hx: Tensor | None = None) -> tuple[Any, Tensor]:
        """Each step's hidden state, and the last one of each layer and direction."""
        output, (last,) = _run(self, _PLAIN[self.nonlinearity], 1, input, None if hx is None else (hx,))
        return output, last


class LSTM(RNNBase):
    """Long short-term memory. With `proj_size`, each hidden state is projected to that size.

    It takes [length, batch, features], or the batch first with `batch_first`. It gives each step's output, and
    each layer's last hidden state and memory.

    >>> output, (hidden, memory) = nn.LSTM(4, 8)(hy.ones(5, 2, 4))
    >>> output.shape, hidden.shape
    ((5, 2, 8), (1, 2, 8))
    """

    def forward(self, input: Tensor | PackedSequence, hx: tuple[Tensor, Tensor] | None = None) -> tuple[Any, Any]:
        """Each step's hidden state, and the last hidden and cell states of each layer and direction."""
        if hx is not None and not (isinstance(hx, tuple | list) and len(hx) == 2):
            raise ArgumentError(f"LSTM: expected the state as a pair (h, c), got {type(hx).__name__}")
        return _run(self, _LSTM, 2, input, hx)


class GRU(RNNBase):
    """Gated recurrent units."""

    def forward(self, input: Tensor | PackedSequence, hx: Tensor | None = None) -> tuple[Any, Tensor]:
        """Each step's hidden state, and the last one of each layer and direction."""
        output, (last,) = _run(self, _GRU, 1, input, None if hx is None else (hx,))
        return output, last
