"""Steps a text model on a thread of its own, and tells the event loop which requests have news."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

from hybrid.text.generation.engine import Engine
from hybrid.text.generation.jobs import Generation


class _Watch:
    """One request's generations. `news` is set when they have more to stream, or have ended."""

    def __init__(self, jobs: Sequence[Generation], streams: bool) -> None:
        self.jobs, self._streams, self.told = jobs, streams, 0
        self.loop, self.news = asyncio.get_running_loop(), asyncio.Event()

    def progress(self) -> int:
        return sum(job.ended + (len(job.pieces) if self._streams else 0) for job in self.jobs)


class TextBatcher:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._watches: list[_Watch] = []  # the event loop appends, and the worker removes
        self._worker = ThreadPoolExecutor(1, "hybrid-generation")

    @contextmanager
    def running(self, jobs: Sequence[Generation], streams: bool) -> Iterator[asyncio.Event]:
        """The jobs that have not ended with the block are cancelled, which frees their caches."""
        watch = _Watch(jobs, streams)
        try:
            for job in jobs:
                self._engine.submit(job)
            self._watches.append(watch)
            self._worker.submit(self._drive)
            yield watch.news
        finally:
            for job in jobs:
                if not job.ended:
                    self._engine.cancel(job)

    def _drive(self) -> None:
        while self._watches:
            try:
                self._engine.run_until(lambda: any(each.progress() != each.told for each in self._watches))
            except Exception as error:  # outside a step, so it is no one request's fault
                for job in [job for watch in self._watches for job in watch.jobs if not job.ended]:
                    job.error, job.ended = error, True
                    with suppress(Exception):  # freeing a cache may be what fails
                        self._engine.cancel(job)
            self._tell()

    def _tell(self) -> None:
        events: dict[asyncio.AbstractEventLoop, list[asyncio.Event]] = {}
        for watch in list(self._watches):
            progress = watch.progress()  # read first, or a job that ends in between would never be news
            ended = all(job.ended for job in watch.jobs)
            if progress != watch.told or ended:
                watch.told = progress
                events.setdefault(watch.loop, []).append(watch.news)
            if ended:
                self._watches.remove(watch)
        for loop, each in events.items():  # one wake-up for the whole step
            with suppress(RuntimeError):  # the loop has closed, so nobody waits
                loop.call_soon_threadsafe(_set_all, each)


def _set_all(events: Sequence[asyncio.Event]) -> None:
    for event in events:
        event.set()
