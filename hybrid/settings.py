"""PyTorch's settings for the whole process."""

from __future__ import annotations

from typing import Any

from hybrid.ir.base.errors import ArgumentError
from hybrid.runtime.cpu import host

_PRECISIONS = ("highest", "high", "medium")
_asked: dict[str, Any] = {"precision": "highest", "deterministic": False}


def set_num_threads(count: int) -> None:
    """Sets the threads of all that is compiled from now on, eager operations included. So call it first."""
    host.set_default_threads(count)


def get_num_threads() -> int:
    """The threads that a new program uses by default."""
    return host.default_threads()


def set_num_interop_threads(count: int) -> None:
    """Changes nothing, since operations run one at a time."""


def set_float32_matmul_precision(precision: str) -> None:
    """Allows less precise products. hybrid makes no use of that, and always computes them in float32."""
    if precision not in _PRECISIONS:
        raise ArgumentError(f"expected one of {', '.join(_PRECISIONS)}, got {precision!r}")
    _asked["precision"] = precision


def get_float32_matmul_precision() -> str:
    """What `set_float32_matmul_precision` allowed."""
    return str(_asked["precision"])


def use_deterministic_algorithms(mode: bool, *, warn_only: bool = False) -> None:
    """Asks for results that repeat, which they always do on one target with one count of threads."""
    _asked["deterministic"] = bool(mode)


def are_deterministic_algorithms_enabled() -> bool:
    """What `use_deterministic_algorithms` asked for."""
    return bool(_asked["deterministic"])
