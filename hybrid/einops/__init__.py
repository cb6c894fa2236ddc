"""einops, for our tensors. Import this in place of `einops`, which must be installed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import einops
from einops import EinopsError, asnumpy, einsum, pack, parse_shape, rearrange, reduce, repeat, unpack

from hybrid.core.tensor_base import is_tensor
from hybrid.ops import einsum as contraction
from hybrid.ops import shapes

__all__ = ["EinopsError", "asnumpy", "einsum", "pack", "parse_shape", "rearrange", "reduce", "repeat", "unpack"]


class _Backend(einops._backends.AbstractBackend):
    """einops finds it among the subclasses."""

    framework_name = "hybrid"

    def is_appropriate_type(self, tensor: Any) -> bool:
        return is_tensor(tensor)

    def is_float_type(self, x: Any) -> Any:
        return x.is_floating_point()

    def to_numpy(self, x: Any) -> Any:
        return x.numpy(force=True)

    def reduce(self, x: Any, operation: str, axes: Sequence[int]) -> Any:
        return getattr(x, {"min": "amin", "max": "amax"}.get(operation, operation))(axes)

    def transpose(self, x: Any, axes: Sequence[int]) -> Any:
        return x.permute(axes)

    def stack_on_zeroth_dimension(self, tensors: Sequence[Any]) -> Any:
        return shapes.stack(tensors)

    def add_axis(self, x: Any, new_position: int) -> Any:
        return x.unsqueeze(new_position)

    def add_axes(self, x: Any, n_axes: int, pos2len: dict[int, int]) -> Any:
        for position in pos2len:
            x = x.unsqueeze(position)
        return x.expand([pos2len.get(axis, -1) for axis in range(n_axes)])

    def concat(self, tensors: Sequence[Any], axis: int) -> Any:
        return shapes.cat(tensors, axis)

    def einsum(self, pattern: str, *x: Any) -> Any:
        return contraction.einsum(pattern, *x)
