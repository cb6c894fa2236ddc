"""The gradient of a fused function, as a cached program of its own."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from hybrid.autograd.sums import zeros
from hybrid.core import dispatch, tape
from hybrid.core.capture import Trace, active_trace
from hybrid.core.fused import Forward, FusedRecord, Operand, fusing_from, memory_order, stand_ins_for, stored, wrapped
from hybrid.core.tensor_base import listed
from hybrid.ir.base.types import inverse_order
from hybrid.ir.graph.nodes import Node
from hybrid.runtime.base.backend import Options
from hybrid.runtime.pipeline import compile_graph

if TYPE_CHECKING:
    from hybrid.tensors import Tensor

Pass: TypeAlias = Callable[..., dict[tape.Record, "Tensor"]]


class _Backward:
    """The program of a gradient. It recomputes what it needs from the arguments, and reads `used` of them."""

    def __init__(
        self, forward: Forward, wanted: tuple[bool, ...], orders: tuple[tuple[int, ...], ...], backpropagate: Pass
    ) -> None:
        trace = Trace()
        with trace.active(), tape.recording(True):
            stand_ins = stand_ins_for(trace, forward.signature)
            leaves = [each.requires_grad_() for each, needed in zip(stand_ins, wanted, strict=True) if needed]
            result = listed(forward.function(*stand_ins))[0]
            *kept, seed = (Operand(result._type, order).stand_in(trace) for order in orders)
            if kept and result._step is None:  # a rule that needs the result reads the one that forward made
                result._storage.data = dispatch.value_of(kept[0])
            records = [dispatch.record_of(each) for each in leaves]
            found = backpropagate([(dispatch.record_of(result), seed)], None, False, False)
            operands = [each for each, needed in zip(forward.signature, wanted, strict=True) if needed]
            self.orders = [inverse_order(each.order) for each in operands]
            gradients: list[Node] = [
                dispatch.value_of((found[record] if record in found else zeros(each.type)).permute(each.order))
                for record, each in zip(records, operands, strict=True)
            ]
        graph = trace.builder.finish(gradients)
        self.used = [graph.use_counts[node] > 0 for node in graph.parameters]
        self.program = compile_graph(graph, Options())


_backward = functools.lru_cache(maxsize=512)(_Backward)


def propagate(
    entry: FusedRecord, gradient: Tensor, wanted: Sequence[bool], backpropagate: Pass
) -> Sequence[tape.Part | None]:
    """The gradient of each wanted argument. It takes a backward pass of its own, over the function's operations."""
    if entry.saved is None:
        raise tape.freed(entry.name)
    if tape.grad_mode.get() or active_trace.get():
        return _piece_by_piece(entry, entry.saved, gradient, wanted, backpropagate)
    saved = [each for each in entry.saved if each is not None]
    arrays = [*(dispatch.value_of(each.alias) for each in saved), dispatch.value_of(gradient)]
    orders = entry.forward.operand_orders
    later = tuple([memory_order(each.shape, each.strides) for each in arrays[len(orders) :]])
    backward = _backward(entry.forward, tuple(wanted), later, backpropagate)
    for each, used in zip(saved, backward.used, strict=False):
        if used:
            each.check(entry.name)
    results = backward.program.run(list(map(stored, arrays, (*orders, *later))))
    gradients = map(wrapped, results, backward.orders)
    return [tape.Spare(next(gradients)) if needed else None for needed in wanted]


def _piece_by_piece(
    entry: FusedRecord, saved: Sequence[Any], gradient: Tensor, wanted: Sequence[bool], backpropagate: Pass
) -> list[Tensor | None]:
    """Runs the function again on the tape, for a gradient that is to be differentiated in turn."""
    with fusing_from(math.inf), tape.recording(True):
        arguments = [
            plain if each is None else each.restore(entry.name, parent).clone()
            for each, parent, plain in zip(saved, entry.parents, entry.forward.signature, strict=False)
        ]
        seed = dispatch.record_of(listed(entry.forward.function(*arguments))[0])
    targets = [each._record if needed else None for each, needed in zip(arguments, wanted, strict=True)]
    found = backpropagate([(seed, gradient)], set(filter(None, targets)), True, tape.grad_mode.get())
    return [target and found.get(target) for target in targets]
