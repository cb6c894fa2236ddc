"""The decoder's layers for the GPU. Each packed matrix is an input of the graph, so no rewrite can widen or copy it."""

from __future__ import annotations

import hybrid as hy
from hybrid import nn
from hybrid.core import dispatch
from hybrid.core.capture import outside_trace
from hybrid.ir.base.types import TensorType
from hybrid.ir.graph.builder import Builder
from hybrid.runtime.gpu.arrays import DeviceArray
from hybrid.tensors import Tensor
from hybrid.text.config import Config
from hybrid.text.decoder import Parts
from hybrid.text.files.stored import Weights
from hybrid.text.gpu.weights import PACKINGS, uploaded


class _Matrix(nn.Module):
    """`pieces` are [..., row, element], each with the numbers of its rows. More may follow those, as padding."""

    def __init__(self, pieces: list[tuple[Tensor, range]]) -> None:
        super().__init__()
        self.pieces = pieces

    def times(self, x: Tensor) -> Tensor:
        return hy.cat([(x @ piece.T)[..., : len(rows)] for piece, rows in self.pieces], -1)


class _Linear(_Matrix):
    offsets: Tensor | None = None

    def forward(self, x: Tensor) -> Tensor:
        return self.times(x) if self.offsets is None else self.times(x) + self.offsets


class _Embedding(_Matrix):
    def forward(self, ids: Tensor) -> Tensor:
        if len(self.pieces) == 1:
            return _taken(self.pieces[0][0], ids)
        result, *others = (_taken(x, ids.clamp(rows.start, rows.stop - 1) - rows.start) for x, rows in self.pieces)
        for other, (_, rows) in zip(others, self.pieces[1:], strict=True):
            result = hy.where(ids.unsqueeze(-1) >= rows.start, other, result)
        return result


class _Experts(_Matrix):
    def forward(self, x: Tensor, chosen: Tensor) -> Tensor:
        """Each choice is a product of its own, which reads only that expert."""
        products = [(x.unsqueeze(-2) @ _taken(piece, chosen).mT)[..., 0, : len(rows)] for piece, rows in self.pieces]
        return hy.cat(products, -1)


def _taken(matrix: Tensor, index: Tensor) -> Tensor:
    return dispatch.apply("take", matrix, index, axis=0)


class GpuParts(Parts):
    """Use it in a trace. It uploads the weights as layers ask for them, and `arrays` has them in the inputs' order."""

    def __init__(self, weights: Weights, builder: Builder) -> None:
        self._weights, self._builder = weights, builder
        self.arrays: list[DeviceArray] = []

    def _pieces(self, name: str) -> list[tuple[Tensor, range]]:
        stored, pieces = self._weights[f"{name}.weight"], []
        for words, rows in uploaded(stored):
            self.arrays.append(words)
            node = self._builder.parameter(f"{name}.{rows.start}", TensorType(words.dtype, words.shape))
            attrs = {"packing": PACKINGS[stored.kind], "length": stored.shape[-1]}
            pieces.append((dispatch.apply("unpack", dispatch.from_node(node), **attrs), rows))
        return pieces

    def linear(self, name: str, inputs: int, outputs: int, bias: bool) -> nn.Module:
        layer = _Linear(self._pieces(name))
        if bias:
            layer.offsets = dispatch.from_array(self._weights[f"{name}.bias"].floats())
        return layer

    def experts(self, name: str, count: int, inputs: int, outputs: int) -> nn.Module:
        return _Experts(self._pieces(name))

    def embedding(self, name: str, count: int, width: int) -> nn.Module:
        return _Embedding(self._pieces(name))

    def tied_head(self, embedding: nn.Module, x: Tensor) -> Tensor:
        assert isinstance(embedding, _Embedding)
        return embedding.times(x)

    def norm(self, name: str, size: int, config: Config) -> nn.Module:
        with outside_trace():
            norm = super().norm(name, size, config)
            norm.load_state_dict({key: hy.tensor(self._weights[f"{name}.{key}"].floats()) for key in norm.state_dict()})
        return norm
