"""Recurrent layers."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from hybrid.core import fused
from hybrid.core.devices import DeviceLike
from hybrid.ir.base.dtypes import DType
from hybrid.ir.base.errors import ArgumentError, ShapeError
from hybrid.ir.base.types import require_at_least
from hybrid.nn import functional as F
from hybrid.nn import init
from hybrid.nn.module import Module, Parameter
from hybrid.ops import cells
from hybrid.ops.creation import zeros
from hybrid.ops.shapes import cat, require_shape, stack
from hybrid.tensors import Tensor


def _lstm_cell(weight: Tensor, bias: Tensor | None, item: Tensor, hidden: Tensor, memory: Tensor) -> Sequence[Tensor]:
    return cells.lstm_cell((item + F.linear(hidden, weight, bias)).chunk(4, 1), memory)


def _gru_cell(weight: Tensor, bias: Tensor | None, item: Tensor, hidden: Tensor) -> Sequence[Tensor]:
    return [cells.gru_cell(item.chunk(3, 1), F.linear(hidden, weight, bias).chunk(3, 1), hidden)]


_Cell: TypeAlias = Callable[..., Sequence[Tensor]]
_WORK = 16  # for each element of a step's input


@fused.fused(lambda position, rank: (0,) if position >= 3 else (), lambda *arguments: _WORK * arguments[3].numel())
def _joined_step(cell: _Cell, weight: Tensor, bias: Tensor | None, item: Tensor, states: Tensor) -> Tensor:
    return cat(cell(weight, bias, item, *states.split(weight.shape[1], 1)), 1)


def _along(
    cell: _Cell, weight: Tensor, bias: Tensor | None, starts: Sequence[Tensor], items: Tensor, backward: bool
) -> tuple[Tensor, Sequence[Tensor]]:
    """Large eager steps run as a program. Only one result of that has a gradient, so there the states are joined."""
    if not fused.pays_off(_WORK * items.shape[1] * items.shape[2]):
        return cells.run_cell(functools.partial(cell, weight, bias), starts, items, backward)
    size, joined = weight.shape[1], [cat(starts, 1)]
    states, (last,) = cells.run_cell(lambda *pair: [_joined_step(cell, weight, bias, *pair)], joined, items, backward)
    return states[..., :size], last.split(size, 1)


def _directions(layer: _Recurrent) -> tuple[str, ...]:
    return ("", "_reverse") if layer.bidirectional else ("",)


class _Recurrent(Module):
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
        *,
        device: DeviceLike = None,
        dtype: DType | None = None,
    ) -> None:
        if min(hidden_size, num_layers) < 1:
            raise ArgumentError(f"expected a positive hidden_size and num_layers, got {hidden_size} and {num_layers}")
        self.input_size, self.hidden_size, self.num_layers, self.bias = input_size, hidden_size, num_layers, bias
        self.batch_first, self.dropout, self.bidirectional = batch_first, dropout, bidirectional
        gates = 4 if isinstance(self, LSTM) else 3
        for layer in range(num_layers):
            width = hidden_size * len(_directions(self)) if layer else input_size
            columns: dict[str, tuple[int, ...]] = {"weight_ih": (width,), "weight_hh": (hidden_size,)}
            columns |= {"bias_ih": (), "bias_hh": ()} if bias else {}
            for direction in _directions(self):
                for name, rest in columns.items():
                    values = zeros(gates * hidden_size, *rest, device=device, dtype=dtype)
                    setattr(self, f"{name}_l{layer}{direction}", Parameter(values))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(self.hidden_size)
        for parameter in self.parameters():
            init.uniform_(parameter, -bound, bound)


def _run(
    module: _Recurrent, cell: _Cell, parts: int, input: Tensor, given: tuple[Tensor, ...] | None
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """The cell has `parts` states."""
    if input.ndim == 2:
        axis = 0 if module.batch_first else 1
        output, states = _run(
            module, cell, parts, input.unsqueeze(axis), given and tuple(each.unsqueeze(1) for each in given)
        )
        return output.squeeze(axis), tuple(each.squeeze(1) for each in states)
    if input.ndim != 3:
        raise ShapeError(f"{type(module).__name__}: expected 2 or 3 axes, got shape {list(input.shape)}")
    x = input.transpose(0, 1) if module.batch_first else input
    require_at_least(x._type.shape[0], 1, lambda: f"{type(module).__name__}: expected a sequence of 1 step or more")
    shape = (module.num_layers * len(_directions(module)), x.shape[1], module.hidden_size)
    for each in given or ():
        require_shape("the hidden state", each, shape)
    starts = zip(*(each.unbind() for each in given or [x.new_zeros(shape)] * parts), strict=True)
    ends = []
    for layer in range(module.num_layers):
        x = F.dropout(x, module.dropout, module.training) if layer else x
        outputs = []
        for direction in _directions(module):
            weight_ih, weight_hh, bias_ih, bias_hh = (
                getattr(module, f"{name}_l{layer}{direction}", None)
                for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
            )
            assert weight_ih is not None and weight_hh is not None
            items = F.linear(x, weight_ih, bias_ih)
            hidden, last = _along(cell, weight_hh, bias_hh, next(starts), items, bool(direction))
            outputs.append(hidden)
            ends.append(last)
        x = cat(outputs, 2)
    return x.transpose(0, 1) if module.batch_first else x, tuple(map(stack, zip(*ends, strict=True)))


class LSTM(_Recurrent):
    def forward(self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Any]:
        """Each step's hidden state, and the last hidden and cell states of each layer and direction."""
        if hx is not None and not (isinstance(hx, tuple | list) and len(hx) == 2):
            raise ArgumentError(f"LSTM: expected the state as a pair (h, c), got {type(hx).__name__}")
        return _run(self, _lstm_cell, 2, input, hx)


class GRU(_Recurrent):
    def forward(self, input: Tensor, hx: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Each step's hidden state, and the last one of each layer and direction."""
        output, (last,) = _run(self, _gru_cell, 1, input, None if hx is None else (hx,))
        return output, last
