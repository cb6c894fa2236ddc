"""16-bit tensors are `widened` where a sum, a count or a square would overflow, and the result is narrowed again."""

from __future__ import annotations

from hybrid.tensors import Tensor


def narrowed(result: Tensor, first: Tensor, second: Tensor | None = None) -> Tensor:
    """What was worked out from `widened` operands, back in their type if they share one of 16 bits."""
    dtype = first._type.dtype
    return result.to(dtype) if dtype.is_half and (second is None or second.dtype is dtype) else result
