"""Train eagerly, ship compiled."""

import importlib as _importlib
import os as _os
from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

# In a checkout, ir/, codegen/ and runtime/ stand beside this folder; an installation has them inside it.
if not _os.path.isdir(_os.path.join(__path__[0], "ir")):
    __path__.append(_os.path.dirname(__path__[0]))

from hybrid import late_names as _late
from hybrid.ir.base.version import __version__ as __version__

_own_modules = {"codegen", "ir", "runtime", *(name.removesuffix(".py") for name in _os.listdir(__path__[0]))}

if _TYPE_CHECKING:
    from hybrid import inspect as inspect
    from hybrid import onnx as onnx
    from hybrid import onnxruntime as onnxruntime
    from hybrid import text as text
    from hybrid.names import *  # noqa: F403


def __getattr__(name: str) -> _Any:
    """Each name is imported on first use, so a process that only runs a kept program never loads tensors."""
    if name in _late.MODULES or name in _late.OPTIONAL_MODULES:
        return _importlib.import_module(f"hybrid.{name}")
    if name in _late.NAMES:
        return globals().setdefault(name, getattr(_importlib.import_module(f"hybrid.{_late.NAMES[name]}"), name))
    if name not in _own_modules and (name == "__all__" or not name.startswith("__")):
        for public, value in _importlib.import_module("hybrid.names").DEFINED.items():
            globals().setdefault(public, value)
        if name in (catalog := _importlib.import_module("hybrid.catalog")).FUNCTIONS:
            globals().setdefault(name, catalog.function(name))
        if name in globals():
            return globals()[name]
    raise AttributeError(f"module 'hybrid' has no attribute {name!r}")


def __dir__() -> list[str]:
    """Leaves out the internal packages, which importing made attributes."""
    return [*__getattr__("__all__"), *_late.OPTIONAL_MODULES, "__version__"]
