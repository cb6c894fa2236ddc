"""Whose code a function is."""

from __future__ import annotations

import os
import sys
import sysconfig
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

Author = Literal["hybrid", "library", "user"]

_STANDARD = os.path.join(sysconfig.get_path("stdlib"), "")
_NUMPY = os.path.join(os.path.dirname(np.__file__), "")


def author_of(namespace: Mapping[str, Any]) -> Author:
    """For a module's globals. The file's place decides, since a user's module may have a standard one's name."""
    name, file = str(namespace.get("__name__")), namespace.get("__file__")
    package = name.partition(".")[0]
    if package == "hybrid":
        return "hybrid"
    if file is None:
        return "library" if package in sys.builtin_module_names or name.startswith("namedtuple_") else "user"
    standard = package in sys.stdlib_module_names and str(file).startswith(_STANDARD)
    return "library" if standard or str(file).startswith(_NUMPY) else "user"


def module_name(kind: type) -> str:
    """Of the module that defines a class. Cython's classes have a descriptor there, and count as built in."""
    return name if isinstance(name := kind.__module__, str) else "builtins"
