"""torchvision's data sets, unchanged. Their samples are what the transforms make of them."""

from typing import Any

import torchvision


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(f"module 'hybrid.vision.datasets' has no attribute {name!r}")
    return getattr(torchvision.datasets, name)
