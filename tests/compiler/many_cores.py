"""Times a program as if each of its threads had a core, by running their shares of each step one after another."""

import ctypes
import time
from itertools import pairwise

import numpy as np

from hybrid.codegen.cpu.runner import Record, Table
from hybrid.runtime.cpu.memory import aligned_empty

_KERNEL = ctypes.PYFUNCTYPE(None, *[ctypes.c_int64] * 6)
_ROUNDS = 5


def timed_in_shares(program, arrays):
    """The first result, and the sum over the steps of the seconds that the slowest share takes."""
    table, workspace_bytes, outputs, _ = program._executable._binding(arrays)
    workspace = aligned_empty((workspace_bytes,), np.dtype(np.uint8))
    results = [allocate(shape, dtype) for allocate, shape, dtype in outputs]
    bases = [*(x.ctypes.data for x in (workspace, *arrays, *results)), 0]  # the last is base -1
    scratch = workspace[table[Table.SCRATCH_OFFSET] :]

    def seconds_of_shares(record):
        count, units, tasks = record[[Record.ADDRESSES, Record.UNITS, Record.TASKS]].tolist()
        pairs, integers = np.split(record[Record.HEADER :], [2 * count])
        addresses = np.array([bases[base] + offset for base, offset in pairs.reshape(-1, 2).tolist()])
        kernel, threads = _KERNEL(int(record[Record.FUNCTION])), min(tasks, program.threads)
        before, after = (addresses.ctypes.data, integers.ctypes.data), (scratch.ctypes.data, bases[0])
        seconds = []
        for begin, end in [(0, 0), *pairwise(units * n // threads for n in range(threads + 1))]:
            scratch[:8] = 0  # a thread starts with nothing prepared
            start = time.perf_counter()
            kernel(*before, begin, end, *after)
            seconds.append(time.perf_counter() - start)
        return seconds

    records, rest = [], table[Table.HEADER :]
    while len(rest):
        record, rest = np.split(rest, [rest[Record.LENGTH]])
        records.append(record)
    rounds = [[seconds_of_shares(record) for record in records] for _ in range(_ROUNDS)]
    fastest = (np.min(step, axis=0) for step in zip(*rounds, strict=True))  # whatever else the machine was doing
    return results[0], sum(max(shares) - empty_call for empty_call, *shares in fastest)
