"""Calling PyTorch's code with our tensors and our seed."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from hybrid.core.generator import new_key
from hybrid.core.torch_tensors import as_torch
from hybrid.ir.base.dtypes import DType
from hybrid.tensors import Tensor
from hybrid.utils.nests import from_pytorch, mapped

_OURS: Any = (Tensor, DType)


def pass_on_seed() -> None:
    """Seeds PyTorch's generator from ours, so that `hybrid.manual_seed` decides its draws too."""
    torch.default_generator.manual_seed(int(new_key()[0]))


def _theirs(value: Tensor | DType) -> Any:
    if isinstance(value, DType):
        return getattr(torch, value.name)
    return as_torch(np.require(value.cpu().numpy(), requirements="W"))


def taking_ours(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function for our tensors. It has no gradient, so it refuses a tensor that needs one."""

    @functools.wraps(function)
    def call(*args: Any, **options: Any) -> Any:
        return from_pytorch(function(*mapped(args, _OURS, _theirs), **mapped(options, _OURS, _theirs)))

    return call


def subclass(kind: Any, call: Callable[..., Any], module: str) -> type:
    """A transform with another `__call__`, whose settings may be our tensors and types."""
    members = {"__call__": call, "__init__": taking_ours(kind.__init__), "__module__": module, "__doc__": kind.__doc__}
    return type(kind.__name__, (kind,), members)
