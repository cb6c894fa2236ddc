"""Attention's query, key and value layers read one input, so they become one matmul that is three times as wide."""

from __future__ import annotations

from collections import defaultdict
from itertools import accumulate
from typing import NamedTuple

from hybrid.ir.base.types import replaced
from hybrid.ir.graph.builder import constant, emit, rewrite
from hybrid.ir.graph.nodes import Graph, Node
from hybrid.ir.graph.weights import Weight, derived
from hybrid.ir.passes.patterns import CONSTANT, X, op, rule

_PRODUCT = op.matmul(X, CONSTANT.named("weights")).named("product")
_LAYER = _PRODUCT | _PRODUCT + CONSTANT.named("bias")


class _Layer(NamedTuple):
    weights: Weight
    bias: Weight | None


def _layer(graph: Graph, node: Node) -> tuple[Node, _Layer] | None:
    """The input and the constants of `x @ weights` or `x @ weights + bias`."""
    if not (found := _LAYER.match(node)):
        return None
    weights, bias = found["weights"], found.get("bias")
    fits = len(weights.shape) == 2 and (bias is None or bias.shape == weights.shape[1:])
    alone = graph.use_counts[found["product"]] == graph.use_counts[weights] == 1
    return (found["x"], _Layer(weights.weight, bias.weight if bias else None)) if fits and alone else None


def merge_projections(graph: Graph) -> Graph:
    """Only layers that are split into heads next are merged: others would lose the epilogue that follows them."""
    siblings: defaultdict[tuple[Node, bool], list[_Layer]] = defaultdict(list)
    for scope in (graph, *(region.graph for node in graph.all_nodes() for region in node.regions)):
        for node in scope.nodes:
            splits = node.op == "reshape" and len(node.shape) > len(node.inputs[0].shape)
            if splits and scope.use_counts[node.inputs[0]] == 1 and (found := _layer(scope, node.inputs[0])):
                siblings[found[0], found[1].bias is None].append(found[1])
    # A rewrite makes new nodes but keeps their weights, so a layer is known by those.
    places: dict[_Layer, tuple[_Layer, int]] = {}
    for layers in (each for each in siblings.values() if len(each) > 1):
        biases = [layer.bias for layer in layers if layer.bias is not None]
        weights = derived("concat", *(layer.weights for layer in layers), axis=1)
        merged = _Layer(weights, derived("concat", *biases, axis=0) if biases else None)
        starts = accumulate((layer.weights.shape[1] for layer in layers), initial=0)
        places.update({layer: (merged, start) for layer, start in zip(layers, starts, strict=False)})

    @rule(_LAYER)
    def slice_of_merged(node: Node, product: Node, x: Node, weights: Node, bias: Node | None = None) -> Node | None:
        if not (place := places.get(_Layer(weights.weight, bias.weight if bias else None))):
            return None
        merged, start = place
        whole, rank = emit("matmul", x, constant(merged.weights)), len(node.shape)
        whole = whole if merged.bias is None else emit("add", whole, constant(merged.bias))
        return emit("slice", whole, starts=replaced((0,) * rank, rank - 1, start), steps=(1,) * rank, shape=node.shape)

    return rewrite(graph, [slice_of_merged]) if places else graph
