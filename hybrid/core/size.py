"""A tensor's shape, as users see it."""

from __future__ import annotations

import math
from typing import Any

_item = tuple.__getitem__


class Size(tuple[Any, ...]):
    """A tuple of sizes that knows its count of elements. Its slices and sums are sizes too."""

    __slots__ = ()

    def numel(self) -> Any:
        """The product of the sizes."""
        return math.prod(self)

    def __getitem__(self, key: Any) -> Any:
        return Size(_item(self, key)) if type(key) is slice else _item(self, key)

    def __add__(self, other: Any) -> Size:
        return Size((*self, *other)) if isinstance(other, tuple) else NotImplemented

    def __radd__(self, other: Any) -> Size:
        return Size((*other, *self)) if isinstance(other, tuple) else NotImplemented
