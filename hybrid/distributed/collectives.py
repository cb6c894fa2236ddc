"""Exchanges in which all ranks take part. Each has ended when it returns, and none has a gradient."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import Any

import numpy as np

from hybrid.core.capture import note_effect
from hybrid.distributed.group import place_in
from hybrid.ir.base.dtypes import bool_, float32
from hybrid.ir.base.errors import ArgumentError, DTypeError, ShapeError
from hybrid.ops.creation import from_numpy
from hybrid.tensors import Tensor


class ReduceOp(enum.Enum):
    """How the ranks' values combine."""

    SUM, AVG, PRODUCT, MIN, MAX = "SUM", "AVG", "PROD", "MIN", "MAX"


class Work:
    """What `async_op=True` gives: an exchange that has ended."""

    def wait(self, timeout: Any = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True


def _done(async_op: bool) -> Work | None:
    return Work() if async_op else None


def _elements(tensor: Tensor) -> Any:
    """A row-major copy on the host."""
    if not isinstance(tensor, Tensor):
        raise ArgumentError(f"expected a tensor, got {type(tensor).__name__}")
    note_effect("an exchange between ranks")
    return np.array(tensor.detach().cpu().numpy(), order="C")


def _rank(name: str, rank: int, group: Any) -> int:
    if not 0 <= rank < place_in(group).size:
        raise ArgumentError(f"{name}: expected a rank from 0 to {place_in(group).size - 1}, got {rank}")
    return rank


def _fill(targets: Sequence[Tensor], arrays: Sequence[Any]) -> None:
    expected, found = ([tuple(each.shape) for each in side] for side in (arrays, targets))
    if found != expected:
        raise ShapeError(f"expected tensors of the shapes {expected} to fill, got {found}")
    for target, array in zip(targets, arrays, strict=True):
        target.detach().copy_(from_numpy(array))


def gathered(value: Any, doing: str, group: Any = None) -> list[Any]:
    """Each rank's value."""
    if place_in(group).size == 1:
        return [value]
    from hybrid.cluster import mpi

    return mpi.gathered(value, doing)


def _reduced(tensor: Tensor, op: ReduceOp, group: Any) -> Any:
    values, size = _elements(tensor), place_in(group).size
    if not isinstance(op, ReduceOp):
        raise ArgumentError(f"op: expected a ReduceOp, got {op!r}")
    if op is ReduceOp.AVG and not tensor.is_floating_point():
        raise DTypeError(f"ReduceOp.AVG needs a floating-point tensor, got {tensor.dtype}")
    if size == 1:
        return values
    from hybrid.cluster import mpi

    if tensor.dtype is bool_ or (tensor.is_floating_point() and tensor.dtype.itemsize < 4):  # MPI cannot add these
        values = _elements(tensor.to(float32))
    return np.asarray(mpi.reduced(values, "SUM") / size) if op is ReduceOp.AVG else mpi.reduced(values, op.value)


def all_reduce(tensor: Tensor, op: ReduceOp = ReduceOp.SUM, group: Any = None, async_op: bool = False) -> Work | None:
    """Replaces the tensor, on every rank, by the combination of all."""
    _fill([tensor], [_reduced(tensor, op, group)])
    return _done(async_op)


def reduce(
    tensor: Tensor, dst: int, op: ReduceOp = ReduceOp.SUM, group: Any = None, async_op: bool = False
) -> Work | None:
    """Replaces the tensor, on rank `dst`, by the combination of all."""
    total = _reduced(tensor, op, group)
    if place_in(group).rank == _rank("dst", dst, group):
        _fill([tensor], [total])
    return _done(async_op)


def broadcast(tensor: Tensor, src: int, group: Any = None, async_op: bool = False) -> Work | None:
    """Replaces the tensor by that of rank `src`."""
    values, src = _elements(tensor), _rank("src", src, group)
    if place_in(group).size > 1:
        from hybrid.cluster import mpi

        _fill([tensor], [mpi.received(values, src)])
    return _done(async_op)


def all_gather(tensor_list: Sequence[Tensor], tensor: Tensor, group: Any = None, async_op: bool = False) -> Work | None:
    """Fills the list's tensors with those of the ranks."""
    _fill(tensor_list, gathered(_elements(tensor), "gathers a tensor", group))
    return _done(async_op)


def all_gather_into_tensor(
    output_tensor: Tensor, input_tensor: Tensor, group: Any = None, async_op: bool = False
) -> Work | None:
    """Fills the output with the ranks' tensors, joined or stacked along the first axis."""
    parts = gathered(_elements(input_tensor), f"gathers a {input_tensor._type} tensor", group)
    _fill([output_tensor], [np.stack(parts) if output_tensor.ndim > input_tensor.ndim else np.concatenate(parts)])
    return _done(async_op)


def gather(
    tensor: Tensor, gather_list: Sequence[Tensor] | None = None, dst: int = 0, group: Any = None, async_op: bool = False
) -> Work | None:
    """Fills the list's tensors, on rank `dst`, with those of the ranks."""
    parts = gathered(_elements(tensor), f"gathers a tensor at rank {dst}", group)
    if place_in(group).rank == _rank("dst", dst, group):
        _fill(gather_list or [], parts)
    return _done(async_op)


def all_gather_object(object_list: list[Any], obj: Any, group: Any = None) -> None:
    """Fills the list with the ranks' objects, which travel as pickles."""
    if len(object_list) != place_in(group).size:
        raise ShapeError(f"expected a list with a place for each of {place_in(group).size} ranks")
    object_list[:] = gathered(obj, "gathers an object", group)


def broadcast_object_list(object_list: list[Any], src: int = 0, group: Any = None) -> None:
    """Replaces the list's objects by those of rank `src`, which travel as pickles."""
    own = object_list if place_in(group).rank == _rank("src", src, group) else None
    object_list[:] = gathered(own, f"takes {len(object_list)} objects from rank {src}", group)[src]


def barrier(group: Any = None, async_op: bool = False, device_ids: Any = None) -> Work | None:
    """Waits for all ranks."""
    gathered(None, "waits at a barrier", group)
    return _done(async_op)
