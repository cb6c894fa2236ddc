"""The passes that prepare a traced graph for fusion. Each is one sweep with a list of small rules."""

from __future__ import annotations

from collections.abc import Callable

from hybrid.codegen.cpu.passes import selection
from hybrid.codegen.cpu.passes.precision import PRECISIONS
from hybrid.ir.graph.builder import Rule, rewrite
from hybrid.ir.graph.nodes import Graph
from hybrid.ir.passes import algebra, attention, contractions, expansion, layout, spellings

_CLEAN_UP: list[Rule] = [
    algebra.drop_identity,
    algebra.fold_constants,
    algebra.drop_empty,
    algebra.merge_views,
    algebra.sink_broadcast,
    algebra.constant_last,
    algebra.drop_neutral_operand,
    algebra.multiply_out_power,
    spellings.norm_divides_once,
    spellings.gelu_multiplies,
]

PASSES: dict[str, list[Rule]] = {
    "expand": [expansion.expand_composite, *_CLEAN_UP, expansion.widen_half],
    "layout": [*_CLEAN_UP, layout.sink_permute],
    "attention": [attention.recognise_attention],
    "fold": [
        *_CLEAN_UP,
        contractions.fold_padding,
        contractions.fold_scale,
        contractions.fold_shift,
        contractions.widen_thin_convolution,
        expansion.split_long_reduction,
    ],
}


def lower(
    graph: Graph, after_pass: Callable[[str, Graph], None] = lambda name, graph: None, precision: str | None = None
) -> Graph:
    """An equal graph of primitives alone, in which half-precision values are only moved and cast.

    With one of the CPU's `PRECISIONS`, a last pass narrows the products and shortens sorts.
    """
    for_cpu = {"precision": [*PRECISIONS[precision], selection.sort_only_the_first]} if precision else {}
    for name, rules in (PASSES | for_cpu).items():
        graph = rewrite(graph, rules)
        after_pass(name, graph)
    return graph
