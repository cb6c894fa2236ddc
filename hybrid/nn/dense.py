"""Linear layers and trained slopes."""

from __future__ import annotations

import math

from hybrid.core.devices import DeviceLike
from hybrid.ir.base.dtypes import DType
from hybrid.nn import functional as F
from hybrid.nn import init
from hybrid.nn.module import Module
from hybrid.nn.parameter import Parameter
from hybrid.ops.creation import zeros
from hybrid.tensors import Tensor


class Linear(Module):
    """`input @ weight.T + bias`, which turns the last axis from `in_features` into `out_features`.

    >>> layer = nn.Linear(4, 2)
    >>> layer(hy.ones(5, 4)).shape, layer.weight.shape
    ((5, 2), (2, 4))
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: DeviceLike = None,
        dtype: DType | None = None,
    ) -> None:
        self.in_features, self.out_features = in_features, out_features
        self.weight = Parameter(zeros(out_features, in_features, device=device, dtype=dtype))
        self.register_parameter("bias", Parameter(zeros(out_features, device=device, dtype=dtype)) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws the weights anew, as for a new layer."""
        init.reset_uniform((self.weight, self.bias), math.prod(self.weight.shape[1:]))

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, self.weight, self.bias)


class Bilinear(Module):
    """A bilinear form of two inputs for each output."""

    def __init__(
        self,
        in1_features: int,
        in2_features: int,
        out_features: int,
        bias: bool = True,
        device: DeviceLike = None,
        dtype: DType | None = None,
    ) -> None:
        self.in1_features, self.in2_features, self.out_features = in1_features, in2_features, out_features
        self.weight = Parameter(zeros(out_features, in1_features, in2_features, device=device, dtype=dtype))
        self.register_parameter("bias", Parameter(zeros(out_features, device=device, dtype=dtype)) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws the weights anew, as for a new layer."""
        init.reset_uniform((self.weight, self.bias), self.in1_features)

    def forward(self, input1: Tensor, input2: Tensor) -> Tensor:
        return F.bilinear(input1, input2, self.weight, self.bias)


class PReLU(Module):
    """A leaky ReLU whose slopes are trained: one, or one for each channel."""

    def __init__(
        self, num_parameters: int = 1, init: float = 0.25, device: DeviceLike = None, dtype: DType | None = None
    ) -> None:
        self.num_parameters, self.init = num_parameters, init
        self.weight = Parameter(zeros(num_parameters, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Puts the slopes back to their first value."""
        init.constant_(self.weight, self.init)

    def forward(self, input: Tensor) -> Tensor:
        return F.prelu(input, self.weight)
