"""The names that a traced function's inputs take from its parameters."""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from typing import Any

from hybrid.ir.base.errors import ArgumentError


def parameter_names(function: Any, count: int, keywords: Iterable[str] = ()) -> list[str]:
    """For `count` inputs by position, beside which the call has `keywords`. Those in `*args` are numbered."""
    if not callable(function):
        raise ArgumentError(f"expected a module or a function, got {type(function).__name__}")
    signature = inspect.signature(getattr(function, "forward", function))
    try:
        signature.bind(*range(count), **dict.fromkeys(keywords))
    except TypeError as error:
        raise ArgumentError(f"{count} example inputs do not fit the parameters {signature}: {error}") from None
    names: list[str] = []
    for name, taken in signature.bind_partial(*range(count)).arguments.items():
        names += [f"{name}{number}" for number in range(len(taken))] if isinstance(taken, tuple) else [name]
    return names
