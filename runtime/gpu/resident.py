"""What a tensor on the GPU holds. This module loads nothing heavy, so that `import hybrid` can know the class."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

from hybrid.ir.base.types import TensorType

if TYPE_CHECKING:
    from hybrid.runtime.gpu.arrays import DeviceArray

View: TypeAlias = tuple[str, Mapping[str, Any]]


class Resident:
    """An array on the GPU, seen through view primitives. Those cost nothing: their readers fold them into indexing."""

    __slots__ = ("array", "type", "views")

    def __init__(self, array: DeviceArray, views: tuple[View, ...] = (), type: TensorType | None = None) -> None:
        self.array, self.views, self.type = array, views, type or TensorType(array.dtype, array.shape)

    @property
    def shape(self) -> tuple[Any, ...]:
        return self.type.shape

    def replace(self, array: DeviceArray) -> None:
        """A write in place. Whatever shared the old array keeps it."""
        self.array, self.views = array, ()
