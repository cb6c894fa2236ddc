"""GPU memory: whole buffers, reused by size class. One buffer cannot be both read-only and written in a dispatch."""

from __future__ import annotations

import heapq
import itertools
from collections import defaultdict
from typing import Any

from hybrid.ir.errors import DeviceError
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

    @property
    def idle_bytes(self) -> int:
        return sum(size * len(idle) for size, idle in self._idle.items())

    def _create(self, size: int) -> int:
        if self.idle_bytes > max(_IDLE_BYTES_KEPT, self.held_bytes * 3 // 4):
            self.release_idle()
        try:
            buffer = self._new_buffer(size)
        except DeviceError:
            self.release_idle()
            buffer = self._new_buffer(size)
        number = next(self._numbers)
        self.buffers[number] = buffer
        self.held_bytes += size
        return number

    def _new_buffer(self, size: int) -> Any:
        with out_of_memory_as_error(size):
            return self._handle.create_buffer(size=size, usage="STORAGE|COPY_SRC|COPY_DST")

    def release_idle(self) -> None:
        """Gives back to the driver all buffers that nothing uses."""
        doomed = [heapq.heappop(idle) for idle in self._idle.values() for _ in range(len(idle))]
        self._queue.read([])
        for number in doomed:
            buffer = self.buffers.pop(number)
            self.held_bytes -= buffer.size
            buffer.destroy()
