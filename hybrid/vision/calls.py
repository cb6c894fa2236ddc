"""Calling PyTorch's code with our tensors and our seed."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from hybrid.core.generator import new_key
from hybrid.core.torch_tensors import as_torch
from hybrid.tensors import Tensor
from hybrid.utils.nests import from_pytorch, mapped


def pass_on_seed() -> None:
    """Seeds PyTorch's generator from ours, so that `hybrid.manual_seed` decides its draws too."""
    torch.default_generator.manual_seed(int(new_key()[0]))


def _theirs(tensor: Tensor) -> Any:
    return as_torch(np.require(tensor.cpu().numpy(), requirements="W"))


def taking_ours(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function for our tensors. It has no gradient, so it refuses a tensor that needs one."""

    @functools.wraps(function)
    def call(*args: Any, **options: Any) -> Any:
        return from_pytorch(function(*mapped(args, Tensor, _theirs), **mapped(options, Tensor, _theirs)))

    return call
