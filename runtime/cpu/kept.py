"""Whole programs in the cache on disk, for graphs that take their weights as inputs. A hit compiles nothing."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence

import numpy as np

from hybrid.codegen.cpu.driver.bytecode import Image
from hybrid.codegen.cpu.targets import Target
from hybrid.ir.graph.nodes import Graph, Port
from hybrid.runtime.base.backend import Options
from hybrid.runtime.cpu import cache as disk
from hybrid.runtime.cpu import jit
from hybrid.runtime.cpu.runner import Linked, Runner


def kept_runner(key: str, inputs: Sequence[Port], trace: Callable[[], Graph], target: Target, threads: int) -> Runner:
    """`key` must change whenever the graph that `trace` gives would."""
    key = jit.cache_key(f"program {key} {threads}", target)
    if stored := disk.read(key):
        fields, constants = json.loads(stored)
        image = Image.restored(fields)
        objects = {symbol: disk.read(jit.cache_key(symbol, target)) or b"" for symbol in image.functions}
        if all(objects.values()):
            jit.load_objects(objects)
            arrays = {text: np.frombuffer(bytes.fromhex(text), np.uint8) for text in constants}
            addresses = [arrays[text].ctypes.data for text in constants]
            return Runner(Linked(image, inputs, threads, list(arrays.values()), addresses))
    from hybrid.runtime.cpu.backend import planned
    from hybrid.runtime.cpu.executable import CpuExecutable, wanted_by  # the compiler takes long to import

    options = Options("cpu", target.isa, threads)
    executable = CpuExecutable(planned(trace(), options), options)
    wanted = wanted_by(executable.runner.image, executable.plan, executable.schedules)
    assert not any(arrangement for _, arrangement in wanted)
    constants = [weight.read().tobytes().hex() for weight, _ in wanted]
    disk.write(key, json.dumps([executable.runner.image, constants]).encode())
    return executable.runner
