"""Traces a decoder's step for the CPU. Its weights and its cache are inputs, so the graph follows from sizes alone."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from hybrid import nn
from hybrid.autograd.modes import no_grad
from hybrid.core.capture import Trace
from hybrid.core.dispatch import apply, from_array, from_node, value_of
from hybrid.ir.base.types import TensorType
from hybrid.ir.graph.nodes import Graph
from hybrid.ir.graph.ports import Port
from hybrid.ir.ops.paged import PageLayout
from hybrid.ir.ops.panels import FORMATS
from hybrid.nn import functional as F
from hybrid.tensors import Tensor
from hybrid.text.config import Config
from hybrid.text.decoder import Decoder, Parts
from hybrid.text.files.stored import Weights


class _Matrix(nn.Module):
    """A linear layer on panels."""

    def __init__(self, panels: Tensor, kind: str, shape: Sequence[int], bias: Tensor | None = None) -> None:
        super().__init__()
        self.panels, self.kind, self.bias, (self.columns, self.depth) = panels, kind, bias, shape[-2:]

    def product(self, x: Tensor, *experts: Tensor) -> Tensor:
        slices = apply("slice_rows", x, group=FORMATS[self.kind].group, zero=FORMATS[self.kind].zero)
        sizes = {"columns": self.columns, "depth": self.depth}
        return apply("panel_product", slices, self.panels, *experts, kind=self.kind, **sizes)

    def forward(self, x: Tensor) -> Tensor:
        return self.product(x) if self.bias is None else self.product(x) + self.bias


class _Embedding(_Matrix):
    def forward(self, ids: Tensor) -> Tensor:
        return apply("panel_lookup", self.panels, ids, kind=self.kind, depth=self.depth)


class _Experts(_Matrix):
    def forward(self, x: Tensor, chosen: Tensor) -> Tensor:  # type: ignore[override]
        """Rows are sorted by expert, so that each one's weights are read once."""
        experts, order = chosen.flatten().sort()
        rows = x.flatten(0, 1).index_select(0, order // (chosen.shape[1] // x.shape[1]))
        return self.product(rows, experts).index_select(0, order.argsort()).unflatten(0, chosen.shape)


class _Norm(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None, config: Config) -> None:
        super().__init__()
        self.weight, self.bias, self.config = weight, bias, config

    def forward(self, x: Tensor) -> Tensor:
        if self.config.norm == "rms":
            return F.rms_norm(x, self.weight.shape, self.weight, self.config.eps)
        return F.layer_norm(x, self.weight.shape, self.weight, self.bias, self.config.eps)


class _PackedParts(Parts):
    def __init__(self, weights: Weights, inputs: Mapping[str, Tensor]) -> None:
        self._weights, self._inputs = weights, inputs

    def _matrix(self, module: type[_Matrix], name: str) -> nn.Module:
        kind, shape, _ = self._weights[f"{name}.weight"]
        return module(self._inputs[f"{name}.weight"], kind, shape, self._inputs.get(f"{name}.bias"))

    def linear(self, name: str, inputs: int, outputs: int, bias: bool) -> nn.Module:
        return self._matrix(_Matrix, name)

    def experts(self, name: str, count: int, inputs: int, outputs: int) -> nn.Module:
        return self._matrix(_Experts, name)

    def embedding(self, name: str, count: int, width: int) -> nn.Module:
        return self._matrix(_Embedding, name)

    def tied_head(self, embedding: nn.Module, x: Tensor) -> Tensor:
        assert isinstance(embedding, _Matrix)
        return embedding.product(x)

    def norm(self, name: str, size: int, config: Config) -> nn.Module:
        return _Norm(self._inputs[f"{name}.weight"], self._inputs.get(f"{name}.bias"), config)


def step_graph(config: Config, weights: Weights, layout: PageLayout, ports: Sequence[Port]) -> Graph:
    """From the inputs that `CpuRunner` lists to the logits."""
    trace = Trace()
    nodes = {port.name: trace.builder.parameter(port.name, TensorType(port.dtype, port.shape)) for port in ports}
    with trace.active(), no_grad():
        inputs = {name: from_node(node) for name, node in nodes.items()}

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            place = inputs["cache"], from_array(np.array([layer], np.int64)), inputs["runs"], inputs["pages"]
            written = apply("remember", *place, key, value, layout=layout)
            window = config.layers[layer].window or math.inf
            settings = {"window": window if window < config.context else 0, "scale": config.attention_scale}
            parts = apply("recall", *place, query, written, layout=layout, parts=nodes["parts"].shape[0], **settings)
            return apply("join_parts", parts, layout=layout)

        decoder = Decoder(config, _PackedParts(weights, inputs))
        logits = decoder(inputs["ids"], inputs["positions"], attend, inputs["wanted"], inputs["is_long"] > 0)
        return trace.builder.finish([value_of(logits)])
