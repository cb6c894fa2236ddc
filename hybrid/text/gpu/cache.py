"""One sequence's keys and values on the GPU, in buffers that grow and shrink with it."""

from __future__ import annotations

from hybrid.ir.base.dtypes import float16
from hybrid.runtime.gpu.arrays import DeviceArray
from hybrid.runtime.gpu.device import shared_device
from hybrid.runtime.gpu.memory import Block

_FEWEST_POSITIONS = 64


class GpuCache:
    """A `Cache` of `count` buffers, each [position, `width`] in float16."""

    def __init__(self, count: int, width: int) -> None:
        self.length, self.is_long, self._width = 0, False, width
        self._blocks: list[Block | None] = [None] * count

    def truncate(self, length: int) -> None:
        """Forgets the later positions, and frees their memory once that is most of it."""
        self.length = min(length, self.length)
        room = self._room_for(self.length)
        for number, block in enumerate(self._blocks):
            if block and block.buffer.size > 2 * room:
                self._blocks[number] = self._moved(block, room)

    def fork(self, length: int) -> GpuCache:
        """An independent cache that starts with this one's first positions."""
        other = GpuCache(len(self._blocks), self._width)
        other.length, other.is_long = min(length, self.length), self.is_long
        other._blocks = [other._moved(block, self._room_for(other.length)) for block in self._blocks]
        return other

    def arrays(self, length: int) -> list[DeviceArray]:
        """The buffers, with room for so many positions."""
        arrays = []
        for number, block in enumerate(self._blocks):
            if not block or block.buffer.size < self._bytes(length):
                block = self._blocks[number] = self._moved(block, self._room_for(length))
            assert block
            arrays.append(DeviceArray(block, float16, (length, self._width)))
        return arrays

    def _bytes(self, length: int) -> int:
        return length * self._width * float16.itemsize

    def _room_for(self, length: int) -> int:
        """With a quarter to spare, growing copies each position only a few times."""
        if not length:
            return 0
        memory, ample = shared_device().memory, self._bytes(max(length + length // 4, _FEWEST_POSITIONS))
        return memory.size_class(max(self._bytes(length), min(ample, memory.max_bytes)))

    def _moved(self, block: Block | None, room: int) -> Block | None:
        """A new buffer with the positions that the cache holds."""
        if not room:
            return None
        with (device := shared_device()).lock:
            new = device.memory.take(room)
            if block and self.length:
                device.queue.copy(block.buffer, new.buffer, self._bytes(self.length))
        return new
