"""Embedding tables."""

from __future__ import annotations

from typing import Any

from hybrid.core.devices import DeviceLike
from hybrid.ir.base.dtypes import DType
from hybrid.ir.base.errors import OutOfRangeError
from hybrid.nn import functional as F
from hybrid.nn import init
from hybrid.nn.module import Module
from hybrid.nn.parameter import Parameter
from hybrid.ops.creation import zeros
from hybrid.ops.shapes import require_shape
from hybrid.tensors import Tensor


class _Table(Module):
    def reset_parameters(self) -> None:
        """Draws the rows anew, as for a new layer."""
        init.normal_(self.weight)
        self._fill_padding_idx_with_zero()

    def _fill_padding_idx_with_zero(self) -> None:
        if self.padding_idx is not None:
            self.weight.detach()[self.padding_idx] = 0


def _create(
    table: _Table, shape: tuple[int, int], padding: int | None, given: Tensor | None, device: DeviceLike, dtype: Any
) -> None:
    if padding is not None and not -shape[0] <= padding < shape[0]:
        raise OutOfRangeError(f"padding_idx {padding} is out of range for {shape[0]} embeddings")
    table.num_embeddings, table.embedding_dim = shape
    table.padding_idx = None if padding is None else padding % shape[0]
    table.weight = Parameter(zeros(shape, device=device, dtype=dtype) if given is None else given)
    require_shape("the embeddings", table.weight, shape)
    if given is None:
        table.reset_parameters()


class Embedding(_Table):
    """A table of trained rows, which indices look up.

    >>> nn.Embedding(100, 8)(hy.tensor([[3, 1, 4]])).shape
    (1, 3, 8)
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: Tensor | None = None,
        _freeze: bool = False,
        device: DeviceLike = None,
        dtype: DType | None = None,
    ) -> None:
        self.max_norm, self.norm_type = max_norm, norm_type
        self.scale_grad_by_freq, self.sparse = scale_grad_by_freq, sparse
        _create(self, (num_embeddings, embedding_dim), padding_idx, _weight, device, dtype)
        self.weight.requires_grad_(not _freeze)

    @classmethod
    def from_pretrained(cls, embeddings: Tensor, freeze: bool = True, *args: Any, **options: Any) -> Any:
        """A table that shares `embeddings`. The other arguments are the constructor's, from `padding_idx` on."""
        options |= {"_weight": embeddings, "_freeze": freeze}
        return cls(embeddings.size(0), embeddings.size(-1), *args, **options)

    def forward(self, input: Tensor) -> Tensor:
        options = self.max_norm, self.norm_type, self.scale_grad_by_freq, self.sparse
        return F.embedding(input, self.weight, self.padding_idx, *options)


class EmbeddingBag(_Table):
    """The sums, means or maxima of bags of a table's rows.

    >>> nn.EmbeddingBag(10, 4)(hy.tensor([1, 2, 3, 4, 5]), offsets=hy.tensor([0, 2])).shape
    (2, 4)
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        _weight: Tensor | None = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        device: DeviceLike = None,
        dtype: DType | None = None,
    ) -> None:
        self.max_norm, self.norm_type, self.scale_grad_by_freq = max_norm, norm_type, scale_grad_by_freq
        self.mode, self.sparse, self.include_last_offset = mode, sparse, include_last_offset
        _create(self, (num_embeddings, embedding_dim), padding_idx, _weight, device, dtype)

    @classmethod
    def from_pretrained(cls, embeddings: Tensor, freeze: bool = True, **options: Any) -> Any:
        """A table that shares `embeddings`. The options are the constructor's."""
        return cls(embeddings.size(0), embeddings.size(-1), _weight=embeddings, **options).requires_grad_(not freeze)

    def forward(self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        options = self.max_norm, self.norm_type, self.scale_grad_by_freq, self.mode, self.sparse
        ends = self.include_last_offset, self.padding_idx
        return F.embedding_bag(input, self.weight, offsets, *options, per_sample_weights, *ends)
