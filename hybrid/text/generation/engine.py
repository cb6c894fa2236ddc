"""Runs the jobs of one model in shared steps. It has no thread: whoever waits for a job takes a turn at stepping."""

from __future__ import annotations

import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from hybrid.ir.base.dtypes import Array
from hybrid.ir.base.errors import Error
from hybrid.text.generation.caches import Kept, Pool, common_length
from hybrid.text.runner import MAX_STEP_TOKENS, Cache, Feed, Runner

_BESIDE_STREAMS = 128  # prompt tokens in a step that others wait on for their next token
_MAX_ROWS = 128  # of logits for one job in one step, since each can take a megabyte
_WORTH_WAITING = 16  # tokens that a job will get from another, if it lets that one go first


class Job(ABC):
    """Tokens that want their logits. Its next feed follows from its cache's length, so a broken step loses nothing."""

    def __init__(self, ids: list[int], wanted: int, pool: Pool | None = None, cache: Cache | None = None) -> None:
        """A job has either a pool, which lends it a cache, or a cache of its own."""
        self.ids, self.pool, self.cache = ids, pool, cache
        self.wanted = wanted  # the first position whose logits are still to come
        self.reused: int | None = None  # the positions that it began with
        self.started_at, self.seconds = 0.0, 0.0  # the second is its share of the steps' time
        self.ended = False
        self.error: Exception | None = None

    @property
    def paused(self) -> bool:
        return False

    @abstractmethod
    def take(self, logits: Array) -> bool:
        """Gets the rows from `wanted` on, which it must not keep, and may append to `ids`. Says whether it is done."""


class _Part(NamedTuple):
    job: Job
    feed: Feed
    start: int


