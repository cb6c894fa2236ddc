"""One step of each recurrent layer. Callers do the products, since each library orders the gates' weights its way."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from hybrid.ops.pointwise import sigmoid, tanh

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
