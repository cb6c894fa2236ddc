"""torchvision, for scripts that use hybrid: its transforms give our tensors, and its models are our modules.

It needs torchvision, and so PyTorch.
"""

import importlib
from typing import Any

__all__ = ["datasets", "models", "transforms", "utils"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'hybrid.vision' has no attribute {name!r}")
    return importlib.import_module(f"hybrid.vision.{name}")
