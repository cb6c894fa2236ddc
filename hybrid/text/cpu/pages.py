"""The CPU's caches: pages out of one pool, which sequences with a common start share."""

from __future__ import annotations

import weakref

import numpy as np

from hybrid.ir.base.dtypes import Array
from hybrid.ir.base.pages import Pages
from hybrid.ir.ops.paged import PAGE

_FIRST_BYTES = 4 << 30  # of addresses; memory is taken only as pages are written


class Page:
    """Its place is free once no cache refers to it. Python keeps that count, so Ctrl-C cannot spoil it."""

    def __init__(self, number: int) -> None:
        self.number, self.was_shared = number, False


class PagePool:
    """The memory of all of a runner's caches. It doubles when it is full."""

    def __init__(self, page_bytes: int, context: int) -> None:
        self._page_bytes, self.taken = page_bytes, list[weakref.ref[Page]]()
        self.memory = self._allocated(max(min(-(-context // PAGE), _FIRST_BYTES // page_bytes), 1))

    def _allocated(self, count: int) -> Array:
        return np.frombuffer(Pages(count * self._page_bytes).whole, np.uint8).reshape(count, -1)

    def take(self) -> Page:
        """The lowest free page, so that little memory is ever touched."""
        number = next((number for number, user in enumerate(self.taken) if user() is None), len(self.taken))
        if number == len(self.memory):
            larger = self._allocated(2 * number)
            larger[:number] = self.memory
            self.memory = larger
        self.taken[number : number + 1] = [weakref.ref(page := Page(number))]
        return page


class PagedCache:
    """A `Cache`."""

    def __init__(self, pool: PagePool) -> None:
        self._pool, self.pages, self.length, self.is_long = pool, list[Page](), 0, False

    def truncate(self, length: int) -> None:
        self.length = min(length, self.length)
        del self.pages[-(-self.length // PAGE) :]

    def fork(self, length: int) -> PagedCache:
        twin = PagedCache(self._pool)
        twin.length, twin.is_long = min(length, self.length), self.is_long
        twin.pages = self.pages[: -(-twin.length // PAGE)]
        for page in twin.pages:
            page.was_shared = True
        return twin

    def make_room(self, count: int) -> None:
        """For `count` more positions, in pages that no other cache reads."""
        pool, last = self._pool, self.length // PAGE
        del self.pages[last + 1 :]  # which an interrupted `truncate` may have left
        if last < len(self.pages) and self.pages[last].was_shared:
            own = pool.take()
            pool.memory[own.number] = pool.memory[self.pages[last].number]
            self.pages[last] = own
        while len(self.pages) * PAGE < self.length + count:
            self.pages.append(pool.take())
