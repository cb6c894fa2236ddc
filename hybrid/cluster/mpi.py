"""Synchronous data parallelism over MPI. Start a script with `mpiexec -n 2 python train.py`.

Importing this module joins the job. From then on, a rank that raises an exception or exits while the others
still train ends the whole job.
"""

from __future__ import annotations

import atexit
import sys
import zlib
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from mpi4py import MPI

from hybrid.autograd import no_grad
from hybrid.cluster import launchers
from hybrid.compiler.steps.recording import StepTrace
from hybrid.core import dispatch
from hybrid.core.capture import active_trace, note_effect
from hybrid.ir.base.dtypes import Array, float32, float64
from hybrid.ir.base.errors import ArgumentError, DeviceError, DTypeError
from hybrid.nn.module import Module
from hybrid.ops.creation import from_numpy
from hybrid.ops.shapes import cat
from hybrid.tensors import Tensor
from hybrid.utils.data import Subset

__all__ = ["average", "average_gradients", "broadcast_weights", "get_rank", "get_world_size", "shard"]

_world = MPI.COMM_WORLD.Dup()  # so that our messages never meet the script's own
_EXITING = -1


def get_rank() -> int:
    """This process's number in the job, from 0."""
    return _world.Get_rank()


def get_world_size() -> int:
    """The number of processes in the job, which is 1 without a launcher."""
    return _world.Get_size()


def local_rank() -> int:
    """This rank's number among those on its machine."""
    machines = gathered(MPI.Get_processor_name(), "joins the process group")
    return machines[: get_rank()].count(machines[get_rank()])


def shard(dataset: Any) -> Subset:
    """Every n-th sample, for this rank out of n. Up to n - 1 come twice, so that all take equally many steps."""
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise ArgumentError(f"expected a dataset with a length and indices, got {type(dataset).__name__}")
    samples, ranks = len(dataset), get_world_size()
    if samples < ranks:
        raise ArgumentError(f"{samples} samples are too few for {ranks} ranks")
    return Subset(dataset, [index % samples for index in range(get_rank(), samples + -samples % ranks, ranks)])


def broadcast_weights(model: Module) -> None:
    """Gives every rank the parameters and buffers of rank 0."""
    if not isinstance(model, Module):
        raise ArgumentError(f"expected a module, got {type(model).__name__}")
    note_effect("broadcasting weights")
    tensors = [*model.parameters(), *model.buffers()]
    _meet(f"broadcast {[str(each._type) for each in tensors]}", "broadcasts weights")
    with no_grad():
        for tensor in tensors:
            values = tensor.detach().cpu().numpy().copy()
            _world.Bcast(values.reshape(-1).view(np.uint8))
            tensor.copy_(from_numpy(values))


def average_gradients(parameters: Iterable[Tensor]) -> None:
    """Replaces each gradient by its mean over the ranks, in one all-reduce. Call it right after `backward`."""
    if isinstance(parameters, Module) or not isinstance(parameters, Iterable):
        raise ArgumentError(f"expected tensors, as model.parameters() gives, got {type(parameters).__name__}")
    owners = {number: each for number, each in enumerate(parameters) if each.grad is not None}
    if not owners:
        raise ArgumentError("no parameter has a gradient; average_gradients(model.parameters()) comes after backward")
    gradients = [each.grad for each in owners.values() if each.grad is not None]
    for owner, mean in zip(owners.values(), _means(gradients, f"gradients {list(owners)}"), strict=True):
        owner.grad = mean


def average(tensor: Tensor) -> Tensor:
    """A tensor's mean over the ranks, such as a loss to report. No gradient flows through it."""
    if not (isinstance(tensor, Tensor) and tensor.is_floating_point()):
        raise DTypeError(f"expected a floating-point tensor, got {getattr(tensor, 'dtype', type(tensor).__name__)}")
    return _means([tensor], "a tensor")[0]


def _means(tensors: Sequence[Tensor], what: str) -> list[Tensor]:
    signature, count = f"average {what} {[str(each._type) for each in tensors]}", len(tensors)

    def all_reduce(values: Array) -> Array:
        _meet(signature, f"averages {count} tensors of {values.size:,} elements")
        total = np.empty_like(values)
        _world.Allreduce(values, total)
        return total

    wide = float64 if any(each.dtype is float64 for each in tensors) else float32
    flat = cat([each.detach().reshape(-1).to(wide) for each in tensors])
    if isinstance(trace := active_trace.get(), StepTrace) and flat.device.type == "cpu":
        total = dispatch.from_node(trace.on_host(all_reduce, signature, dispatch.value_of(flat)))
    else:
        note_effect("averaging over ranks")
        total = from_numpy(all_reduce(flat.cpu().numpy())).to(flat.device)
    ends = accumulate(each.numel() for each in tensors)
    return [
        (total[end - each.numel() : end] / get_world_size()).reshape(each.shape).to(each.dtype)
        for each, end in zip(tensors, ends, strict=True)
    ]


def gathered(value: Any, doing: str) -> list[Any]:
    _meet(doing, doing)
    return _world.allgather(value)


def reduced(values: Array, operation: str) -> Array:
    _meet(f"{operation} {values.dtype}{values.shape}", f"reduces {values.size:,} elements")
    total = np.empty_like(values)
    _world.Allreduce(values, total, getattr(MPI, operation))
    return total


def received(values: Array, source: int) -> Array:
    """The row-major array, filled with that of rank `source`."""
    _meet(f"broadcast {source} {values.dtype}{values.shape}", f"takes a tensor from rank {source}")
    _world.Bcast(values.reshape(-1).view(np.uint8), source)
    return values


def _intentions(own: int) -> list[int]:
    everyone = np.empty(get_world_size(), np.int64)
    _world.Allgather(np.array([own], np.int64), everyone)
    return [int(each) for each in everyone]


def _meet(signature: str, doing: str) -> None:
    """MPI would hang, or add up unrelated numbers, if the ranks were not about to do the same."""
    own = zlib.crc32(signature.encode())
    for rank, other in enumerate(_intentions(own)):
        if other != own:
            instead = "has exited" if other == _EXITING else "does something else, or has other tensors"
            raise DeviceError(f"rank {get_rank()} {doing}, but rank {rank} {instead}")


def _abort() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    MPI.COMM_WORLD.Abort(1)


def _on_exception(*exception: Any) -> None:
    _print_exception(*exception)
    _abort()


def _on_exit() -> None:
    if not MPI.Is_finalized() and set(_intentions(_EXITING)) != {_EXITING}:
        print(f"rank {get_rank()} exited while other ranks still train, so the job ends", file=sys.stderr)
        _abort()


def _refuse_foreign_launcher() -> None:
    """MPI starts as a job of one under a launcher that it cannot talk to, and every process would train alone."""
    if sign := launchers.sign_of_company():
        library = MPI.get_vendor()[0]
        raise DeviceError(
            f"this process is one of several ({sign}), but {library}, which mpi4py loaded, sees it alone; "
            f"start the job with {library}'s own mpiexec, or set MPI4PY_LIBMPI to the launcher's library"
        )


if get_world_size() == 1:
    _refuse_foreign_launcher()
else:
    _print_exception, sys.excepthook = sys.excepthook, _on_exception
    atexit.register(_on_exit)
