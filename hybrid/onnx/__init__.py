"""ONNX in and out."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from hybrid.onnx.loading import load

if TYPE_CHECKING:
    from hybrid.onnx.backend import Backend
    from hybrid.onnx.exporting import export
    from hybrid.onnx.saving import save

__all__ = ["Backend", "export", "load", "save"]

# These import the onnx package, which takes longer than loading a model does.
_LAZY = {"Backend": "hybrid.onnx.backend", "export": "hybrid.onnx.exporting", "save": "hybrid.onnx.saving"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)
