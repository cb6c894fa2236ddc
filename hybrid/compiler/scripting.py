"""`jit`, with the names of `torch.jit` that mark code for TorchScript. Here that code stays Python."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Final, TypeVar

from hybrid.compiler.steps.jit import jit as jit

Marked = TypeVar("Marked")


def script(obj: Marked) -> Marked:
    """The function, class or module itself. `hybrid.compile` makes a program that can be saved."""
    return obj


def ignore(drop: Any = False) -> Callable[..., Any]:
    """A decorator that changes nothing, with or without parentheses."""
    return drop if callable(drop) else script


def annotate(the_type: Any, the_value: Marked) -> Marked:
    """The value itself."""
    return the_value


def is_scripting() -> bool:
    """False."""
    return False


vars(jit).update(script=script, export=script, unused=script, script_if_tracing=script, ignore=ignore)
vars(jit).update(annotate=annotate, is_scripting=is_scripting, is_tracing=is_scripting, Final=Final)
