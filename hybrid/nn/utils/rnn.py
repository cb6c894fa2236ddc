"""Batches of sequences of unequal lengths, padded or packed."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from hybrid.core import dispatch
from hybrid.ir.base.dtypes import int64
from hybrid.ir.base.errors import ArgumentError, ShapeError
from hybrid.ops import padding
from hybrid.ops.creation import arange, as_tensor
from hybrid.ops.pointwise import where
from hybrid.ops.selection import true_positions
from hybrid.ops.shapes import require_shape, stack
from hybrid.tensors import Tensor

__all__ = [
    "PackedSequence", "pack_padded_sequence", "pack_sequence", "pad_packed_sequence", "pad_sequence",
    "unpack_sequence", "unpad_sequence",
]  # fmt: skip


class PackedSequence(NamedTuple):
    """Step after step, the items of the sequences that still run, longest first. `batch_sizes` counts them."""

    data: Tensor
    batch_sizes: Tensor
    sorted_indices: Tensor | None = None
    unsorted_indices: Tensor | None = None

    def to(self, *targets: Any, **options: Any) -> PackedSequence:
        """Converts or moves the data."""
        return self._replace(data=self.data.to(*targets, **options))

    def cpu(self) -> PackedSequence:
        """The same sequences on the CPU."""
        return self.to("cpu")


def _reordered(x: Tensor, axis: int, order: Tensor | None) -> Tensor:
    return x if order is None else x.index_select(axis, order.to(x.device))


def _running(batch_sizes: Tensor) -> Tensor:
    """[steps, batch]: whether each of the sorted sequences reaches each step."""
    return arange(int(batch_sizes[0]), device=batch_sizes.device) < batch_sizes.unsqueeze(1)


def _filling(x: Tensor, value: float) -> Tensor:
    """In the type of `x`. Beside a float, large integers would round."""
    return as_tensor(value if x.is_floating_point() else int(value), x.dtype, x.device)


def padded(sequence: PackedSequence, value: float = 0.0) -> tuple[Tensor, Tensor]:
    """The items as [steps, batch, ...] in the batch's own order, and [steps, batch, 1] that is true for real ones."""
    data, order = sequence.data, sequence.unsorted_indices
    if order is None and sequence.sorted_indices is not None:
        order = sequence.sorted_indices.argsort()
    running = _running(sequence.batch_sizes).to(data.device)
    rows = _reordered(running.flatten().cumsum(0).view_as(running) - 1, 1, order)
    running = _reordered(running, 1, order)
    items = where(running.view(*running.shape, *[1] * (data.ndim - 1)), data[rows], _filling(data, value))
    return items, running.unsqueeze(2)


def repacked(items: Tensor, like: PackedSequence) -> PackedSequence:
    """The inverse of `padded`, for other items of the same sequences."""
    rows = _reordered(items, 1, like.sorted_indices).flatten(0, 1)
    return like._replace(data=_reordered(rows, 0, true_positions(_running(like.batch_sizes))))


def pack_padded_sequence(
    input: Tensor, lengths: Tensor | Sequence[int], batch_first: bool = False, enforce_sorted: bool = True
) -> PackedSequence:
    """Packs [steps, batch, ...]. With `enforce_sorted`, the lengths must not rise.

    >>> packed = nn.utils.rnn.pack_padded_sequence(hy.tensor([[1, 4], [2, 0], [3, 0]]), [3, 1])
    >>> packed.data, packed.batch_sizes
    (tensor([1, 4, 2, 3]), tensor([2, 1, 1]))
    """
    if input.ndim < 2 or input._type.numel == 0:
        raise ShapeError(f"pack_padded_sequence: expected items with steps and a batch, got {list(input.shape)}")
    items, counts = input.transpose(0, 1) if batch_first else input, as_tensor(lengths, int64).cpu()
    require_shape("pack_padded_sequence: lengths", counts, items.shape[1:2])
    fitting = (counts >= 1) & (counts <= items.shape[0])
    counts = dispatch.checked(counts, fitting, f"pack_padded_sequence: expected lengths from 1 to {items.shape[0]}")
    if enforce_sorted:
        message = "pack_padded_sequence: expected the longest sequence first; pass enforce_sorted=False"
        counts = dispatch.checked(counts, counts[:-1] >= counts[1:], message)
    order = None if enforce_sorted else counts.argsort(descending=True).to(input.device)
    batch_sizes = (arange(int(counts.max()), device="cpu").unsqueeze(1) < counts).sum(1)
    return repacked(items, PackedSequence(items, batch_sizes, order, None if order is None else order.argsort()))


def pad_packed_sequence(
    sequence: PackedSequence, batch_first: bool = False, padding_value: float = 0.0, total_length: int | None = None
) -> tuple[Tensor, Tensor]:
    """The padded items, and the sequences' lengths."""
    if not isinstance(sequence, PackedSequence):
        raise ArgumentError(f"pad_packed_sequence: expected a PackedSequence, got {type(sequence).__name__}")
    items, running = padded(sequence, padding_value)
    if total_length is not None:
        if total_length < items.shape[0]:
            raise ArgumentError(f"total_length: expected at least {items.shape[0]}, got {total_length}")
        items = _lengthened(items, 0, total_length - items.shape[0], padding_value)
    return items.transpose(0, 1) if batch_first else items, running.sum((0, 2)).cpu()


def _lengthened(x: Tensor, before: int, after: int, value: float) -> Tensor:
    return padding.pad(x, [(before, after), *[(0, 0)] * (x.ndim - 1)], _filling(x, value))


def pad_sequence(
    sequences: Iterable[Tensor], batch_first: bool = False, padding_value: float = 0.0, padding_side: str = "right"
) -> Tensor:
    """Stacks sequences of [steps, ...], each padded to the longest.

    >>> nn.utils.rnn.pad_sequence([hy.tensor([1, 2, 3]), hy.tensor([4])], batch_first=True)
    tensor([[1, 2, 3],
            [4, 0, 0]])
    """
    given = list(sequences)
    if not given or not all(isinstance(each, Tensor) and each.ndim for each in given):
        raise ArgumentError("pad_sequence: expected one or more tensors, each with an axis of steps")
    if padding_side not in ("left", "right"):
        raise ArgumentError(f"padding_side: expected 'left' or 'right', got {padding_side!r}")
    longest, left = max(each.shape[0] for each in given), padding_side == "left"
    gaps = [(each.to(given[0].dtype), longest - each.shape[0]) for each in given]
    rows = [_lengthened(each, gap if left else 0, 0 if left else gap, padding_value) for each, gap in gaps]
    return stack(rows, 0 if batch_first else 1)


def unpad_sequence(padded_sequences: Tensor, lengths: Tensor, batch_first: bool = False) -> list[Tensor]:
    """The inverse of `pad_sequence`."""
    rows = padded_sequences.unbind(0 if batch_first else 1)
    return [row[: int(length)] for row, length in zip(rows, lengths, strict=True)]


def pack_sequence(sequences: Sequence[Tensor], enforce_sorted: bool = True) -> PackedSequence:
    """Packs a list of [steps, ...]."""
    return pack_padded_sequence(pad_sequence(sequences), [len(each) for each in sequences], False, enforce_sorted)


def unpack_sequence(packed_sequences: PackedSequence) -> list[Tensor]:
    """The inverse of `pack_sequence`."""
    return unpad_sequence(*pad_packed_sequence(packed_sequences))
