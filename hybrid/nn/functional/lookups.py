"""Rows of embedding tables, alone or in bags."""

from __future__ import annotations

from hybrid.autograd import looked_up
from hybrid.core import dispatch, fused, tape
from hybrid.core.stops import with_own_gradient
from hybrid.ir.base.errors import ArgumentError, OutOfRangeError, ShapeError
from hybrid.nn.functional.half import narrowed
from hybrid.ops import indexing
from hybrid.ops.creation import arange
from hybrid.ops.pointwise import where
from hybrid.ops.promotion import widened
from hybrid.ops.shapes import cat, require_shape
from hybrid.tensors import Tensor


@fused.fused(
    lambda position, rank: () if position else range(rank), lambda index, table: index.numel() * table.shape[1]
)
def _embedding(index: Tensor, table: Tensor) -> Tensor:
    return dispatch.apply("take", table, index, axis=0)


def _shorten(table: Tensor, index: Tensor, max_norm: float, norm_type: float) -> None:
    with tape.recording(False):
        rows = _embedding(index, table)
        norms = rows.norm(norm_type, -1, True)
        table[index] = where(norms > max_norm, rows * (max_norm / (norms + 1e-7)), rows)


def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """The rows of `weight` at `input`. The row at `padding_idx` gets no gradient.

    Rows longer than `max_norm` are first shortened in place. With `sparse`, the same gradient is still stored densely.
    """
    if weight.ndim != 2:
        raise ShapeError(f"embedding: expected a table of 2 axes, got shape {list(weight.shape)}")
    index, count = indexing.as_index(input), weight.shape[0]
    if padding_idx is not None and not -count <= padding_idx < count:
        raise OutOfRangeError(f"padding_idx {padding_idx} is out of range for {count} embeddings")
    if max_norm is not None:
        _shorten(weight, index, max_norm, norm_type)
    rows = _embedding(index, weight)
    if sparse:
        looked_up.note(weight, index, rows)
    if padding_idx is None and not scale_grad_by_freq:
        return rows
    return steered(rows, index, count, padding_idx, scale_grad_by_freq)


@with_own_gradient
def steered(rows: Tensor, index: Tensor, count: int, padding_idx: int | None, scale_grad_by_freq: bool) -> Tensor:
    """The same rows, with an embedding's gradient."""
    if scale_grad_by_freq and rows.requires_grad:
        uses = index.new_zeros(count).scatter_add(0, index.flatten(), index.new_ones(index.numel()))
        rows = rows.detach() + narrowed(widened(rows - rows.detach()) / uses[index].unsqueeze(-1), rows)
    if padding_idx is None or not rows.requires_grad:
        return rows
    return where((index == padding_idx % count).unsqueeze(-1), rows.detach(), rows)


def _bag_numbers(input: Tensor, offsets: Tensor | None, include_last_offset: bool) -> tuple[Tensor, int]:
    """The bag of each index, and the count of bags. Indices past a last offset get that count."""
    if input.ndim == 2 and offsets is None:
        return arange(input.shape[0], device=input.device).repeat_interleave(input.shape[1]), input.shape[0]
    if input.ndim != 1 or offsets is None or offsets.ndim != 1:
        raise ShapeError("embedding_bag: expected a matrix of indices, or a vector of them with a vector of offsets")
    starts = indexing.as_index(offsets)
    valid = (starts[:1] == 0).all() & (starts[:-1] <= starts[1:]).all() & (starts <= input.shape[0]).all()
    starts = dispatch.checked(starts, valid, "embedding_bag: expected offsets that rise from 0 within the indices")
    opened = starts.new_zeros(input.shape[0] + 1).scatter_add(0, starts, starts.new_ones(starts.shape))
    return opened.cumsum(0)[:-1] - 1, starts.shape[0] - include_last_offset


def _bag_maxima(rows: Tensor, bags: Tensor, count: int) -> Tensor:
    """The first of equal values takes the gradient. An empty bag picks a row of zeros."""
    size, shape = rows.shape[0], (count + 1, rows.shape[1])
    values, places = rows.detach(), arange(size, device=rows.device).unsqueeze(1)
    peaks = indexing.scatter_elements(values.new_full(shape, rows.dtype.limits[0]), 0, bags, values, "maximum")
    found = where((values == peaks.gather(0, bags)) | values.isnan(), places, size)
    first = indexing.scatter_elements(bags.new_full(shape, size), 0, bags, found, "minimum")[:count]
    return cat([rows, rows.new_zeros(1, shape[1])]).gather(0, first)


def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    """The "sum", "mean" or "max" of each bag's rows. A bag is a row of `input`, or starts at one of `offsets`."""
    if mode not in ("sum", "mean", "max") or (per_sample_weights is not None and mode != "sum"):
        raise ArgumentError(f"mode: expected 'sum', or without per_sample_weights 'mean' or 'max', got {mode!r}")
    if scale_grad_by_freq:
        raise ArgumentError("embedding_bag: scale_grad_by_freq is not supported")
    bags, count = _bag_numbers(input, offsets, include_last_offset)
    rows = embedding(input.flatten(), weight, padding_idx, max_norm, norm_type, sparse=sparse)
    if padding_idx is not None:
        bags = bags.masked_fill(input.flatten() == padding_idx % weight.shape[0], count)
    if per_sample_weights is not None:
        require_shape("embedding_bag: per_sample_weights", per_sample_weights, input.shape)
        rows = rows * per_sample_weights.reshape(-1, 1)
    spread = bags.unsqueeze(1).expand_as(rows)
    if mode == "max":
        return _bag_maxima(rows, spread, count)
    wide = widened(rows)
    sums = wide.new_zeros(count + 1, rows.shape[1]).scatter_add(0, spread, wide)[:count]
    if mode == "sum":
        return narrowed(sums, rows)
    sizes = bags.new_zeros(count + 1).scatter_add(0, bags, bags.new_ones(bags.shape))[:count]
    return narrowed(sums / sizes.clamp(min=1).unsqueeze(1), rows)
