"""A sequence of tokens that the caller extends, and whose logits the caller reads."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterable
from functools import partial

import numpy as np

from hybrid.ir.base.dtypes import Array
from hybrid.text.config import Config
from hybrid.text.generation.engine import Engine, Job
from hybrid.text.generation.options import ContextError, checked_ids
from hybrid.text.runner import Cache


class _Reading(Job):
    def __init__(self, ids: list[int], rows: int, cache: Cache, vocabulary: int) -> None:
        super().__init__(ids, len(ids) - rows, cache=cache)
        self.logits = np.empty((rows, vocabulary), np.float32)

    def take(self, logits: Array) -> bool:
        start = len(self.logits) - (len(self.ids) - self.wanted)
        self.logits[start : start + len(logits)] = logits
        return start + len(logits) == len(self.logits)


class TokenSequence:
    """It keeps the keys and values of the tokens that it was fed, and frees them when it is dropped."""

    def __init__(self, engine: Engine, config: Config) -> None:
        self._engine, self._config, self._lock = engine, config, threading.Lock()
        self._ids: list[int] = []
        self._cache = engine.runner.new_cache()
        weakref.finalize(self, engine.soon, partial(self._cache.truncate, 0)).atexit = False

    @property
    def length(self) -> int:
        """How many tokens it holds."""
        return len(self._ids)

    def feed(self, ids: Iterable[int], *, all_logits: bool = False) -> Array:
        """Appends the tokens, and gives the last one's logits in float32, or with `all_logits` a row for each.

        After an error or Ctrl-C the sequence is as it was.
        """
        engine, config = self._engine, self._config
        new = checked_ids(ids, config.vocabulary)
        with self._lock:
            if self.length + len(new) > config.context:
                held = f"{self.length:,} tokens and {len(new):,} more" if self.length else f"{len(new):,} tokens"
                raise ContextError(f"{held} are past the context of {config.context:,}")
            job = _Reading(self._ids + new, len(new) if all_logits else 1, self._cache, config.vocabulary)
            try:
                engine.submit(job)
                engine.run_until(lambda: job.ended)
                if job.error:
                    raise job.error
            except BaseException:
                engine.cancel(job)
                engine.soon(partial(self._cache.truncate, self.length))
                raise
            self._ids = job.ids
        return job.logits if all_logits else job.logits.reshape(-1)
