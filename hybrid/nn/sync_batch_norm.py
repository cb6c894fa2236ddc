"""Batch norm over the batches of several processes."""

from __future__ import annotations

import sys
from typing import Any

from hybrid.autograd.function import Function
from hybrid.core import tape
from hybrid.core.devices import DeviceLike
from hybrid.ir.base.dtypes import DType
from hybrid.ir.base.errors import ShapeError
from hybrid.nn.module import Module
from hybrid.nn.norms import _BatchNorm
from hybrid.tensors import Tensor

_DISTRIBUTED = "hybrid.distributed"  # a script that has not imported it is in no group


class _Total(Function):
    """The sum over the processes. Every process's loss depends on it, so its gradient is such a sum too."""

    @staticmethod
    def forward(ctx: Any, share: Tensor, group: Any) -> Tensor:
        ctx.group, total = group, share.clone()
        sys.modules[_DISTRIBUTED].all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Total.apply(gradient, ctx.group), None


class SyncBatchNorm(_BatchNorm):
    """In training, takes its statistics from all processes of `hybrid.distributed`. Alone, it is a plain batch norm."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        device: DeviceLike = None,
        dtype: DType | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype, bias=bias)
        self.process_group = process_group

    def _check_input_dim(self, input: Tensor) -> None:
        if input.ndim < 2 or input.shape[1] != self.num_features:
            raise ShapeError(f"SyncBatchNorm: expected [batch, {self.num_features}, ...], got {list(input.shape)}")

    def forward(self, input: Tensor) -> Tensor:
        job, group = sys.modules.get(_DISTRIBUTED), self.process_group
        if not (self.training and job and job.is_initialized() and job.get_world_size(group) > 1):
            return super().forward(input)
        self._check_input_dim(input)
        x = (input.float() if input.dtype.is_half else input).movedim(1, -1)
        rows = x.flatten(0, -2)
        count = _Total.apply(x.new_full((1,), rows.shape[0]), group)
        mean = _Total.apply(rows.sum(0), group) / count
        variance = _Total.apply((rows - mean).square().sum(0), group) / count
        if self.running_mean is not None and self.running_var is not None and self.num_batches_tracked is not None:
            with tape.recording(False):
                batches = self.num_batches_tracked.add_(1)
                momentum = 1 / batches.to(x.dtype) if self.momentum is None else self.momentum
                self.running_mean.add_((mean - self.running_mean) * momentum)
                self.running_var.add_((variance * count / (count - 1) - self.running_var) * momentum)
        y: Tensor = (x - mean) * (variance + self.eps).rsqrt() * (1 if self.weight is None else self.weight)
        return (y if self.bias is None else y.add(self.bias)).movedim(-1, 1).to(input.dtype)

    @classmethod
    def convert_sync_batchnorm(cls, module: Module, process_group: Any = None) -> Module:
        """The module with this class in place of each batch norm, on the same tensors."""
        if isinstance(module, _BatchNorm):
            settings = module.num_features, module.eps, module.momentum, module.affine, module.track_running_stats
            plain, module = module, cls(*settings, process_group).train(module.training)
            for name, member in (plain._parameters | plain._buffers | plain._modules).items():
                setattr(module, name, member)
        for name, child in list(module._modules.items()):
            module._modules[name] = None if child is None else cls.convert_sync_batchnorm(child, process_group)
        return module
