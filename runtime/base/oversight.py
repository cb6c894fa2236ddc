"""Lets a caller end a call whose time or memory follows from its data, and so could not be checked beforehand."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_overseer: ContextVar[Callable[[int], None] | None] = ContextVar("overseer", default=None)


@contextmanager
def overseen_by(overseer: Callable[[int], None]) -> Iterator[None]:
    """It hears from this thread's calls, and ends one by raising. That leaves the program's state as it was."""
    token = _overseer.set(overseer)
    try:
        yield
    finally:
        _overseer.reset(token)


def ask_to_go_on(nbytes: int = 0) -> None:
    """For a back end to call now and then in a loop, and before it takes `nbytes` for a size from data."""
    if overseer := _overseer.get():
        overseer(nbytes)
