"""Folding a batch norm into the layer before it. `hybrid.compile` does this by itself."""

from __future__ import annotations

import copy
from typing import TypeVar

from hybrid.ir.base.errors import ArgumentError
from hybrid.nn.module import Module
from hybrid.nn.parameter import Parameter

_Layer = TypeVar("_Layer", bound=Module)


def fuse_conv_bn_eval(conv: _Layer, bn: Module, transpose: bool = False) -> _Layer:
    """One layer that gives what the two give in eval mode."""
    if conv.training or bn.training or bn.running_mean is None:
        raise ArgumentError("folding a batch norm needs eval mode, and running statistics")
    scale = (bn.running_var + bn.eps).rsqrt() * (1 if bn.weight is None else bn.weight)
    bias = ((0 if conv.bias is None else conv.bias) - bn.running_mean) * scale + (0 if bn.bias is None else bn.bias)
    if transpose or getattr(conv, "transposed", False):  # [inputs, outputs / groups, ...]
        scale = scale.view(conv.groups, -1).repeat_interleave(conv.weight.shape[0] // conv.groups, 0)
    weight = conv.weight * scale.view(*scale.shape, *[1] * (conv.weight.ndim - scale.ndim))
    folded = copy.deepcopy(conv)
    folded.weight, folded.bias = (Parameter(each.to(conv.weight), conv.weight.requires_grad) for each in (weight, bias))
    return folded


def fuse_linear_bn_eval(linear: _Layer, bn: Module) -> _Layer:
    """`fuse_conv_bn_eval` for a linear layer."""
    return fuse_conv_bn_eval(linear, bn)
