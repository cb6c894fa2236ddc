"""Wrappers that spread a batch over devices or processes."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Sequence
from typing import Any

from hybrid.ir.base.errors import DeviceError
from hybrid.nn.module import Module

__all__ = ["DataParallel", "data_parallel"]

distributed = sys.modules[f"{__name__}.distributed"] = sys.modules[__name__]  # PyTorch's longer path


def _require_one_device(device_ids: Sequence[Any] | None) -> None:
    if device_ids is not None and len(device_ids) > 1:
        raise DeviceError(f"one process uses one device, got {list(device_ids)}; use DistributedDataParallel")


class DataParallel(Module):
    """Calls `module` on the whole batch, as PyTorch's does with one device. Names in its state start with "module."."""

    def __init__(
        self, module: Module, device_ids: Sequence[Any] | None = None, output_device: Any = None, dim: int = 0
    ) -> None:
        _require_one_device(device_ids)
        self.module, self.device_ids, self.dim = module, list(device_ids or ()), dim

    def forward(self, *inputs: Any, **options: Any) -> Any:
        return self.module(*inputs, **options)


def data_parallel(
    module: Module,
    inputs: Any,
    device_ids: Sequence[Any] | None = None,
    output_device: Any = None,
    dim: int = 0,
    module_kwargs: dict[str, Any] | None = None,
) -> Any:
    """`DataParallel` as a function."""
    _require_one_device(device_ids)
    return module(*(inputs if isinstance(inputs, tuple) else (inputs,)), **(module_kwargs or {}))


def __getattr__(name: str) -> Any:
    if name != "DistributedDataParallel":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module("hybrid.distributed").DistributedDataParallel
