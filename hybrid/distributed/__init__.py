"""`torch.distributed` over MPI. Start a script with `mpiexec -n 2 python train.py`; alone, it needs no MPI."""

from hybrid.distributed.collectives import (
    ReduceOp,
    all_gather,
    all_gather_into_tensor,
    all_gather_object,
    all_reduce,
    barrier,
    broadcast,
    broadcast_object_list,
    gather,
    reduce,
)
from hybrid.distributed.group import (
    destroy_process_group,
    get_backend,
    get_rank,
    get_world_size,
    init_process_group,
    is_available,
    is_initialized,
)
from hybrid.distributed.parallel import DistributedDataParallel

__all__ = [
    "DistributedDataParallel", "ReduceOp", "all_gather", "all_gather_into_tensor", "all_gather_object", "all_reduce",
    "barrier", "broadcast", "broadcast_object_list", "destroy_process_group", "gather", "get_backend", "get_rank",
    "get_world_size", "init_process_group", "is_available", "is_initialized", "reduce",
]  # fmt: skip
