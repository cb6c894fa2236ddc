"""Runs a decoder on the CPU, as one compiled program for prompts, single tokens and batches of both."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from hybrid.ir.base.dtypes import Array, as_dtype, int64, uint8
from hybrid.ir.base.sizes import dim
from hybrid.ir.graph.ports import Port
from hybrid.ir.ops.paged import PAGE, SEGMENT, PageLayout, Run
from hybrid.runtime.cpu.host import checked_threads, host_target
from hybrid.runtime.cpu.kept import kept_runner
from hybrid.runtime.model_copies import Original
from hybrid.text.config import Config
from hybrid.text.cpu.pages import PagedCache, PagePool
from hybrid.text.cpu.weights import described, packed
from hybrid.text.files.stored import Weights
from hybrid.text.runner import Feed

if TYPE_CHECKING:
    from hybrid.ir.graph.nodes import Graph

_UNITS_PER_THREAD = 6  # of attention, below which they would not share it evenly


class CpuRunner:
    """A `Runner`."""

    def __init__(
        self,
        config: Config,
        weights: Weights,
        *,
        threads: int | None = None,
        isa: str | None = None,
        files: Original | None = None,
    ) -> None:
        self._threads, target = checked_threads(threads), host_target(isa)
        self._layout = layout = PageLayout(len(config.layers), config.heads, config.key_heads, config.head_size)
        self._pool, self.position_bytes = PagePool(layout.page_bytes, config.context), layout.page_bytes // PAGE
        arrays = packed(weights, self._threads, files)
        self._weights = list(arrays.values())
        ports = [
            Port("ids", int64, (dim("tokens"),)),
            Port("positions", int64, (dim("tokens"),)),
            Port("is_long", int64, (dim("tokens"),)),
            Port("wanted", int64, (dim("wanted"),)),
            Port("runs", int64, (dim("runs"), len(Run))),
            Port("pages", int64, (dim("pages"),)),
            Port("parts", uint8, (dim("parts"),)),  # only its length counts
            Port("cache", uint8, (dim("capacity"), layout.page_bytes)),
            *(Port(name, as_dtype(array.dtype), array.shape) for name, array in arrays.items()),
        ]

        def trace() -> Graph:
            from hybrid.text.cpu.graph import step_graph  # with `nn`, which a kept program does not need

            return step_graph(config, weights, layout, ports)

        self._program = kept_runner((config, described(weights)), ports, trace, target, self._threads)

    def new_cache(self) -> PagedCache:
        return PagedCache(self._pool)

    def step(self, feeds: Sequence[Feed]) -> Array:
        ids, positions, is_long, wanted, pages, runs = (list[int]() for _ in range(6))
        most = self._layout.run_tokens
        for cache, own, logits in feeds:
            assert isinstance(cache, PagedCache)
            cache.make_room(count := len(own))
            for first in range(0, count, most):
                runs += len(ids) + first, min(most, count - first), cache.length + first, len(pages)
            ids += own
            positions += range(cache.length, cache.length + count)
            is_long += [cache.is_long] * count
            wanted += range(len(ids) - logits, len(ids))
            pages += [page.number for page in cache.pages]
        tables = [np.array(each, np.int64) for each in (ids, positions, is_long, wanted)]
        tables += np.array(runs, np.int64).reshape(-1, len(Run)), np.array(pages, np.int64)
        shares_queries = len(runs) // len(Run) * self._layout.key_heads < _UNITS_PER_THREAD * self._threads
        parts = np.empty(max(positions) // (PAGE * SEGMENT) + 1 if shares_queries else 1, np.uint8)
        (result,) = self._program.run([*tables, parts, self._pool.memory, *self._weights])
        for cache, own, _ in feeds:
            cache.length += len(own)
        return result
