"""Recurrent cells, and their run along a sequence.

Callers do the products, since each library orders the gates' weights its own way.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from hybrid.ops.control import scan
from hybrid.ops.pointwise import where
from hybrid.ops.shapes import reversed_along
from hybrid.ops.transcendental import sigmoid, tanh

if TYPE_CHECKING:
    from hybrid.tensors import Tensor

Activation: TypeAlias = "Callable[[Tensor], Tensor]"


class Activations(NamedTuple):
    gate: Activation = sigmoid
    candidate: Activation = tanh
    output: Activation = tanh


USUAL = Activations()


def lstm_cell(
    sums: Sequence[Tensor],
    memory: Tensor,
    functions: Activations = USUAL,
    peepholes: Sequence[Tensor] = (),
    coupled: bool = False,
) -> tuple[Tensor, Tensor]:
    """The next hidden state and memory, from the sums of the input, forget, candidate and output gates.

    Through `peepholes` the input, forget and output gates see the memory. A `coupled` cell forgets as it admits.
    """

    def gate(total: Tensor, peephole: int) -> Tensor:
        return functions.gate(total + peepholes[peephole] * memory if peepholes else total)

    admitting, keeping, candidate, emitting = sums
    admit = gate(admitting, 0)
    memory = (1 - admit if coupled else gate(keeping, 1)) * memory + admit * functions.candidate(candidate)
    return gate(emitting, 2) * functions.output(memory), memory


def gru_cell(
    given: Sequence[Tensor],
    recalled: Sequence[Tensor],
    hidden: Tensor,
    functions: Activations = USUAL,
    recall: Activation | None = None,
) -> Tensor:
    """The next hidden state, from the input's and the state's shares of the reset, update and candidate gates.

    With `recall`, the state is reset first, and that function then gives its share of the candidate.
    """
    reset, keep = functions.gate(given[0] + recalled[0]), functions.gate(given[1] + recalled[1])
    candidate = functions.candidate(given[2] + (recall(reset * hidden) if recall else reset * recalled[2]))
    return candidate + keep * (hidden - candidate)


def run_cell(
    cell: Callable[..., Sequence[Tensor]],
    starts: Sequence[Tensor],
    items: Tensor,
    backward: bool,
    active: Tensor | None = None,
) -> tuple[Tensor, Sequence[Tensor]]:
    """Runs `states = cell(item, *states)` along the first axis. Gives the first state at each step, and the last ones.

    Where `active` is false, the states stand still.
    """
    sequences = [reversed_along(x, 0) if backward else x for x in ([items] if active is None else [items, active])]

    def step(*values: Tensor) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        old, (item, *moving) = values[: len(starts)], values[len(starts) :]
        new = cell(item, *old)
        new = [where(moving[0], *pair) for pair in zip(new, old, strict=True)] if moving else new
        return new, new[:1]

    last, (hidden,) = scan(step, starts, sequences)
    return reversed_along(hidden, 0) if backward else hidden, last
