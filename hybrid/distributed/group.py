"""The one process group: all the ranks of the MPI job."""

from __future__ import annotations

import os
from typing import Any

from hybrid.cluster import launchers
from hybrid.core import job
from hybrid.ir.base.errors import ArgumentError, DeviceError, UnsupportedError


def init_process_group(
    backend: str | None = None,
    init_method: str | None = None,
    timeout: Any = None,
    world_size: int = -1,
    rank: int = -1,
    *,
    device_id: Any = None,
) -> None:
    """Joins the job that `mpiexec` started, or makes one of this process alone.

    MPI connects the ranks, whatever `backend` and `init_method` say, and `timeout` is not enforced. The variables
    RANK, WORLD_SIZE and LOCAL_RANK are set, as `torchrun` sets them.
    """
    if job.place is not None:
        raise ArgumentError("there is a process group already")
    place, local_rank = job.Place(0, 1), 0
    if launchers.may_have_company():
        from hybrid.cluster import mpi

        place, local_rank = job.Place(mpi.get_rank(), mpi.get_world_size()), mpi.local_rank()
    for name, asked, actual in (("WORLD_SIZE", world_size, place.size), ("RANK", rank, place.rank)):
        claimed = os.environ.get(name, actual) if asked == -1 else asked
        if str(claimed) != str(actual):
            raise DeviceError(
                f"the script expects a {name.lower()} of {claimed}, but this is rank {place.rank} of {place.size}; "
                "start the ranks with mpiexec, not with torchrun or spawn"
            )
    os.environ.update(RANK=str(place.rank), WORLD_SIZE=str(place.size), LOCAL_RANK=str(local_rank))
    job.place = place


def place_in(group: Any) -> job.Place:
    if group is not None:
        raise UnsupportedError(f"group: expected None, which is all ranks, got {group!r}")
    return job.joined()


def destroy_process_group(group: Any = None) -> None:
    """Leaves the group."""
    place_in(group)
    job.place = None


def is_available() -> bool:
    """True, since a process that runs alone needs no MPI."""
    return True


def is_initialized() -> bool:
    """Whether there is a process group."""
    return job.place is not None


def get_rank(group: Any = None) -> int:
    """This process's number, from 0."""
    return place_in(group).rank


def get_world_size(group: Any = None) -> int:
    """The count of processes."""
    return place_in(group).size


def get_backend(group: Any = None) -> str:
    """Always "mpi"."""
    place_in(group)
    return "mpi"
