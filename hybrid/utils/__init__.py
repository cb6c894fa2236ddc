"""Data sets and their loader, recomputation, and TensorBoard logs."""

import importlib
from typing import Any

from hybrid.utils import checkpoint, data

__all__ = ["checkpoint", "data"]


def __getattr__(name: str) -> Any:
    if name != "tensorboard":  # which needs an optional package
        raise AttributeError(f"module 'hybrid.utils' has no attribute {name!r}")
    return importlib.import_module("hybrid.utils.tensorboard")
