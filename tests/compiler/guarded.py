"""Runs a CPU program so that a stray access shows.

Inputs, outputs and the workspace end at a page that cannot be touched. Unwritten memory is NaN, and
each temporary is followed by bytes that must stay as they are.
"""

import ctypes
import math
import mmap
import sys
from unittest import mock

import numpy as np

import hybrid as hy
from hybrid.codegen.cpu.runner import Table
from hybrid.runtime.cpu import executable, memory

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


def run_guarded(compiled, *arrays):
    """The program's results, as a list."""
    compiled = compiled._executable
    inputs = [fenced(np.shape(x), np.asarray(x).dtype) for x in arrays]
    for copy, array in zip(inputs, arrays, strict=True):
        copy[...] = array
    ends = []

    def apart(lifetimes, sizes):
        whole = dict.fromkeys(lifetimes, (0, 0))
        offsets, size = memory.plan_arena(whole, {node: sizes[node] + GUARD_BYTES for node in lifetimes})
        ends.extend(offsets[node] + sizes[node] - size for node in lifetimes)
        return offsets, size

    compiled._bindings, compiled._workspaces = {}, []
    with mock.patch.object(executable, "plan_arena", apart), mock.patch.object(executable, "aligned_empty", fenced):
        binding = compiled._binding(inputs)
        outputs = tuple((fenced, shape, dtype) for _, shape, dtype in binding.outputs)
        results = compiled.run(inputs, binding._replace(outputs=outputs))
    (workspace,), arena_end = compiled._workspaces, binding.table[Table.SCRATCH_OFFSET]
    compiled._bindings, compiled._workspaces = {}, []
    for end in ends:
        assert (workspace[arena_end + end :][:GUARD_BYTES] == 0xFF).all(), "a kernel wrote past a temporary"
    for copy, array in zip(inputs, arrays, strict=True):
        assert copy.tobytes() == np.asarray(array).tobytes(), "a kernel wrote to an input"
    return [result.copy() for result in results]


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
