"""Convolution layers."""

from __future__ import annotations

import math
from collections.abc import Sequence

from hybrid.core.devices import DeviceLike
from hybrid.ir.base.dtypes import DType
from hybrid.ir.base.errors import ArgumentError
from hybrid.nn import functional as F
from hybrid.nn import init
from hybrid.nn.functional.windows import Ints, convolution_pads, per_axis
from hybrid.nn.module import Module
from hybrid.nn.parameter import Parameter
from hybrid.ops.creation import zeros
from hybrid.tensors import Tensor


def _configure(
    layer: _ConvNd, channels: tuple[int, int], groups: int, kernel: Ints, stride: Ints, dilation: Ints
) -> None:
    if groups < 1 or any(count % groups for count in channels):
        raise ArgumentError(f"{channels[0]} and {channels[1]} channels do not divide into {groups} groups")
    (layer.in_channels, layer.out_channels), layer.groups = channels, groups
    rank = _rank(layer)
    layer.kernel_size = per_axis("kernel_size", kernel, rank)
    layer.stride, layer.dilation = per_axis("stride", stride, rank), per_axis("dilation", dilation, rank)


def _create(layer: _ConvNd, first: int, second: int, bias: bool, device: DeviceLike, dtype: DType | None) -> None:
    layer.weight = Parameter(zeros(first, second // layer.groups, *layer.kernel_size, device=device, dtype=dtype))
    layer.register_parameter("bias", Parameter(zeros(layer.out_channels, device=device, dtype=dtype)) if bias else None)
    layer.reset_parameters()


def _rank(layer: _ConvNd) -> int:
    return 1 if isinstance(layer, Conv1d | ConvTranspose1d) else 3 if isinstance(layer, Conv3d | ConvTranspose3d) else 2


class _ConvNd(Module):
    def reset_parameters(self) -> None:
        """Draws the weights anew, as for a new layer."""
        init.reset_uniform((self.weight, self.bias), math.prod(self.weight.shape[1:]))


class _Conv(_ConvNd):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        stride: Ints = 1,
        padding: Ints | str = 0,
        dilation: Ints = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: DeviceLike = None,
        dtype: DType | None = None,
    ) -> None:
        _configure(self, (in_channels, out_channels), groups, kernel_size, stride, dilation)
        if padding_mode not in ("zeros", "reflect", "replicate", "circular"):
            raise ArgumentError(f"padding_mode: expected zeros, reflect, replicate or circular, got {padding_mode!r}")
        pads = convolution_pads(padding, self.kernel_size, self.stride, self.dilation)
        self.padding = padding if isinstance(padding, str) else tuple(before for before, _ in pads)
        self.padding_mode, self.transposed, self.output_padding = padding_mode, False, (0,) * len(pads)
        _create(self, out_channels, in_channels, bias, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input, self.weight, self.bias)

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        padding: Ints | str = self.padding
        if self.padding_mode != "zeros":
            pads = convolution_pads(padding, self.kernel_size, self.stride, self.dilation)
            input, padding = F.pad(input, [count for pair in reversed(pads) for count in pair], self.padding_mode), 0
        convolve = (F.conv1d, F.conv2d, F.conv3d)[_rank(self) - 1]
        return convolve(input, weight, bias, self.stride, padding, self.dilation, self.groups)


class _ConvTranspose(_ConvNd):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        stride: Ints = 1,
        padding: Ints = 0,
        output_padding: Ints = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Ints = 1,
        padding_mode: str = "zeros",
        device: DeviceLike = None,
        dtype: DType | None = None,
    ) -> None:
        _configure(self, (in_channels, out_channels), groups, kernel_size, stride, dilation)
        if padding_mode != "zeros":
            raise ArgumentError(f"padding_mode: a transposed convolution takes only 'zeros', got {padding_mode!r}")
        self.padding_mode, self.transposed = padding_mode, True
        self.padding = per_axis("padding", padding, _rank(self), 0)
        self.output_padding = per_axis("output_padding", output_padding, _rank(self), 0)
        _create(self, in_channels, out_channels, bias, device, dtype)

    def forward(self, input: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        rank = _rank(self)
        extras = self.output_padding if output_size is None else _output_padding(self, input, output_size)
        spread = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)[rank - 1]
        geometry = self.stride, self.padding, extras, self.groups, self.dilation
        return spread(input, self.weight, self.bias, *geometry)


def _output_padding(layer: _ConvTranspose, input: Tensor, output_size: Sequence[int]) -> tuple[int, ...]:
    rank = _rank(layer)
    axes = zip(input.shape[-rank:], layer.kernel_size, layer.stride, layer.padding, layer.dilation, strict=True)
    least = [(size - 1) * stride + (k - 1) * dilation + 1 - 2 * pad for size, k, stride, pad, dilation in axes]
    extras = tuple(wanted - size for wanted, size in zip(output_size[-rank:], least, strict=False))
    if len(extras) != rank or not all(0 <= extra < stride for extra, stride in zip(extras, layer.stride, strict=True)):
        raise ArgumentError(f"output_size: expected sizes from {least} to below a stride more, got {list(output_size)}")
    return extras


class Conv1d(_Conv):
    """A convolution over [batch, channels, length].

    >>> nn.Conv1d(2, 8, kernel_size=3)(hy.ones(1, 2, 10)).shape
    (1, 8, 8)
    """


class Conv2d(_Conv):
    """A convolution over [batch, channels, height, width].

    `kernel_size`, `stride`, `padding` and `dilation` are one number or a pair, and `padding` may be "same" or
    "valid". With `groups`, each output channel sees only its group of the inputs.

    >>> nn.Conv2d(3, 16, kernel_size=3, stride=2, padding=1)(hy.ones(1, 3, 8, 8)).shape
    (1, 16, 4, 4)
    """


class Conv3d(_Conv):
    """A convolution over [batch, channels, depth, height, width]."""


class ConvTranspose1d(_ConvTranspose):
    """A transposed convolution over [batch, channels, length]."""


class ConvTranspose2d(_ConvTranspose):
    """A transposed convolution over [batch, channels, height, width].

    >>> nn.ConvTranspose2d(4, 2, kernel_size=2, stride=2)(hy.ones(1, 4, 3, 3)).shape
    (1, 2, 6, 6)
    """


class ConvTranspose3d(_ConvTranspose):
    """A transposed convolution over [batch, channels, depth, height, width]."""
