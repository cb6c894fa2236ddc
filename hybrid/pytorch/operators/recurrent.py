"""Recurrent layers, as loops. PyTorch would write out every step."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

from hybrid.nn import functional as F
from hybrid.ops import cells
from hybrid.ops.shapes import cat, stack
from hybrid.pytorch.operators.registry import operators
from hybrid.tensors import Tensor

# From the input's and the hidden state's shares of the gates, and the states.
Cell: TypeAlias = Callable[..., Sequence[Tensor]]

_CELLS: dict[str, Cell] = {
    "lstm": lambda item, recalled, _, memory: cells.lstm_cell((item + recalled).chunk(4, 1), memory),
    "gru": lambda item, recalled, hidden: [cells.gru_cell(item.chunk(3, 1), recalled.chunk(3, 1), hidden)],
    "rnn_tanh": lambda item, recalled, _: [(item + recalled).tanh()],
    "rnn_relu": lambda item, recalled, _: [(item + recalled).relu()],
}


def _step(
    cell: Cell, weight: Tensor, bias: Tensor | None, projection: Sequence[Tensor], item: Tensor, *states: Tensor
) -> Sequence[Tensor]:
    hidden, *rest = cell(item, F.linear(states[0], weight, bias), *states)
    return [F.linear(hidden, *projection) if projection else hidden, *rest]


def _layers(
    cell: Cell,
    x: Tensor,
    given: Tensor | Sequence[Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> Sequence[Tensor]:
    starts, directions = [given] if isinstance(given, Tensor) else given, 1 + bidirectional
    x, count = x.transpose(0, 1) if batch_first else x, len(weights) // (layers * directions)
    ends = []
    for layer in range(layers):
        x, outputs = F.dropout(x, dropout, training) if layer else x, []
        for number in range(layer * directions, (layer + 1) * directions):
            entering, recurring, *rest = weights[number * count : (number + 1) * count]
            biases, projection = (rest[:2], rest[2:]) if has_biases else ([None, None], rest)
            step = partial(_step, cell, recurring, biases[1], projection)
            items = F.linear(x, entering, biases[0])
            hidden, last = cells.run_cell(step, [each[number] for each in starts], items, number % directions == 1)
            outputs.append(hidden)
            ends.append(last)
        x = cat(outputs, 2)
    return [x.transpose(0, 1) if batch_first else x, *map(stack, zip(*ends, strict=True))]


operators({f"{name}.input": partial(_layers, cell) for name, cell in _CELLS.items()})
