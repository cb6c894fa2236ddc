"""A recurrent layer as two loops: one along the sequence, and one back for its gradient.

Only the product with the state is inside them. Those with the inputs, and the weights' gradients, are large products
before and after.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from hybrid.autograd.api import grad
from hybrid.autograd.function import Function
from hybrid.core import dispatch, fused, tape
from hybrid.ops.control import scan, shaped
from hybrid.ops.pointwise import where

if TYPE_CHECKING:
    from hybrid.tensors import Tensor

_TURN_WORK = 4096  # what the Python of one turn costs, in elements


class Cell(NamedTuple):
    """`step(*sums, *states)` gives the next states, element by element. The first of those is the output.

    The sums are the input's and the state's shares of the gates or, if they are `merged`, just their total.
    """

    step: Callable[..., Sequence[Tensor]]
    merged: bool


def _advanced(cell: Cell, sums: Sequence[Tensor], states: Sequence[Tensor], active: Sequence[Tensor]) -> Any:
    new = cell.step(*sums, *states)
    return [where(active[0], *pair) for pair in zip(new, states, strict=True)] if active else new


def _plus(x: Tensor, *biases: Tensor | None) -> Tensor:
    present = [each for each in biases if each is not None]
    return x + sum(present[1:], present[0]) if present else x


def _states(given: Sequence[Tensor], x: Tensor, weight_hh: Tensor) -> list[Tensor]:
    return [shaped("a state", each[0], (x._type.shape[1], weight_hh._type.shape[1])) for each in given]


def _sequences(position: int, rank: int) -> Sequence[int]:
    return (0, 1) if rank == 3 else ()


def _work(cell: Cell, wanted: object, active: Tensor | None, x: Tensor, _: Tensor, weight: Tensor, *rest: Any) -> float:
    """Only a short run of a toy layer is left to NumPy."""
    steps, batch, _ = x.shape
    return float(steps * max(_TURN_WORK, 32 * weight.numel(), 16 * batch * weight.shape[0]))


@fused.fused(_sequences, _work, loops=True)
def _recur(
    cell: Cell,
    keep: bool,
    active: Tensor | None,
    x: Tensor,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None,
    bias_hh: Tensor | None,
    *starts: Tensor,
) -> tuple[Tensor, ...]:
    """The outputs and the last states. With `keep`, also the sums and the states that each turn started from."""
    items = _plus(x @ weight_ih.T, bias_ih, bias_hh if cell.merged else None)
    turned, count = weight_hh.T.contiguous(), len(starts)

    def step(*values: Tensor) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        states, (item, *moving) = values[:count], values[count:]
        recalled = states[0] @ turned
        sums = [item + recalled] if cell.merged else [item, _plus(recalled, bias_hh)]
        new = _advanced(cell, sums, states, moving)
        return new, [new[0], sums[-1], *states] if keep else new[:1]

    last, (outputs, *kept) = scan(step, _states(starts, x, weight_hh), [items] if active is None else [items, active])
    return outputs, *(each.unsqueeze(0) for each in last), *([items] if keep and not cell.merged else []), *kept


@fused.fused(_sequences, _work, loops=True)
def _recur_backward(
    cell: Cell,
    wanted: tuple[bool, ...],
    active: Tensor | None,
    x: Tensor,
    weight_ih: Tensor,
    weight_hh: Tensor,
    of_outputs: Tensor,
    *rest: Tensor,
) -> tuple[Tensor, ...]:
    """The wanted gradients, from those of the outputs and the last states, and from what `_recur` kept."""
    shares = 1 if cell.merged else 2
    count = (len(rest) - shares) // 2
    of_last, kept = rest[:count], rest[count:]

    def step(*values: Tensor) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        seeds, of_output, given = values[:count], values[count], values[count + 1 :]
        with tape.recording(True):
            leaves = [each.detach().requires_grad_() for each in given[: len(kept)]]
            new = _advanced(cell, leaves[:shares], leaves[shares:], given[len(kept) :])
        found = grad(new, leaves, [seeds[0] + of_output, *seeds[1:]], allow_unused=True)
        return [_plus(found[shares - 1] @ weight_hh, found[shares]), *found[shares + 1 :]], found[:shares]

    of_outputs = shaped("the outputs' gradient", of_outputs, kept[-1]._type.shape)
    sequences = [of_outputs, *kept, *([] if active is None else [active])]
    of_starts, of_sums = scan(step, _states(of_last, x, weight_hh), sequences, from_end=True)
    of_items, of_recalled = of_sums[0], of_sums[-1]  # last step first

    def of_weight(of_product: Tensor, factor: Tensor) -> Tensor:
        return of_product.flatten(0, 1).T @ factor.flip(0).flatten(0, 1)

    gradients: list[Callable[[], Tensor]] = [
        lambda: (of_items @ weight_ih).flip(0),
        lambda: of_weight(of_items, x),
        lambda: of_weight(of_recalled, kept[shares]),
        lambda: of_items.sum((0, 1)),
        lambda: of_recalled.sum((0, 1)),
        *(functools.partial(each.unsqueeze, 0) for each in of_starts),
    ]
    return tuple(gradient() for gradient, needed in zip(gradients, wanted, strict=True) if needed)


class Recurrence(Function):
    @staticmethod
    def forward(ctx: Any, cell: Cell, active: Tensor | None, *operands: Any) -> tuple[Tensor, ...]:
        results, count = _recur(cell, True, active, *operands), len(operands) - 4
        ctx.cell = cell
        ctx.save_for_backward(active, *operands, *results[count:])
        return results[:count]

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor) -> tuple[Tensor | None, ...]:
        (active, *saved), wanted = ctx.saved_tensors, ctx.needs_input_grad[2:]
        operands, kept = saved[: len(wanted)], saved[len(wanted) :]
        if tape.grad_mode.get():  # the gradient is to be differentiated in turn, so every step goes onto the tape
            operands = [None if each is None else each.clone() for each in operands]
            inputs = [each for each, needed in zip(operands, wanted, strict=True) if needed]
            found = grad(_recur.__wrapped__(ctx.cell, False, active, *operands), inputs, seeds, create_graph=True)  # type: ignore[attr-defined]
        else:
            found = _recur_backward(ctx.cell, wanted, active, *operands[:3], *seeds, *kept)
        gradients = iter(found)
        return None, None, *(next(gradients) if needed else None for needed in wanted)


def recur(
    cell: Cell, x: Tensor, weights: Sequence[Any], starts: Sequence[Tensor], active: Tensor | None
) -> tuple[Tensor, ...]:
    """The outputs and then the last states, for `x` of [steps, batch, features] and states of [1, batch, size].

    `weights` are those of the input and of the state, and their biases or None. Where `active` is false, the states
    stand still.
    """
    operands = (x, *weights, *starts)
    if tape.grad_mode.get() and any(each is not None and dispatch.record_of(each) for each in operands):
        results: tuple[Tensor, ...] = Recurrence.apply(cell, active, *operands)
        return results
    with tape.recording(False):
        return _recur(cell, False, active, *operands)
