"""Clear errors for public functions that get an unknown argument, or something else where a tensor belongs."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hybrid.core.tensor import Tensor
from hybrid.ir.errors import ArgumentError, Error

_ACCEPTED: dict[str, Any] = {"Tensor": Tensor, "Tensor | None": Tensor | None}


def explain_misuse(namespace: dict[str, Any]) -> None:
    """Wraps a module's exported functions of tensors. A call is examined only once it has failed."""
    for name in namespace["__all__"]:
        function = namespace.get(name)
        if inspect.isfunction(function) and "Tensor" in function.__annotations__.values():
            namespace[name] = wrapper = _explaining(function, name)
            wrapper.__module__, wrapper.__qualname__ = namespace["__name__"], name  # where pickle will look


def _explaining(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **options: Any) -> Any:
        try:
            return function(*args, **options)
        except (AttributeError, TypeError) as error:
            if isinstance(error, Error) or not (problem := _problem(inspect.signature(function), args, options)):
                raise
            raise ArgumentError(f"{name}: {problem}") from None

    return call


def _problem(signature: inspect.Signature, args: Sequence[Any], options: Mapping[str, Any]) -> str | None:
    try:
        bound = signature.bind(*args, **options)
    except TypeError as error:
        return f"{error}; it takes {', '.join(signature.parameters)}"
    for name, value in bound.arguments.items():
        parameter = signature.parameters[name]
        if parameter.kind is not parameter.VAR_POSITIONAL and not isinstance(
            value, _ACCEPTED.get(parameter.annotation, object)
        ):
            return f"expected a tensor as {name}, got {type(value).__name__}; hybrid.tensor makes one"
    return None
