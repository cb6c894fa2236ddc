"""What public functions do about a call that does not fit: take PyTorch's other spellings, or say what is wrong."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from hybrid.core import dispatch
from hybrid.ir.base.errors import ArgumentError, Error

_SPELLINGS = {"axis": "dim", "keepdims": "keepdim", "value": "src"}


def explain_misuse(namespace: dict[str, Any]) -> None:
    """Wraps a module's exported functions of tensors."""
    for name in namespace["__all__"]:
        function = namespace.get(name)
        if inspect.isfunction(function) and "Tensor" in function.__annotations__.values():
            namespace[name] = wrapper = explaining(function, name)
            wrapper.__module__, wrapper.__qualname__ = namespace["__name__"], name  # where pickle will look


def explaining(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    """Other spellings are translated before the call. The rest is examined only once it has failed."""
    known = inspect.signature(function).parameters
    spellings = {other: own for other, own in _SPELLINGS.items() if own in known and other not in known}
    spread = next((key for key, each in known.items() if each.kind is each.VAR_POSITIONAL), None)

    @functools.wraps(function)
    def call(*args: Any, **options: Any) -> Any:
        if options:
            if spread in options:  # as in zeros(size=(2, 3))
                args = (*args, options.pop(spread))
            for other, own in spellings.items():
                if other in options and own not in options:
                    options[own] = options.pop(other)
        try:
            return function(*args, **options)
        except (AttributeError, TypeError) as error:
            if not isinstance(error, Error):
                _check_fit(name, inspect.signature(function), args, options)
            raise

    return call


def _check_fit(name: str, signature: inspect.Signature, args: Any, options: dict[str, Any]) -> None:
    known = signature.parameters
    try:
        bound = signature.bind(*args, **options)
    except TypeError as error:
        raise ArgumentError(f"{name}: {error}; it takes {', '.join(known)}") from None
    for key, value in bound.arguments.items():
        wanted = known[key].annotation == "Tensor" or (known[key].annotation == "Tensor | None" and value is not None)
        if wanted and known[key].kind is not inspect.Parameter.VAR_POSITIONAL and not dispatch.is_tensor(value):
            raise ArgumentError(f"{name}: expected a tensor as {key}, got {type(value).__name__}") from None
