"""The caches that outlive their generations, so that a later prompt need not compute their prefix again."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from hybrid.text.runner import Cache


class Kept(NamedTuple):
    ids: Sequence[int]  # the cache holds the first of them
    cache: Cache

    def shared_with(self, ids: Sequence[int]) -> int:
        return min(common_length(self.ids, ids), self.cache.length)


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    """By bisection, which leaves the comparing to the lists themselves."""
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if first[low:middle] == second[low:middle] else (low, middle - 1)
    return low


@dataclass(kw_only=True, eq=False)
class Pool:
    """One user of a model, such as a server: its limits and idle caches. Only the thread with the turn changes it."""

    max_running: float = math.inf  # jobs
    max_positions: float = math.inf  # of running and idle caches together
    max_idle: int
    max_idle_positions: float = math.inf  # which the latest cache alone may exceed
    on_step: Callable[[int], None] | None = None  # hears how many jobs a step served
    idle: list[Kept] = field(default_factory=list)  # the oldest first

    @property
    def idle_positions(self) -> int:
        return sum(each.cache.length for each in self.idle)

    def cache_for(self, ids: Sequence[int], is_long: bool, running: Iterable[Kept]) -> Cache | None:
        """A cache of the caller's own, with as many of the first `ids` as another one has, if any."""
        sources = [*self.idle, *running]
        lengths = [each.shared_with(ids) if each.cache.is_long == is_long else 0 for each in sources]
        if not (length := max(lengths, default=0)):
            return None
        index = lengths.index(length)
        if index < len(self.idle) and length == sources[index].cache.length:
            return self.idle.pop(index).cache
        return sources[index].cache.fork(length)

    def keep(self, kept: Kept) -> None:
        for index in reversed(range(len(self.idle))):
            if self.idle[index].shared_with(kept.ids[: kept.cache.length]) == self.idle[index].cache.length:
                self._evict(index)
        self.idle.append(kept)
        while len(self.idle) > self.max_idle or (len(self.idle) > 1 and self.idle_positions > self.max_idle_positions):
            self._evict(0)

    def make_room(self, running_positions: int) -> None:
        while self.idle and self.idle_positions + running_positions > self.max_positions:
            self._evict(0)

    def clear(self) -> None:
        while self.idle:
            self._evict(0)

    def _evict(self, index: int) -> None:
        self.idle.pop(index).cache.truncate(0)
