"""The gradient of a function that took a shortcut, as bare NumPy calls of its own."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from hybrid.autograd.fused_gradients import Pass
from hybrid.autograd.sums import zeros
from hybrid.core import dispatch, tape
from hybrid.core.capture import active_trace, outside_trace
from hybrid.core.rehearsal import Rehearsal, Slot, called, root_of
from hybrid.core.shortcuts import Shortcut, ShortcutRecord
from hybrid.core.storage import Storage
from hybrid.core.tensor_base import listed
from hybrid.ir.graph.recipes import Recipe

if TYPE_CHECKING:
    from hybrid.tensors import Tensor


class _Gradient:
    def __init__(self, shortcut: Shortcut, wanted: Sequence[bool], backpropagate: Pass) -> None:
        with tape.recording(True):
            trace = Rehearsal(shortcut.function, shortcut.arguments, shortcut.names)
        trace.builder.parameters.clear()
        trace.stands_for_eager = False
        with trace.active():
            for _, each in trace.saved:
                each.alias, each.version = trace.new_input(each.alias._type), 0
            seed, leaves = trace.new_input(trace.results[0]._type), [leaf for leaf, _ in trace.uses]
            found = backpropagate([(trace.record, seed)], set(itertools.compress(leaves, wanted)), False, False)
            nodes = [dispatch.value_of(found[leaf]) for leaf in itertools.compress(leaves, wanted)]
        self.recipe, roots = Recipe(trace.builder.finish(nodes)), [root_of(node) for node in nodes]
        places = itertools.compress(itertools.count(), wanted)
        self.parts = [
            (place, node.type, root.op != "input" and roots.count(root) == 1)
            for place, node, root in zip(places, nodes, roots, strict=True)
        ]


def propagate(
    entry: ShortcutRecord, gradient: Tensor, wanted: Sequence[bool], backpropagate: Pass
) -> Sequence[tape.Part | None]:
    """A gradient for each wanted use of an operand."""
    shortcut, key = entry.shortcut, tuple(wanted)
    if entry.values is None:
        raise tape.freed(entry.name)
    for (storage, version), (type, operation) in zip(entry.versions, shortcut.watched.values(), strict=True):
        if storage.version != version:
            raise tape.changed(type, operation)
    if tape.grad_mode.get() or active_trace.get() or not dispatch.on_host(gradient):
        return _piece_by_piece(entry, entry.values[shortcut.saved_count :], gradient, wanted, backpropagate)
    if (known := shortcut.gradients.get(key)) is None:
        known = shortcut.gradients[key] = _Gradient(shortcut, wanted, backpropagate)
    arrays = known.recipe.run([*entry.values[: shortcut.saved_count], dispatch.value_of(gradient)])
    parts: list[tape.Part | None] = [None] * len(wanted)
    for array, (place, type, is_own) in zip(arrays, known.parts, strict=True):
        part, flags = dispatch.over(Storage(array, type), type), array.flags
        parts[place] = tape.Spare(part) if is_own and flags.c_contiguous and flags.writeable else part
    return parts


def _piece_by_piece(
    entry: ShortcutRecord, sources: Sequence[Any], gradient: Tensor, wanted: Sequence[bool], backpropagate: Pass
) -> list[Tensor | None]:
    """Runs the function again on the tape. Zeros stand for an operand on which no gradient depends."""
    shortcut, operands = entry.shortcut, []
    arrays = dict(zip(shortcut.sources, sources, strict=True))
    parents = dict(zip(shortcut.uses, entry.parents, strict=True))
    with tape.recording(True):
        for number, slot in enumerate(each for each in shortcut.arguments if isinstance(each, Slot)):
            with outside_trace():
                operand = dispatch.from_array(arrays[number]) if number in arrays else zeros(slot.type)
            operand._record, operand._base = parents.get(number), None
            operands.append(operand.clone())
        returned = called(shortcut.function, shortcut.arguments, shortcut.names, operands)
        seed = dispatch.record_of(listed(returned)[0])
    targets = [
        operands[number]._record if needed else None for number, needed in zip(shortcut.uses, wanted, strict=True)
    ]
    found = backpropagate([(seed, gradient)], set(filter(None, targets)), True, tape.grad_mode.get())
    return [found.pop(target, None) if target else None for target in targets]
