"""The nodes that a graph's outputs need, in an order where each comes after what it reads."""

from __future__ import annotations

from graphlib import CycleError, TopologicalSorter

from hybrid.ir.base.errors import FormatError
from hybrid.onnx.masked_fill import without_masked_fills
from hybrid.onnx.model import Block, Call


def needed_calls(block: Block) -> list[Call]:
    needed, kept = {each.name for each in block.outputs}, []
    for call in reversed(without_masked_fills(_in_order(block), block.weights)):
        if not needed.isdisjoint(call.outputs):
            kept.append(call)
            needed |= call.reads
    return kept[::-1]


def _in_order(block: Block) -> list[Call]:
    """The standard asks for sorted nodes, but some tools write them in any order."""
    calls = block.calls
    given = {each.name for each in block.inputs}.union(block.weights)
    makers: dict[str, int] = {}
    for number, call in enumerate(calls):
        for name in filter(None, call.outputs):
            if name in given or name in makers:
                raise FormatError(f"the value {name!r} is defined twice")
            makers[name] = number
    needs = {number: sorted(makers[name] for name in call.reads if name in makers) for number, call in enumerate(calls)}
    if all(maker < number for number, needed in needs.items() for maker in needed):
        return calls
    try:
        return [calls[number] for number in TopologicalSorter(needs).static_order()]
    except CycleError as error:
        names = [repr(calls[number].name) for number in error.args[1]]
        shown = [*names[:8], "..."] if len(names) > 8 else names
        raise FormatError(f"the graph has a cycle: {' -> '.join(shown)}") from None
