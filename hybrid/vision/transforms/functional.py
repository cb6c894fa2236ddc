"""torchvision's functions of images, which here take and give our tensors."""

import inspect
from typing import Any

import torchvision

from hybrid.vision.calls import taking_ours


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(f"module 'hybrid.vision.transforms.functional' has no attribute {name!r}")
    found = getattr(torchvision.transforms.functional, name)
    return taking_ours(found) if inspect.isfunction(found) else found