class Engine:
    def __init__(self, runner: Runner, long_after: int | None) -> None:
        self.runner, self._long_after = runner, long_after
        self.jobs: list[Job] = []  # the oldest first; any thread appends, and the one that has the turn removes
        self._chores: deque[Callable[[], None]] = deque()
        self._turn: int | None = None
        self._lock = threading.RLock()  # a finalizer may need it on a thread that holds it
        self._changed = threading.Condition(self._lock)

    def submit(self, job: Job) -> None:
        self.jobs.append(job)

    def cancel(self, job: Job) -> None:
        """Frees the job's cache: now, or when the step in progress ends."""
        self.soon(partial(self._fail, job, Error("the generation was cancelled")))

    def soon(self, chore: Callable[[], None]) -> None:
        """Runs `chore` between two steps. It never waits for one, so a finalizer or an event loop may call it."""
        self._chores.append(chore)
        with self._lock:
            if self._turn is None:
                try:
                    self._turn = threading.get_ident()
                finally:
                    self._end_turn()

    def run_until(self, ready: Callable[[], object]) -> None:
        """Steps, or waits while another thread does. `ready` must depend on a job that is submitted and not paused."""
        me = threading.get_ident()
        while not ready():
            try:
                with self._lock:
                    while self._turn not in (None, me):  # Ctrl-C may have kept this thread from ending its turn
                        if ready():
                            return
                        self._changed.wait()
                    self._turn = me
                self._do_chores()
                if not ready():
                    self._run(self._planned())
            finally:
                if self._turn == me:
                    self._end_turn()

    def _do_chores(self) -> None:
        while self._chores:
            self._chores.popleft()()

    def _end_turn(self) -> None:
        with self._lock:
            try:
                self._do_chores()
            finally:
                self._turn = None
                self._changed.notify_all()

    def _admitted(self) -> dict[Pool | None, list[Job]]:
        """Each pool's oldest jobs that fit. A later one that has begun gives up its cache, and computes it anew."""
        admitted: dict[Pool | None, list[Job]] = {}
        positions: dict[Pool, int] = {}
        for job in self.jobs:
            peers = admitted.setdefault(pool := job.pool, [])
            if pool:
                positions[pool] = positions.get(pool, 0) + len(job.ids)
                if peers and (len(peers) >= pool.max_running or positions[pool] > pool.max_positions):
                    _release(job)
                    continue
            peers.append(job)
        return admitted

    def _planned(self) -> list[_Part]:
        admitted = self._admitted()
        jobs = [job for peers in admitted.values() for job in peers if not job.paused]
        for job in jobs:
            if job.cache and job.cache.is_long != self._is_long(job):  # every position now turns at another speed
                job.cache.truncate(0)
                job.cache.is_long = self._is_long(job)
        decoding = [job for job in jobs if job.cache and job.cache.length >= len(job.ids) - 1][:MAX_STEP_TOKENS]
        parts = [self._part(job, MAX_STEP_TOKENS) for job in decoding]
        room = min(MAX_STEP_TOKENS - len(parts), _BESIDE_STREAMS if parts else MAX_STEP_TOKENS)
        for job in jobs:
            if room > 0 and job not in decoding and (job.cache or self._begin(job, parts)):
                parts.append(self._part(job, room))
                room -= len(parts[-1].feed.ids)
        for pool, peers in admitted.items():
            if pool:
                pool.make_room(sum(len(job.ids) for job in peers))
        return parts

    def _begin(self, job: Job, parts: Sequence[_Part]) -> bool:
        """Gives the job a cache, unless another is just computing what it could share. Says whether to feed it now."""
        assert job.pool
        reusable = job.ids[: job.wanted]
        for other, _, start in parts:
            if other.pool is job.pool and common_length(other.ids, reusable) >= start + _WORTH_WAITING:
                return False
        running = [Kept(x.ids, x.cache) for x in self.jobs if x.cache and x.pool is job.pool]
        try:
            job.cache = job.pool.cache_for(reusable, self._is_long(job), running) or self.runner.new_cache()
            job.cache.is_long = self._is_long(job)
        except Exception as error:
            self._fail(job, error)
            return False
        if job.reused is None:
            job.reused, job.started_at = job.cache.length, time.perf_counter()
        return True

    def _is_long(self, job: Job) -> bool:
        return self._long_after is not None and len(job.ids) > self._long_after

    def _part(self, job: Job, room: int) -> _Part:
        assert job.cache
        if job.cache.length > job.wanted:  # Ctrl-C came between a step and its logits' use
            job.cache.truncate(job.wanted)
        start = job.cache.length
        stop = min(len(job.ids), start + room, job.wanted + _MAX_ROWS)
        return _Part(job, Feed(job.cache, job.ids[start:stop], max(stop - job.wanted, 0)), start)

    def _run(self, parts: Sequence[_Part]) -> None:
        """If a step fails, its parts run alone, so that only the job at fault gets the error."""
        if not parts:
            return
        began = time.perf_counter()
        try:
            logits = self.runner.step([part.feed for part in parts])
        except Exception as error:
            if len(parts) == 1:
                self._fail(parts[0].job, error)
                return
            for part in parts:
                part.feed.cache.truncate(part.start)
        else:
            self._deliver(parts, logits, time.perf_counter() - began)
            return
        for part in parts:
            self._run([part])

    def _deliver(self, parts: Sequence[_Part], logits: Array, seconds: float) -> None:
        row, tokens = 0, sum(len(part.feed.ids) for part in parts)
        pools = [part.job.pool for part in parts]
        for pool in set(pools):
            if pool and pool.on_step:
                pool.on_step(pools.count(pool))
        for job, feed, _ in parts:
            job.seconds += seconds * len(feed.ids) / tokens
            self._give(job, logits[row : row + feed.logits])
            row += feed.logits

    def _give(self, job: Job, logits: Array) -> None:
        try:
            if job.take(logits):
                self._finish(job)
            job.wanted += len(logits)
        except Exception as error:
            self._fail(job, error)
        except BaseException:
            self._fail(job, Error("the generation was interrupted"))
            raise

    def _finish(self, job: Job) -> None:
        self.jobs.remove(job)
        if job.pool and job.cache:
            kept, job.cache = Kept(job.ids, job.cache), None
            job.pool.keep(kept)
        job.ended = True

    def _fail(self, job: Job, error: Exception) -> None:
        if job in self.jobs:
            self.jobs.remove(job)
        try:
            _release(job)
        finally:
            if not job.ended:
                job.error, job.ended = error, True


def _release(job: Job) -> None:
    if job.pool and job.cache:
        cache, job.cache = job.cache, None
        cache.truncate(0)
