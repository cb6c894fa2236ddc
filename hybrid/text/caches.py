"""The caches that outlive their generations, so that a later prompt need not compute their prefix again."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from hybrid.ir.base.dtypes import Array
from hybrid.text.runner import Cache, Runner


class PromptEnd(NamedTuple):
    """Logits round differently in a step of another size. With these, a repeated call repeats its text exactly."""

    length: int
    logits: Array  # one row


class Kept(NamedTuple):
    ids: Sequence[int]  # the cache holds the first of them
    cache: Cache
    prompt_end: PromptEnd | None

    def began_with(self, ids: Sequence[int]) -> bool:
        """Whether its prompt was exactly this."""
        return self.prompt_end is not None and self.prompt_end.length == len(ids) == self.shared_with(ids)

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

    def cache_for(self, ids: Sequence[int], running: Iterable[Kept], runner: Runner) -> Cache:
        """A cache of the caller's own, with as many of the first `ids` as another one has."""
        sources = [*self.idle, *running]
        lengths = [each.shared_with(ids) for each in sources]
        if not (length := max(lengths, default=0)):
            return runner.new_cache()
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
