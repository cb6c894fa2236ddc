"""PyTorch's names for layouts in memory."""

from __future__ import annotations

from enum import Enum
from typing import TYPE_CHECKING

from hybrid.core.layout import CHANNELS_LAST, has_order, like_image, preserved
from hybrid.core.storage import Order
from hybrid.ir.base.errors import ArgumentError, ShapeError

if TYPE_CHECKING:
    from hybrid.tensors import Tensor


class MemoryFormat(Enum):
    """An order of axes in memory. It decides what `stride` reports and what aliases; kernels choose their own."""

    contiguous_format = None
    channels_last = CHANNELS_LAST
    channels_last_3d = (0, 2, 3, 4, 1)
    preserve_format = ()

    def __repr__(self) -> str:
        return f"hybrid.{self.name}"

    __str__ = __repr__


class Layout(Enum):
    """Whether a tensor holds every element, or lists some."""

    strided = "strided"
    sparse_coo = "sparse_coo"

    def __repr__(self) -> str:
        return f"hybrid.{self.name}"

    __str__ = __repr__


memory_format = MemoryFormat
contiguous_format, channels_last, channels_last_3d, preserve_format = MemoryFormat
strided, sparse_coo = Layout


def order_for(x: Tensor, format: MemoryFormat | None) -> Order:
    """The order of a copy of `x` in that format."""
    if format is None or format is preserve_format:
        return preserved(x)
    if not isinstance(format, MemoryFormat):
        raise ArgumentError(f"memory_format: expected one of {', '.join(map(repr, MemoryFormat))}, got {format!r}")
    order: Order = format.value
    if order and len(order) != x.ndim:
        raise ShapeError(f"{format} takes {len(order)} axes, got shape {list(x.shape)}")
    return order


def counts_as(x: Tensor, format: MemoryFormat) -> bool:
    """Whether `to` has no copy to make. As in PyTorch, all that is not like an image counts as row-major."""
    order = order_for(x, format)
    if format is preserve_format:
        return True
    is_volume = x.ndim == 5 and has_order(x, channels_last_3d.value) and not has_order(x, None)
    return order == (channels_last_3d.value if is_volume else like_image(x))
