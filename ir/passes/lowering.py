"""The passes that prepare a traced graph for fusion. Each is one sweep with a list of small rules."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from hybrid.ir.graph.builder import Rule, rewrite
from hybrid.ir.graph.nodes import Graph
from hybrid.ir.passes import algebra, attention, constants, contractions, expansion, layout, spellings, writes
from hybrid.ir.passes.norm_gradients import scale_after_centring

Pass: TypeAlias = Sequence[Rule] | Callable[[Graph], Graph]
AfterPass: TypeAlias = Callable[[str, Graph], None]

CLEAN_UP: list[Rule] = [
    algebra.drop_identity,
    constants.fold_constants,
    algebra.drop_empty,
    algebra.merge_views,
    algebra.sink_broadcast,
    algebra.constant_last,
    algebra.drop_neutral_operand,
    algebra.multiply_out_power,
    spellings.norm_divides_once,
    spellings.gelu_multiplies,
]

EXPAND: list[Rule] = [expansion.expand_composite, *CLEAN_UP, expansion.widen_half, scale_after_centring]

PASSES: dict[str, Pass] = {
    "expand": EXPAND,
    "layout": [*CLEAN_UP, layout.sink_permute],
    "attention": [attention.recognise_attention],
    "fold": [
        *CLEAN_UP,
        contractions.fold_padding,
        contractions.fold_scale,
        contractions.fold_shift,
        contractions.widen_thin_convolution,
        expansion.split_long_reduction,
        writes.patch_the_base,
    ],
}
_ORDER = ("expand", "layout", "attention", "quantised", "fold")


class NodeCounts:
    """Its `note` is an `AfterPass` that lists each pass's name, and the nodes before and after it."""

    def __init__(self, graph: Graph) -> None:
        self.passes: list[tuple[str, int, int]] = []
        self._count = len(list(graph.all_nodes()))

    def note(self, name: str, after: Graph) -> None:
        before, self._count = self._count, len(list(after.all_nodes()))
        self.passes.append((name, before, self._count))


def lower(graph: Graph, after_pass: AfterPass | None = None, own: Mapping[str, Pass] | None = None) -> Graph:
    """An equal graph of primitives alone, in which half-precision values are only moved and cast.

    A back end's `own` passes run after those that all share, but "quantised" sees layers before they are folded.
    One with a shared pass's name replaces it.
    """
    passes = {**PASSES, **(own or {})}
    for name in dict.fromkeys(name for name in (*_ORDER, *passes) if name in passes):
        each = passes[name]
        graph = each(graph) if callable(each) else rewrite(graph, each)
        if after_pass:
            after_pass(name, graph)
    return graph
