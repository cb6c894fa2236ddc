"""Finding and counting values."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from hybrid.core import dispatch
from hybrid.ir.base.dtypes import float32, float64, int32, int64
from hybrid.ir.base.errors import ArgumentError, DTypeError, ShapeError
from hybrid.ops import creation, indexing, selection, shapes
from hybrid.ops.pointwise import where
from hybrid.ops.promotion import Operand, promoted
from hybrid.ops.scattering import index_add

if TYPE_CHECKING:
    from hybrid.tensors import Tensor

_DYNAMIC_BITS = 32  # a search covers a dynamic length of up to this many bits


def searchsorted(
    sorted_sequence: Tensor,
    input: Operand,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    """Where each value would go in the sorted last axis: before its equals, or with `right` after them.

    >>> hy.searchsorted(hy.tensor([10, 20, 30]), hy.tensor([5, 20, 25]))
    tensor([0, 1, 2])
    """
    if side not in (None, "left", "right") or (right and side == "left"):
        raise ArgumentError(f"searchsorted: expected the side 'left' or 'right', in line with right, got {side!r}")
    if sorter is not None:
        shapes.require_shape("searchsorted: sorter", sorter, sorted_sequence._type.shape)
    ordered = sorted_sequence if sorter is None else indexing.gather(sorted_sequence, -1, sorter)
    ordered, values = (each.detach() for each in promoted(ordered, input))
    if ordered.ndim != 1:
        shapes.require_shape("searchsorted", values, (*ordered._type.shape[:-1], *(values._type.shape[-1:] or (1,))))
    length = ordered._type.shape[-1]
    padded = shapes.cat([ordered.new_zeros((*ordered._type.shape[:-1], 1)), ordered], -1)
    passed = creation.zeros(values._type.shape, dtype=int64, device=ordered.device)
    for bit in reversed(range(length.bit_length() if isinstance(length, int) else _DYNAMIC_BITS)):
        further = (passed + (1 << bit)).minimum(length)
        met = dispatch.apply("take", padded, further, axis=0) if padded.ndim == 1 else padded.gather(-1, further)
        passed = where(met > values if right or side == "right" else met >= values, passed, further)
    return passed.to(int32) if out_int32 else passed


def bucketize(input: Operand, boundaries: Tensor, *, out_int32: bool = False, right: bool = False) -> Tensor:
    """The bucket of each value, among sorted boundaries."""
    if boundaries.ndim != 1:
        raise ShapeError(f"bucketize: expected 1-D boundaries, got shape {list(boundaries.shape)}")
    return searchsorted(boundaries, input, out_int32=out_int32, right=right)


def isin(elements: Operand, test_elements: Operand, *, assume_unique: bool = False, invert: bool = False) -> Tensor:
    """Whether each element is among the test elements. It needs neither to be unique."""
    values, pool = promoted(elements, test_elements)
    pool = pool.flatten()
    ordered = (where(pool.isnan(), math.inf, pool) if pool.is_floating_point() else pool).sort().values
    found = searchsorted(ordered, values, right=True) > searchsorted(ordered, values)
    if pool.is_floating_point():  # NaNs were sorted as infinities
        found = where(values == math.inf, (pool == math.inf).any(), found)
    return ~found if invert else found


def bincount(input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    """How often each integer from 0 occurs, or the sum of its weights.

    >>> hy.bincount(hy.tensor([0, 2, 2]))
    tensor([1, 0, 2])
    """
    if input.ndim != 1 or minlength < 0:
        raise ArgumentError(f"bincount: expected 1 axis and minlength >= 0, got {list(input.shape)} and {minlength}")
    index = indexing.as_index(input)
    length = selection.size_of(shapes.cat([index + 1, index.new_full((1,), minlength)]).amax())
    amounts = creation.ones_like(index) if weights is None else weights.detach()
    if weights is not None and weights.dtype is not float32:
        amounts = amounts.to(float64)
    return index_add(amounts.new_zeros(length), 0, index, amounts)


def histc(input: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    """Counts in equal bins from `min` to `max`. If those are equal, the data's own extremes serve."""
    if not input.dtype.is_floating_point:
        raise DTypeError(f"histc: expected a floating-point tensor, got {input.dtype}")
    if bins < 1 or min > max:
        raise ArgumentError(f"histc: expected bins >= 1 and min <= max, got {bins}, {min} and {max}")
    x = input.detach().flatten()
    low, high = (x.amin(), x.amax()) if min == max and x._type.numel != 0 else (x.new_tensor(min), x.new_tensor(max))
    low, high = where(low == high, low - 1, low), where(low == high, high + 1, high)
    low = dispatch.checked(low, (high - low).isfinite(), "histc: expected a finite range")
    inside = (x >= low) & (x <= high)
    places = where(inside, (x - low) * bins / (high - low), 0).long().clamp(max=bins - 1)
    return index_add(places.new_zeros(bins), 0, places, inside.long()).to(x.dtype)
