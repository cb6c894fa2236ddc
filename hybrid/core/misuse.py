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
    """A call is examined only once it has failed, so one that fits pays nothing."""

    @functools.wraps(function)
    def call(*args: Any, **options: Any) -> Any:
        try:
            return function(*args, **options)
        except (AttributeError, TypeError) as error:
            if isinstance(error, Error):
                raise
            args, respelled = _respelled(name, inspect.signature(function), args, options)
            if respelled.keys() == options.keys():
                raise
        return function(*args, **respelled)

    return call


def _respelled(
    name: str, signature: inspect.Signature, args: Any, options: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """The arguments as the signature spells them, or an error if they do not fit even so."""
    known, spelled = signature.parameters, {}
    for key, value in options.items():
        if key in known and known[key].kind is inspect.Parameter.VAR_POSITIONAL:  # as in zeros(size=(2, 3))
            args = (*args, value)
        else:
            other = _SPELLINGS.get(key, key)
            spelled[other if key not in known and other in known and other not in options else key] = value
    try:
        bound = signature.bind(*args, **spelled)
    except TypeError as error:
        raise ArgumentError(f"{name}: {error}; it takes {', '.join(known)}") from None
    for key, value in bound.arguments.items():
        wanted = known[key].annotation == "Tensor" or (known[key].annotation == "Tensor | None" and value is not None)
        if wanted and known[key].kind is not inspect.Parameter.VAR_POSITIONAL and not dispatch.is_tensor(value):
            raise ArgumentError(f"{name}: expected a tensor as {key}, got {type(value).__name__}") from None
    return args, spelled
