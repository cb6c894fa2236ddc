"""Times a program as if each of its threads had a core, by running their shares of each step one after another."""

import ctypes
import time
from itertools import pairwise

import numpy as np

from hybrid.codegen.cpu.driver.bytecode import Launch
from hybrid.codegen.cpu.driver.image import Context
from hybrid.runtime.cpu.runner import Runner

_KERNEL = ctypes.PYFUNCTYPE(None, *[ctypes.c_int64] * 6)
_ROUNDS = 5


def timed_in_shares(program, arrays):
    """The first result, and the sum over the steps of the seconds that the slowest share takes."""
    linked, timed = program._executable.runner.linked, []

    def run_shares(step, call):
        """In the driver's place, which then goes on after the launch."""
        registers, words = call.words, linked.image.code[call.words[Context.POSITION] :]
        length = Launch.HEADER + 2 * words[Launch.ARGUMENTS]
        units, tasks, base, offset = registers[words[Launch.UNITS : Launch.SCRATCH_BYTES]].tolist()
        arguments = registers[words[Launch.HEADER : length]].reshape(-1, 2).sum(1)
        before = arguments.ctypes.data, arguments.ctypes.data + 8 * words[Launch.ADDRESSES]
        kernel, threads = _KERNEL(int(registers[words[2]])), min(tasks, program.threads)
        timed.append([])
        for begin, end in [(0, 0), *pairwise(units * n // threads for n in range(threads + 1))]:
            ctypes.memset(base + offset, 0, 8)  # a thread starts with nothing prepared
            start = time.perf_counter()
            kernel(*before, begin, end, base + offset, call.address)
            timed[-1].append(time.perf_counter() - start)
        registers[Context.POSITION] += length
        registers[Context.BUDGET] = 0

    runner = Runner(linked, watch=run_shares)
    results = [runner.run(arrays)[0] for _ in range(_ROUNDS)]
    steps = len(timed) // _ROUNDS
    fastest = (np.min(timed[step::steps], axis=0) for step in range(steps))  # whatever else the machine was doing
    return results[0], sum(max(shares) - empty_call for empty_call, *shares in fastest)
