from contextlib import contextmanager

import numpy as np

import hybrid as hy
from hybrid.ir.graph.interpreter import interpret
from hybrid.runtime.gpu.arrays import upload
from hybrid.runtime.gpu.device import shared_device
from tests.op_table import listed


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


@contextmanager
def default_device(device):
    hy.set_default_device(device)
    try:
        yield
    finally:
        hy.set_default_device(None)


@contextmanager
def counting():
    """Gives a dictionary that has, after the block, how much each of `hy.gpu.stats()` grew."""
    grown, before = {}, hy.gpu.stats()
    yield grown
    grown.update({name: now - getattr(before, name) for name, now in hy.gpu.stats()._asdict().items()})


def spoil_idle_memory():
    """Fills the small idle buffers with NaN, so that a result which depends on stale memory shows it."""
    memory = (device := shared_device()).memory
    for number, size in memory._workspace.values():
        device.queue.write(memory.buffers[number], np.full(min(size, 1 << 18) // 4, np.nan, np.float32))
    sizes = [size for size, idle in memory._idle.items() for _ in idle[:8] if size <= 1 << 18]
    return len([upload(np.full(size // 4, np.nan, np.float32)) for size in sizes])


def assert_close(actual, expected, tolerance=1e-5):
    """Floats may differ by a share of the largest finite one."""
    for ours, theirs in zip(map(np.asarray, listed(actual)), map(np.asarray, listed(expected)), strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        if theirs.dtype.kind in "biu":
            np.testing.assert_array_equal(ours, theirs)
        else:
            ours, theirs = ours.astype(np.float32), theirs.astype(np.float32)
            scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * scale)


def check(function, *arrays, dynamic=None, tolerance=1e-5):
    """Compiles the function, compares it with the reference interpreter, and gives the program."""
    graph = hy.trace(function, *arrays, dynamic=dynamic)
    program = hy.compile(graph, device="gpu")
    program(*arrays)
    spoil_idle_memory()
    assert_close(program(*arrays), interpret(graph, arrays), tolerance)
    return program
