"""From a graph to its plan for the CPU: the CPU's own passes, and then fusion."""

from __future__ import annotations

from functools import partial

import hybrid.ir.graph.composites  # noqa: F401 (it registers the operations that the passes' patterns name)
from hybrid.codegen.cpu.llvm.dot_products import has_byte_pairs, has_only_word_pairs
from hybrid.codegen.cpu.passes import selection
from hybrid.codegen.cpu.passes.bands import with_bands
from hybrid.codegen.cpu.passes.filter_gradients import transform_filter_gradient
from hybrid.codegen.cpu.passes.forests import walk_forest
from hybrid.codegen.cpu.passes.precision import rules_for
from hybrid.codegen.cpu.passes.quantising import with_int8_weights
from hybrid.codegen.cpu.passes.requantising import keep_codes
from hybrid.codegen.cpu.schedules.winograd import may_transform
from hybrid.ir.graph.nodes import Graph
from hybrid.ir.passes.lowering import EXPAND, Pass, lower
from hybrid.ir.passes.narrow import decode_in_kernels
from hybrid.ir.plan.buffers import write_back
from hybrid.ir.plan.fusion import fuse
from hybrid.ir.plan.steps import Plan
from hybrid.runtime.base.backend import Options
from hybrid.runtime.cpu.host import host_targets


def _wants_small_quads(options: Options) -> bool:
    """The options may not be settled yet, or may name another machine's instruction set."""
    target = next((each for each in host_targets() if options.isa in (None, each.isa)), None)
    return target is not None and has_byte_pairs(target) and has_only_word_pairs(target)


def cpu_passes(options: Options) -> dict[str, Pass]:
    return {
        "expand": [walk_forest, transform_filter_gradient, *EXPAND],
        "quantised": keep_codes,
        "precision": [*rules_for(options.precision, _wants_small_quads(options)), selection.sort_only_the_first],
        "decode": partial(decode_in_kernels, expands=may_transform),
    }


def held(graph: Graph, options: Options) -> Graph:
    """See `pipeline.held_graph`."""
    return with_int8_weights(graph, _wants_small_quads(options)) if options.precision == "int8" else graph


def plan_of(lowered: Graph, options: Options) -> Plan:
    """The plan, which is the same for every instruction set."""
    plan = write_back(fuse(lowered, share=True), {state.output: state.input for state in lowered.states})
    return with_bands(plan, options.threads or 1)


def planned(graph: Graph, options: Options) -> Plan:
    """The plan of a graph that is not lowered yet."""
    return plan_of(lower(graph, own=cpu_passes(options)), options)
