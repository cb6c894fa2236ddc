"""The CPU's caches: pages out of one pool, which sequences with a common start share."""

from __future__ import annotations

import heapq

import numpy as np

from hybrid.ir.base.pages import Pages
from hybrid.ir.ops.paged import PAGE

_FIRST_BYTES = 4 << 30  # of addresses; memory is taken only as pages are written


class Pool:
    def __init__(self, page_bytes: int, context: int) -> None:
        self._page_bytes, self._free, self.users = page_bytes, list[int](), list[int]()
        self._allocate(max(min(-(-context // PAGE), _FIRST_BYTES // page_bytes), 1))

    def _allocate(self, count: int) -> None:
        self.memory = np.frombuffer(Pages(count * self._page_bytes).whole, np.uint8).reshape(count, -1)

    def take(self) -> int:
        """The lowest free page, so that little memory is ever touched."""
        if not self._free:
            if len(self.users) == len(old := self.memory):
                self._allocate(2 * len(old))
                self.memory[: len(old)] = old
            self._free.append(len(self.users))
            self.users.append(0)
        page = heapq.heappop(self._free)
        self.users[page] = 1
        return page

    def release(self, page: int) -> None:
        self.users[page] -= 1
        if not self.users[page]:
            heapq.heappush(self._free, page)


class PagedCache:
    """A `Cache`."""

    def __init__(self, pool: Pool) -> None:
        self._pool, self.pages, self.length = pool, list[int](), 0

    def truncate(self, length: int) -> None:
        self.length = min(length, self.length)
        while len(self.pages) * PAGE >= self.length + PAGE:
            self._pool.release(self.pages.pop())

    def fork(self, length: int) -> PagedCache:
        twin = PagedCache(self._pool)
        twin.length = min(length, self.length)
        twin.pages = self.pages[: -(-twin.length // PAGE)]
        for page in twin.pages:
            self._pool.users[page] += 1
        return twin

    def make_room(self, count: int) -> None:
        """For `count` more positions, in pages that no other cache reads."""
        pool, last = self._pool, self.length // PAGE
        if last < len(self.pages) and pool.users[shared := self.pages[last]] > 1:
            own = pool.take()
            pool.memory[own] = pool.memory[shared]
            self.pages[last] = own
            pool.release(shared)
        while len(self.pages) * PAGE < self.length + count:
            self.pages.append(pool.take())
