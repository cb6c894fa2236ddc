"""From samples to a batch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hybrid.ir.base.dtypes import float64
from hybrid.ir.base.errors import DTypeError, ShapeError
from hybrid.ops.creation import as_tensor, tensor
from hybrid.ops.shapes import stack
from hybrid.tensors import Tensor
from hybrid.utils.nests import from_pytorch, like


def default_collate(batch: Sequence[Any]) -> Any:
    """Stacks samples along a new first axis, through tuples, lists and dictionaries. PyTorch's tensors become ours."""
    return _collated(from_pytorch(batch))


def _collated(batch: Sequence[Any]) -> Any:
    first = batch[0]
    if isinstance(first, Tensor | np.ndarray):
        return stack([as_tensor(each) for each in batch])
    if isinstance(first, int | float | np.number | np.bool_):
        return tensor(batch, dtype=float64 if isinstance(first, float) else None)
    if isinstance(first, str | bytes):
        return batch
    if isinstance(first, Mapping):
        return like(first, {key: _collated([each[key] for each in batch]) for key in first})
    if not isinstance(first, Sequence):
        raise DTypeError(f"expected tensors, arrays, numbers, strings or containers, got {type(first).__name__}")
    if len({len(each) for each in batch}) != 1:
        raise ShapeError(f"expected samples of one length, got lengths {sorted({len(each) for each in batch})}")
    return _as_container(first, [_collated(field) for field in zip(*batch, strict=True)])


def _as_container(sample: Any, fields: list[Any]) -> Any:
    """A plain tuple becomes a list, as in PyTorch."""
    return fields if isinstance(sample, tuple) and not hasattr(sample, "_fields") else like(sample, fields)


def default_convert(data: Any) -> Any:
    """One sample with tensors in place of its arrays, as a loader gives it with `batch_size=None`."""
    if isinstance(data, np.ndarray | np.generic) and data.dtype.kind not in "OSU":
        return as_tensor(np.asarray(data))
    if isinstance(data, Mapping):
        return like(data, {key: default_convert(each) for key, each in data.items()})
    if isinstance(data, Sequence) and not isinstance(data, str | bytes):
        return _as_container(data, [default_convert(each) for each in data])
    return from_pytorch(data)
