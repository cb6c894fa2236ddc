"""Normalisation layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from hybrid.core.devices import DeviceLike
from hybrid.ir.base.dtypes import DType, float32, int64
from hybrid.ir.base.errors import ArgumentError, ShapeError
from hybrid.nn import functional as F
from hybrid.nn import init
from hybrid.nn.module import Module
from hybrid.nn.parameter import Parameter
from hybrid.ops.creation import ones, zeros
from hybrid.tensors import Tensor


def _as_tuple(shape: int | Sequence[int]) -> tuple[int, ...]:
    return tuple(shape) if isinstance(shape, Sequence) else (shape,)


def _create(
    layer: Module, shape: Sequence[int], weight: bool, bias: bool, device: DeviceLike, dtype: DType | None
) -> None:
    for name, make, wanted in (("weight", ones, weight), ("bias", zeros, weight and bias)):
        layer.register_parameter(name, Parameter(make(shape, device=device, dtype=dtype)) if wanted else None)


def _require_axes(layer: Module, input: Tensor, *ranks: int) -> None:
    if input.ndim not in ranks:
        expected = " or ".join(map(str, ranks))
        raise ShapeError(f"{type(layer).__name__}: expected {expected} axes, got shape {list(input.shape)}")


class _Norm(Module):
    def reset_parameters(self) -> None:
        """Puts the scale back to 1, and the shift to 0."""
        for parameter, value in ((self.weight, 1), (getattr(self, "bias", None), 0)):
            if parameter is not None:
                init.constant_(parameter, value)


class _NormBase(_Norm):
    _version = 2
    running_mean: Tensor | None
    running_var: Tensor | None
    num_batches_tracked: Tensor | None

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: DeviceLike = None,
        dtype: DType | None = None,
        *,
        bias: bool = True,
    ) -> None:
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.affine, self.track_running_stats = affine, track_running_stats
        _create(self, (num_features,), affine, bias, device, dtype)
        for name, start in (
            ("running_mean", zeros(num_features, device=device, dtype=dtype)),
            ("running_var", ones(num_features, device=device, dtype=dtype)),
            ("num_batches_tracked", zeros((), device=device, dtype=int64)),
        ):
            self.register_buffer(name, start if track_running_stats else None)
        self.reset_parameters()

    def reset_running_stats(self) -> None:
        """Puts the running mean back to 0, and the running variance to 1."""
        for buffer, value in ((self.running_mean, 0), (self.running_var, 1), (self.num_batches_tracked, 0)):
            if buffer is not None:
                buffer.fill_(value)

    def reset_parameters(self) -> None:
        """Puts the scale, the shift and the running statistics back to those of a new layer."""
        self.reset_running_stats()
        super().reset_parameters()

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, local_metadata: dict[str, Any], *args: Any, **options: Any
    ) -> None:
        if local_metadata.get("version", 1) < 2 and self.num_batches_tracked is not None:
            # Many published weights are older than this count.
            state_dict.setdefault(prefix + "num_batches_tracked", self.num_batches_tracked.clone())
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *args, **options)


class _BatchNorm(_NormBase):
    def forward(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        if self.running_mean is None or (self.training and not self.track_running_stats):
            return F.batch_norm(input, None, None, self.weight, self.bias, True, eps=self.eps)
        statistics = self.running_mean, self.running_var
        if not self.training:
            return F.batch_norm(input, *statistics, self.weight, self.bias, eps=self.eps)
        batches = input.new_zeros((), dtype=int64) if self.num_batches_tracked is None else self.num_batches_tracked
        # Without a momentum, the statistics are the plain average over all batches.
        wide = input.dtype if input.element_size() >= 4 else float32  # 16 bits cannot count far
        momentum = 1 / (batches + 1).to(wide) if self.momentum is None else self.momentum
        output = F.batch_norm(input, *statistics, self.weight, self.bias, True, momentum, self.eps)
        batches.add_(1)
        return output


class BatchNorm1d(_BatchNorm):
    """Standardises each channel over a batch of rows or signals."""

    def _check_input_dim(self, input: Tensor) -> None:
        _require_axes(self, input, 2, 3)


class BatchNorm2d(_BatchNorm):
    """Standardises each channel of a batch of images.

    Training uses the batch's mean and variance, and moves the running ones towards them by `momentum`. Eval mode
    uses the running ones.

    >>> norm = nn.BatchNorm2d(1)
    >>> _ = norm(hy.full((2, 1, 2, 2), 10.0))
    >>> norm.running_mean
    tensor([1.])
    """

    def _check_input_dim(self, input: Tensor) -> None:
        _require_axes(self, input, 4)


class BatchNorm3d(_BatchNorm):
    """Standardises each channel of a batch of volumes."""

    def _check_input_dim(self, input: Tensor) -> None:
        _require_axes(self, input, 5)


class _InstanceNorm(_NormBase):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: DeviceLike = None,
        dtype: DType | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype, bias=bias)

    def forward(self, input: Tensor) -> Tensor:
        unbatched = self._get_no_batch_dim()
        _require_axes(self, input, unbatched, unbatched + 1)
        x, own = input.unsqueeze(0) if input.ndim == unbatched else input, self.training or not self.track_running_stats
        tensors = self.running_mean, self.running_var, self.weight, self.bias
        output = F.instance_norm(x, *tensors, own, self.momentum or 0.0, self.eps)
        return output if x is input else output.squeeze(0)


class InstanceNorm1d(_InstanceNorm):
    """Standardises each channel of each signal."""

    def _get_no_batch_dim(self) -> int:
        return 2


class InstanceNorm2d(_InstanceNorm):
    """Standardises each channel of each image."""

    def _get_no_batch_dim(self) -> int:
        return 3


class InstanceNorm3d(_InstanceNorm):
    """Standardises each channel of each volume."""

    def _get_no_batch_dim(self) -> int:
        return 4


class LayerNorm(_Norm):
    """Gives the last axes a mean of 0 and a variance of 1, and then applies a trained scale and shift.

    >>> nn.LayerNorm(2)(hy.tensor([10.0, 30.0])).detach().round()
    tensor([-1.,  1.])
    """

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: DeviceLike = None,
        dtype: DType | None = None,
    ) -> None:
        self.normalized_shape, self.eps, self.elementwise_affine = _as_tuple(normalized_shape), eps, elementwise_affine
        _create(self, self.normalized_shape, elementwise_affine, bias, device, dtype)
        self.reset_parameters()

    def forward(self, input: Tensor) -> Tensor:
        return F.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(_Norm):
    """Divides by the root mean square over the last axes."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: DeviceLike = None,
        dtype: DType | None = None,
    ) -> None:
        self.normalized_shape, self.eps, self.elementwise_affine = _as_tuple(normalized_shape), eps, elementwise_affine
        _create(self, self.normalized_shape, elementwise_affine, False, device, dtype)
        del self.bias
        self.reset_parameters()

    def forward(self, input: Tensor) -> Tensor:
        return F.rms_norm(input, self.normalized_shape, self.weight, self.eps)


class GroupNorm(_Norm):
    """Standardises each group of channels of each item.

    >>> nn.GroupNorm(num_groups=2, num_channels=4)(hy.ones(1, 4, 5, 5)).shape
    (1, 4, 5, 5)
    """

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: DeviceLike = None,
        dtype: DType | None = None,
        *,
        bias: bool = True,
    ) -> None:
        if num_groups < 1 or num_channels % num_groups:
            raise ArgumentError(f"{num_channels} channels do not divide into {num_groups} groups")
        self.num_groups, self.num_channels, self.eps, self.affine = num_groups, num_channels, eps, affine
        _create(self, (num_channels,), affine, bias, device, dtype)
        self.reset_parameters()

    def forward(self, input: Tensor) -> Tensor:
        return F.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)
