"""Stored tensors that are made from others. As with any, nothing is read until rows are asked for."""

from __future__ import annotations

import threading
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate

import numpy as np

from hybrid.ir.base.dtypes import Array
from hybrid.ir.base.errors import ArgumentError
from hybrid.ir.ops.gguf_types import ENCODINGS, FLOATS
from hybrid.text.files.stored import StoredTensor, decoded

WRITABLE_KINDS = ("F32", "F16", "BF16", "Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0")
_PIECE_ELEMENTS = 1 << 18


def pieces(tensor: StoredTensor) -> list[tuple[int, int]]:
    """Starts and stops of rows that cover the tensor, and that each take little memory."""
    count, step = tensor.row_count, max(1, _PIECE_ELEMENTS // tensor.shape[-1])
    return [(start, min(start + step, count)) for start in range(0, count, step)]


def mapped(tensor: StoredTensor, change: Callable[[Array], Array], shape: tuple[int, ...] = ()) -> StoredTensor:
    """With a function of float32 rows applied to it."""

    def rows(start: int, stop: int) -> Array:
        return np.ascontiguousarray(change(decoded(tensor.rows(start, stop), tensor.kind)), np.float32).view(np.uint8)

    return StoredTensor("F32", shape or tensor.shape, rows)


def outputs(tensor: StoredTensor, start: int, stop: int) -> StoredTensor:
    """A range of a vector's elements, or of the rows of each matrix."""
    if stop - start == (count := tensor.shape[-2:][0]):
        return tensor
    if len(tensor.shape) == 1:
        return mapped(tensor, lambda values: values[:, start:stop], (stop - start,))

    def matrix(first: int) -> StoredTensor:
        shape = stop - start, tensor.shape[-1]
        return StoredTensor(tensor.kind, shape, lambda low, high: tensor.rows(first + low, first + high))

    if len(tensor.shape) == 2:
        return matrix(start)
    return stacked([matrix(first) for first in range(start, tensor.row_count, count)])


def joined(parts: Sequence[StoredTensor]) -> StoredTensor:
    """Vectors of float32, or matrices of one kind and width, one after another."""
    if len(parts) == 1:
        return parts[0]
    kind, shape, _ = parts[0]
    starts = list(accumulate((each.shape[0] for each in parts), initial=0))
    if len(shape) == 1:
        return StoredTensor(
            kind, (starts[-1],), lambda start, stop: np.hstack([each.rows(start, stop) for each in parts])
        )

    def rows(start: int, stop: int) -> Array:
        found = [
            parts[number].rows(max(start - starts[number], 0), min(stop, starts[number + 1]) - starts[number])
            for number in range(bisect_right(starts, start) - 1, bisect_left(starts, stop))
        ]
        return found[0] if len(found) == 1 else np.concatenate(found or [parts[0].rows(0, 0)])

    return StoredTensor(kind, (starts[-1], shape[1]), rows)


def stacked(matrices: Sequence[StoredTensor]) -> StoredTensor:
    """Matrices of one kind and shape, along a new first axis."""
    return joined(matrices)._replace(shape=(len(matrices), *matrices[0].shape))


def reordered(tensor: StoredTensor, order: Array) -> StoredTensor:
    """With the outputs of each head, which are as many as `order` has, taken in that order."""
    size = len(order)
    if len(tensor.shape) == 1:
        return mapped(tensor, lambda values: values.reshape(-1, size)[:, order].reshape(values.shape))

    def rows(start: int, stop: int) -> Array:
        first = start - start % size
        at = np.arange(start - first, stop - first)
        taken: Array = tensor.rows(first, stop + -stop % size)[at - at % size + order[at % size]]
        return taken

    return tensor._replace(rows=rows)


def transposed(tensor: StoredTensor) -> StoredTensor:
    """Of a matrix of floats. Any row needs all of the original, which is kept until as many were read as there are."""
    lock, count = threading.Lock(), tensor.shape[1]
    whole: Array | None = None
    left = 0

    def rows(start: int, stop: int) -> Array:
        nonlocal whole, left
        with lock:
            if whole is None:
                whole, left = tensor.rows(0, tensor.shape[0]).view(f"u{ENCODINGS[tensor.kind].size}"), count
            columns, left = whole[:, start:stop], left - (stop - start)
            if left <= 0:
                whole = None
        return columns.T.copy().view(np.uint8)

    return StoredTensor(tensor.kind, tensor.shape[::-1], rows)


def writable_kind(quantize: object) -> str:
    if not isinstance(quantize, str) or quantize.upper() not in WRITABLE_KINDS:
        raise ArgumentError(f"quantize must be one of {', '.join(WRITABLE_KINDS)}, got {quantize!r}")
    return quantize.upper()


def quantised(name: str, tensor: StoredTensor, kind: str) -> StoredTensor:
    """A weight of the decoder as `kind`. Small ones stay as they are, as do those whose rows are no whole blocks."""
    small = len(tensor.shape) == 1 or name.endswith(("router.weight", "positions.weight"))
    if small or tensor.kind == kind or tensor.shape[-1] % ENCODINGS[kind].elements:
        return tensor

    def rows(start: int, stop: int) -> Array:
        values = decoded(tensor.rows(start, stop), tensor.kind)
        if kind in ("F32", "BF16"):
            return values.astype(FLOATS[kind].numpy, copy=False).view(np.uint8)
        if not np.abs(values).max(initial=0) <= 65504:  # the blocks' scales are float16 too
            raise ArgumentError(f"{name} has values that {kind} cannot hold: they are too large, or not numbers")
        import gguf  # slow to import

        return gguf.quantize(values, gguf.GGMLQuantizationType[kind]).view(np.uint8)

    return StoredTensor(kind, tensor.shape, rows)
