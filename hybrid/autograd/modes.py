"""The tape's switches."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Generator
from typing import Any

from hybrid.core import stops, tape


class _GradMode(tape.recording):
    def __enter__(self) -> None:
        self._block = stops.switch(self.enabled)
        super().__enter__()

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        stops.switch_back(self._block)

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if inspect.isgeneratorfunction(function):  # its body runs after the call has returned
            return functools.wraps(function)(lambda *args, **options: self._resumed(function(*args, **options)))

        @functools.wraps(function)
        def wrapped(*args: Any, **options: Any) -> Any:
            with _GradMode(self.enabled):
                return function(*args, **options)

        return wrapped

    def _resumed(self, generator: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        sent = None
        with contextlib.closing(generator):
            while True:
                try:
                    with _GradMode(self.enabled):
                        item = generator.send(sent)
                except StopIteration as stop:
                    return stop.value
                sent = yield item


class set_grad_enabled:
    """Switches recording at once. As a `with` block or a decorator, it does so for that code alone."""

    def __init__(self, mode: bool) -> None:
        self._before, self._block = tape.grad_mode.get(), stops.switch(mode, "set_grad_enabled(False)")
        self._mode = bool(mode)
        tape.grad_mode.set(self._mode)

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        self.__exit__()
        return _GradMode(self._mode)(function)

    def __enter__(self) -> None:
        return None

    def __exit__(self, *_: object) -> None:
        tape.grad_mode.set(self._before)
        stops.switch_back(self._block)


def inference_mode(mode: Any = True) -> Any:
    """Another name for `no_grad`; with False it changes nothing."""
    return no_grad(mode) if callable(mode) else _GradMode(not mode and is_grad_enabled())


def no_grad(function: Callable[..., Any] | None = None, /) -> Any:
    """Stops recording, in this thread, for a `with` block or a decorated function.

    >>> with hy.no_grad():
    ...     y = nn.Linear(2, 1)(hy.ones(2))
    >>> y.requires_grad
    False
    """
    return _GradMode(False)(function) if function else _GradMode(False)


def enable_grad(function: Callable[..., Any] | None = None, /) -> Any:
    """Records again inside `no_grad`."""
    return _GradMode(True)(function) if function else _GradMode(True)


def is_grad_enabled() -> bool:
    """Whether this thread records operations for gradients now."""
    return tape.grad_mode.get()
