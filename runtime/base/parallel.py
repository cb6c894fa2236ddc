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

THREADS = min(os.cpu_count() or 1, 4)  # more would only wait for memory


def in_parallel(function: Callable[[T], R], items: Sequence[T], threads: int = THREADS) -> list[R]:
    """The results in order. The caller's thread takes the first item. An error ends all, and the first item's wins."""
    pending, errors = deque(range(1, len(items))), dict[int, BaseException]()
    results: list[Any] = [None] * len(items)

    def work(own: deque[int]) -> None:
        while own or not errors:
            try:
                number = (own or pending).popleft()
            except IndexError:
                return
            try:
                results[number] = function(items[number])
            except BaseException as error:
                errors[number] = error

    helpers = []
    with suppress(RuntimeError):  # Python starts no thread once it has begun to exit
        for _ in range(min(threads, len(items)) - 1):
            (helper := threading.Thread(target=work, args=[deque()])).start()
            helpers.append(helper)
    work(deque([0] if items else []))
    for helper in helpers:
        helper.join()
    if errors:
        raise errors[min(errors)]
    return results
