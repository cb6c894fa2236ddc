"""Attention's query, key and value layers read one input, so they become one matmul that is three times as wide."""

from __future__ import annotations

from collections import defaultdict
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from hybrid.ir.base.dtypes import Array
from hybrid.ir.base.types import replaced
from hybrid.ir.graph.builder import constant, emit, rewrite
from hybrid.ir.graph.nodes import Graph, Node


class _Layer(NamedTuple):
    weights: Array
    bias: Array | None


def _layer(graph: Graph, node: Node) -> tuple[Node, _Layer] | None:
    """The input and the constants of `x @ weights` or `x @ weights + bias`."""
    bias = None
    if node.op == "add" and node.inputs[1].op == "constant" and node.inputs[1].shape == node.shape[-1:]:
        node, bias = node.inputs[0], node.inputs[1].attrs["value"]
    if node.op != "matmul" or graph.use_counts[node] != 1:
        return None
    x, weights = node.inputs
    fits = weights.op == "constant" and len(weights.shape) == 2 and (bias is None or bias.shape == weights.shape[1:])
    return (x, _Layer(weights.attrs["value"], bias)) if fits and graph.use_counts[weights] == 1 else None


def merge_projections(graph: Graph) -> Graph:
    """Only layers that are split into heads next are merged: others would lose the epilogue that follows them."""
    siblings: defaultdict[tuple[Node, bool], list[_Layer]] = defaultdict(list)
    for node in graph.nodes:
        splits = node.op == "reshape" and len(node.shape) > len(node.inputs[0].shape)
        if splits and graph.use_counts[node.inputs[0]] == 1 and (found := _layer(graph, node.inputs[0])):
            siblings[found[0], found[1].bias is None].append(found[1])
    # A rewrite makes new nodes but keeps their arrays, so a layer is known by its constants.
    places: dict[tuple[int, int], tuple[_Layer, int]] = {}
    for layers in (each for each in siblings.values() if len(each) > 1):
        biases = [layer.bias for layer in layers if layer.bias is not None]
        merged = _Layer(
            np.concatenate([layer.weights for layer in layers], 1), np.concatenate(biases) if biases else None
        )
        starts = accumulate((layer.weights.shape[1] for layer in layers), initial=0)
        places.update({(id(w), id(b)): (merged, start) for (w, b), start in zip(layers, starts, strict=False)})

    def slice_of_merged(node: Node) -> Node | None:
        biased = node.op == "add" and node.inputs[1].op == "constant"
        matmul, own_bias = (node.inputs[0], node.inputs[1].attrs["value"]) if biased else (node, None)
        if matmul.op != "matmul" or not (place := places.get((id(matmul.inputs[1].attrs.get("value")), id(own_bias)))):
            return None
        (weights, bias), start = place
        whole, rank = emit("matmul", matmul.inputs[0], constant(weights)), len(node.shape)
        whole = whole if bias is None else emit("add", whole, constant(bias))
        return emit("slice", whole, starts=replaced((0,) * rank, rank - 1, start), steps=(1,) * rank, shape=node.shape)

    return rewrite(graph, [slice_of_merged]) if places else graph
