"""GPU memory: whole buffers, reused by size class. One buffer cannot be both read-only and written in a dispatch."""

from __future__ import annotations

import heapq
import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from hybrid.ir.base.errors import DeviceError
from hybrid.runtime.gpu.queue import Queue, out_of_memory_as_error

_SMALLEST_BYTES = 256
_IDLE_BYTES_KEPT = 256 << 20


class Block:
    """The use of one buffer, for as long as this object lives. The queue's order makes reuse safe at once."""

    __slots__ = ("_idle", "buffer", "number")

    def __init__(self, number: int, buffer: Any, idle: list[int]) -> None:
        self.number, self.buffer, self._idle = number, buffer, idle

    def __del__(self, push: Any = heapq.heappush) -> None:
        push(self._idle, self.number)


class Memory:
    def __init__(self, handle: Any, queue: Queue, max_bytes: int) -> None:
        self._handle, self._queue, self.max_bytes = handle, queue, max_bytes
        self.buffers: dict[int, Any] = {}
        self._numbers = itertools.count()
        # The lowest number goes first, so that a repeated workload meets the same buffers, and so its bind groups.
        self._idle: defaultdict[int, list[int]] = defaultdict(list)
        self._workspace: dict[int, tuple[int, int]] = {}  # by rank, each buffer's number and size
        self.held_bytes = 0

    def size_class(self, nbytes: int) -> int:
        """At most an eighth more, and always room for a last whole vector."""
        if nbytes > self.max_bytes:
            raise DeviceError(f"a tensor of {nbytes:,} bytes exceeds this GPU's largest buffer, {self.max_bytes:,}")
        step = max(1 << max(nbytes.bit_length() - 4, 0), _SMALLEST_BYTES)
        return min(max(-(-nbytes // step), 1) * step, self.max_bytes & -16)

    def take(self, size_class: int) -> Block:
        idle = self._idle[size_class]
        number = heapq.heappop(idle) if idle else self._create(size_class)
        return Block(number, self.buffers[number], idle)

    def workspace(self, size_classes: Sequence[int]) -> list[int]:
        """The numbers of buffers of at least these sizes, largest first, for one run's temporaries.

        The queue runs one thing at a time, so all runs have the same buffers, which grow to fit the largest.
        """
        held = self._workspace
        wanted = [(rank, size) for rank, size in enumerate(size_classes) if rank not in held or held[rank][1] < size]
        if wanted:
            self._destroy([held.pop(rank)[0] for rank, _ in wanted if rank in held])
            try:
                held.update((rank, (self._register(size), size)) for rank, size in wanted)
            except DeviceError:
                self.release_idle()
                held.update((rank, (self._register(size), size)) for rank, size in enumerate(size_classes))
        return [held[rank][0] for rank in range(len(size_classes))]

    @property
    def idle_bytes(self) -> int:
        """Between runs, that includes the workspace."""
        return self._pooled_bytes + sum(size for _, size in self._workspace.values())

    @property
    def _pooled_bytes(self) -> int:
        return sum(size * len(idle) for size, idle in self._idle.items())

    def _create(self, size: int) -> int:
        if self._pooled_bytes > max(_IDLE_BYTES_KEPT, self.held_bytes * 3 // 4):
            self._release_pooled()
        try:
            return self._register(size)
        except DeviceError:
            self.release_idle()
            return self._register(size)

    def _register(self, size: int) -> int:
        with out_of_memory_as_error(size):
            buffer = self._handle.create_buffer(size=size, usage="STORAGE|COPY_SRC|COPY_DST")
        number = next(self._numbers)
        self.buffers[number] = buffer
        self.held_bytes += size
        return number

    def release_idle(self) -> None:
        """Gives back to the driver all buffers that nothing uses."""
        self._destroy([self._workspace.pop(rank)[0] for rank in list(self._workspace)])
        self._release_pooled()

    def _release_pooled(self) -> None:
        self._destroy([heapq.heappop(idle) for idle in self._idle.values() for _ in range(len(idle))])
        self._queue.read([])  # the driver frees a buffer only when the work that uses it is done

    def _destroy(self, numbers: Sequence[int]) -> None:
        if numbers:
            self._queue.flush()  # what is not submitted yet may use them
        for number in numbers:
            buffer = self.buffers.pop(number)
            self.held_bytes -= buffer.size
            buffer.destroy()
