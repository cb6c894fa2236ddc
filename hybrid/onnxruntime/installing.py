"""Taking the name `onnxruntime`, for libraries that cannot be edited."""

from __future__ import annotations

import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec

from hybrid.ir.base.errors import ArgumentError

# Where programs import ONNX Runtime's classes and exceptions from. Parents come first.
_INNER = ("capi", "capi._pybind_state", "capi.onnxruntime_pybind11_state", "capi.onnxruntime_inference_collection")


def install() -> None:
    """Makes `import onnxruntime` give this module, for the rest of the process. Call it before any such import."""
    ours = sys.modules["hybrid.onnxruntime"]
    if sys.modules.get("onnxruntime") is ours:
        return
    if sys.modules.get("onnxruntime") is not None:
        raise ArgumentError("ONNX Runtime is already imported, and its users would keep it; call install() earlier")
    sys.modules["onnxruntime"] = ours
    for name in (f"onnxruntime.{each}" for each in _INNER):
        module = sys.modules[name] = module_from_spec(ModuleSpec(name, None, is_package=True))
        vars(module).update({each: getattr(ours, each) for each in ours.__all__})
        parent, _, child = name.rpartition(".")
        setattr(sys.modules[parent], child, module)
