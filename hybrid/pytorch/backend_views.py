"""Results that are views. PyTorch counts on their aliasing and strides, so it makes them, which moves no data."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload


def split_off_views(module: fx.GraphModule) -> tuple[fx.GraphModule, fx.GraphModule]:
    """One graph for all the work, and one from the lists of its inputs and results to the original's results."""
    views = fx.Graph()
    inputs, results = views.placeholder("inputs"), views.placeholder("results")
    positions = {node: number for number, node in enumerate(module.graph.find_nodes(op="placeholder"))}
    computed: list[fx.Node] = []
    made: dict[fx.Node, fx.Node] = {}

    def value(node: fx.Node) -> fx.Node:
        if node not in made:
            if node in positions:
                made[node] = views.call_function(operator.getitem, (inputs, positions[node]))
            elif _is_view(node):
                made[node] = views.node_copy(node, value)
            else:
                made[node] = views.call_function(operator.getitem, (results, len(computed)))
                computed.append(node)
        return made[node]

    views.output(fx.map_arg(module.graph.output_node().args[0], value))
    work, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    work.graph_copy(module.graph, copies)
    work.output([copies[node] for node in computed])
    worker = fx.GraphModule(module, work)
    work.eliminate_dead_code()
    return worker, fx.GraphModule({}, views)


def _is_view(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return _is_view(node.all_input_nodes[0])
    if not isinstance(node.target, OpOverload) or not node.target.is_view:
        return False
    base: Any = node.all_input_nodes[0].meta.get("val")
    return isinstance(base, torch.Tensor) and not base.is_complex()
