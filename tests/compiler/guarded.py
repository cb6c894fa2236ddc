"""Runs a CPU program so that a stray access shows.

Inputs, outputs and the workspace end at a page that cannot be touched. Unwritten memory is NaN, and
each temporary is followed by bytes that must stay as they are.
"""

import ctypes
import math
import mmap
import sys
from itertools import accumulate
from unittest import mock

import numpy as np

import hybrid as hy
from hybrid.codegen.cpu.driver import translation
from hybrid.codegen.cpu.driver.image import Context, Status
from hybrid.runtime.cpu import loader
from hybrid.runtime.cpu.runner import Runner

ISAS = hy.cpu.supported_isas()
GUARD_BYTES = 64


def fenced(shape, dtype):
    size = math.prod(shape) * np.dtype(dtype).itemsize
    room = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, room + 2 * mmap.PAGESIZE), np.uint8)
    pages[:] = 0xFF
    if sys.platform != "win32":
        for fence in (0, room + mmap.PAGESIZE):
            assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages.ctypes.data + fence), mmap.PAGESIZE, 0) == 0
    return np.ndarray(shape, dtype, pages, mmap.PAGESIZE + room - size)


class GuardedRunner(Runner):
    def __init__(self, linked):
        super().__init__(linked)
        self._workspaces, self._allocators = [], (fenced, fenced)

    def _new_workspace(self, size, grows):
        return fenced((size,), np.uint8)

    def _new_room(self, size, old_size):
        return fenced((size,), np.uint8)


def run_guarded(compiled, *arrays):
    """The program's results, as a list. It may also be an executable."""
    compiled = getattr(compiled, "_executable", compiled)
    inputs = [fenced(np.shape(x), np.asarray(x).dtype) for x in arrays]
    for copy, array in zip(inputs, arrays, strict=True):
        copy[...] = array

    def apart(lifetimes, typical, sizes):
        starts = list(accumulate((sizes[node] + GUARD_BYTES for node in lifetimes), initial=0))
        return dict(zip(lifetimes, starts, strict=False)), starts[-1]

    with mock.patch.object(translation, "plan_arena", apart):
        runner = GuardedRunner(compiled.link(compiled.plan))
        results = runner.run(inputs)
        memory = compiled.memory(runner.dims(runner._idle[0]))
    for offset, size in memory.places.values():
        if offset < memory.arena:
            after = runner._workspaces[0][offset + max(size, 0) :][:GUARD_BYTES]
            assert (after == 0xFF).all(), "a kernel wrote past a temporary"
    for copy, array in zip(inputs, arrays, strict=True):
        assert copy.tobytes() == np.asarray(array).tobytes(), "a kernel wrote to an input"
    return [result.copy() for result in results]


def workspace_bytes(program, *shapes):
    """What a call with inputs of these shapes would need."""
    call = program._executable.runner._new_call()
    prepare = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)(loader.address("hybrid_prepare"))
    dims = np.array([extent for shape in shapes for extent in shape], np.int64)
    assert prepare(call.address, dims.ctypes.data) == Status.DONE
    return call.words[Context.WORKSPACE_BYTES]


def assert_close(actual, expected, tolerance=2e-5, least_scale=0):
    """Within a share of the largest finite value, or of `least_scale` where all of them may have cancelled."""
    expected = expected.detach().numpy() if hasattr(expected, "detach") else expected
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(actual, expected)
        return
    tolerance *= 1e-7 if expected.dtype == np.float64 else 1
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=least_scale)
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance * scale)


def normal(*shape, dtype="float32", seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape), dtype)
