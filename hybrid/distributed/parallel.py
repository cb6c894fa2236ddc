"""A module whose gradients are averaged over the ranks."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from hybrid.autograd.finale import Finale
from hybrid.core import tape
from hybrid.core.capture import active_trace
from hybrid.distributed.collectives import broadcast, gathered
from hybrid.distributed.group import place_in
from hybrid.ir.base.errors import AutogradError
from hybrid.nn.module import Module
from hybrid.ops.creation import zeros_like
from hybrid.ops.reductions import equal
from hybrid.tensors import Tensor
from hybrid.utils.nests import mapped


class DistributedDataParallel(Module):
    """Starts all ranks from rank 0's weights. `backward` through its output ends by averaging the gradients.

    Unused parameters are always found, and the other keywords that tune PyTorch's exchange have no use here.
    """

    def __init__(
        self,
        module: Module,
        device_ids: Any = None,
        output_device: Any = None,
        *,
        broadcast_buffers: bool = True,
        init_sync: bool = True,
        process_group: Any = None,
        bucket_cap_mb: float | None = None,
        find_unused_parameters: bool = False,
        gradient_as_bucket_view: bool = False,
        static_graph: bool = False,
    ) -> None:
        super().__init__()
        self.module, self.broadcast_buffers = module, broadcast_buffers
        self.require_backward_grad_sync = self.require_forward_param_sync = True
        self.__alone = place_in(process_group).size == 1
        if init_sync and not self.__alone:
            for each in (*module.parameters(), *(module.buffers() if broadcast_buffers else ())):
                broadcast(each, 0)

    def forward(self, *args: Any, **options: Any) -> Any:
        if self.__alone or ((trace := active_trace.get()) and trace.inference):
            return self.module(*args, **options)
        if self.broadcast_buffers and self.require_forward_param_sync:
            self.__take_buffers()
        output = self.module(*args, **options)
        self.require_forward_param_sync = tape.grad_mode.get() and self.require_backward_grad_sync
        if not self.require_forward_param_sync:
            return output
        followed = mapped(output, Tensor, Finale(self.__average).following)
        if followed is output and any(each.requires_grad for each in self.parameters()):
            raise AutogradError(
                "DistributedDataParallel finds no tensor with a gradient in the output, so it could not average; "
                f"return tensors, in tuples, lists or dictionaries, not {type(output).__name__}"
            )
        return followed

    def __take_buffers(self) -> None:
        for buffer in self.module.buffers():
            broadcast(first := buffer.detach().clone(), 0)
            if not equal(first, buffer):  # an earlier call may have saved it for backward
                buffer.detach().copy_(first)

    def __average(self) -> None:
        from hybrid.cluster import mpi

        parameters = [each for each in self.parameters() if each.requires_grad]
        used = gathered([each.grad is not None for each in parameters], f"averages {len(parameters)} gradients")
        for parameter, *by_rank in zip(parameters, *used, strict=True):
            if parameter.grad is None and any(by_rank):
                parameter.grad = zeros_like(parameter)
        if any(map(any, used)):
            mpi.average_gradients(parameters)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Calls in this block leave their gradients on this rank, until the next one outside it averages the sum."""
        before, self.require_backward_grad_sync = self.require_backward_grad_sync, False
        try:
            yield
        finally:
            self.require_backward_grad_sync = before
