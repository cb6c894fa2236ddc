"""Large results reuse memory, but only once nothing can see it."""

import weakref

import numpy as np

from hybrid.runtime.cpu import recycling

FLOAT32 = np.dtype(np.float32)


def test_a_block_comes_back_only_after_its_last_view():
    first = recycling.recycled_empty((300, 300), FLOAT32)
    address, corner = first.ctypes.data, first.T[:2, :2][0]
    del first
    second = recycling.recycled_empty((300, 300), FLOAT32)
    assert second.ctypes.data != address and second.ctypes.data % 64 == 0 and second.flags.writeable
    del corner
    assert recycling.recycled_empty((299, 301), FLOAT32).ctypes.data == address


def test_idle_memory_is_bounded():
    results = [recycling.recycled_empty((1 << 22,), FLOAT32) for _ in range(40)]
    blocks = [weakref.ref(each.base.base.block) for each in results]
    results.clear()
    assert sum(len(block()) for block in blocks if block() is not None) == recycling.MAX_KEPT_BYTES
