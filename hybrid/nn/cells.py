"""Recurrent layers of a single step."""

from __future__ import annotations

from collections.abc import Sequence

from hybrid.core.devices import DeviceLike
from hybrid.ir.base.dtypes import DType
from hybrid.ir.base.errors import ArgumentError, ShapeError
from hybrid.nn import functional as F
from hybrid.nn import init
from hybrid.nn.module import Module
from hybrid.nn.parameter import Parameter
from hybrid.ops import cells
from hybrid.ops.creation import zeros
from hybrid.ops.shapes import require_shape
from hybrid.tensors import Tensor


class RNNCellBase(Module):
    """The weights of a cell with `num_chunks` gates."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool,
        num_chunks: int,
        device: DeviceLike = None,
        dtype: DType | None = None,
    ) -> None:
        self.input_size, self.hidden_size, self.bias = input_size, hidden_size, bias
        columns = {"weight_ih": [input_size], "weight_hh": [hidden_size], "bias_ih": [], "bias_hh": []}
        for name, rest in columns.items():
            values = zeros(num_chunks * hidden_size, *rest, device=device, dtype=dtype)
            self.register_parameter(name, Parameter(values) if rest or bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws the weights anew, as for a new layer."""
        init.reset_uniform(self.parameters(), self.hidden_size)


def _state(cell: RNNCellBase, input: Tensor, given: Tensor | None) -> Tensor:
    if input.ndim not in (1, 2):
        raise ShapeError(f"{type(cell).__name__}: expected 1 or 2 axes, got shape {list(input.shape)}")
    shape = (*input.shape[:-1], cell.hidden_size)
    state = input.new_zeros(shape) if given is None else given
    require_shape("the hidden state", state, shape)
    return state


def _shares(cell: RNNCellBase, input: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
    return F.linear(input, cell.weight_ih, cell.bias_ih), F.linear(hidden, cell.weight_hh, cell.bias_hh)


class RNNCell(RNNCellBase):
    """One step of an Elman network."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        device: DeviceLike = None,
        dtype: DType | None = None,
    ) -> None:
        if nonlinearity not in ("tanh", "relu"):
            raise ArgumentError(f"nonlinearity: expected 'tanh' or 'relu', got {nonlinearity!r}")
        super().__init__(input_size, hidden_size, bias, 1, device, dtype)
        self.nonlinearity = nonlinearity

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        given, recalled = _shares(self, input, _state(self, input, hx))
        return (given + recalled).tanh() if self.nonlinearity == "tanh" else (given + recalled).relu()


class LSTMCell(RNNCellBase):
    """One step of an LSTM. It takes and gives the pair of the hidden state and the memory.

    >>> hidden, memory = nn.LSTMCell(4, 8)(hy.ones(2, 4))
    >>> hidden.shape
    (2, 8)
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: DeviceLike = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias, 4, device, dtype)

    def forward(self, input: Tensor, hx: Sequence[Tensor] | None = None) -> tuple[Tensor, Tensor]:
        if hx is not None and not (isinstance(hx, tuple | list) and len(hx) == 2):
            raise ArgumentError(f"LSTMCell: expected the state as a pair (h, c), got {type(hx).__name__}")
        hidden, memory = (_state(self, input, each) for each in hx or (None, None))
        given, recalled = _shares(self, input, hidden)
        return cells.lstm_cell((given + recalled).chunk(4, -1), memory)


class GRUCell(RNNCellBase):
    """One step of a GRU."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: DeviceLike = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias, 3, device, dtype)

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        hidden = _state(self, input, hx)
        given, recalled = _shares(self, input, hidden)
        return cells.gru_cell(given.chunk(3, -1), recalled.chunk(3, -1), hidden)
