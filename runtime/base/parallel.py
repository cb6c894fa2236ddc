"""A few threads for work that needs no GIL, without `concurrent.futures`, which a quick start would notice."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")

_THREADS = min(os.cpu_count() or 1, 4)  # more would only wait for memory


def in_parallel(function: Callable[[T], R], items: Sequence[T], threads: int = _THREADS) -> list[R]:
    """The results in order. The caller's thread is one of those that work, and the first error ends all."""
    pending, errors = deque(enumerate(items)), list[BaseException]()
    results: list[Any] = [None] * len(items)

    def work() -> None:
        try:
            while not errors:
                try:
                    number, item = pending.popleft()
                except IndexError:
                    return
                results[number] = function(item)
        except BaseException as error:
            errors.append(error)

    helpers = []
    with suppress(RuntimeError):  # Python starts no thread once it has begun to exit
        for _ in range(min(threads, len(items)) - 1):
            (helper := threading.Thread(target=work)).start()
            helpers.append(helper)
    work()
    for helper in helpers:
        helper.join()
    if errors:
        raise errors[0]
    return results
