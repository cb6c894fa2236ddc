"""Whole programs in the cache on disk: code, bytecode and packed weights. A hit compiles and packs nothing."""

from __future__ import annotations

import math
import pickle
from bisect import bisect
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from hybrid.codegen.cpu.targets import Target
from hybrid.ir.base.dtypes import Array
from hybrid.ir.graph.ports import Port
from hybrid.runtime.base.backend import Options
from hybrid.runtime.base.digests import memory_digest
from hybrid.runtime.cpu import cache as disk
from hybrid.runtime.cpu import loader
from hybrid.runtime.cpu.huge_pages import promote_soon
from hybrid.runtime.cpu.memory import aligned, as_aligned
from hybrid.runtime.cpu.native import DRIVER_SYMBOLS
from hybrid.runtime.cpu.runner import Linked, Runner

if TYPE_CHECKING:
    from hybrid.ir.graph.nodes import Graph


def keep_blocks(key: disk.Key, blocks: Sequence[Array], details: Any = None) -> None:
    """`details` can be pickled."""

    def fill(stream: BinaryIO) -> bytes:
        spans = []
        for block in blocks:
            stream.write(bytes(aligned(stream.tell()) - stream.tell()))
            content = block.reshape(-1).view(np.uint8).data
            spans.append((stream.tell(), len(content), memory_digest(content)))
            stream.write(content)
        return pickle.dumps((spans, details))

    disk.write_with_payload(key, sum(block.nbytes for block in blocks), fill)


def find_blocks(key: disk.Key) -> tuple[list[Array], Any] | None:
    """What `keep_blocks` was given, as read-only bytes. The first block is the one that calls stream through."""
    if (entry := disk.read(key)) is None:
        return None
    spans, details = pickle.loads(entry.note)
    if any(memory_digest(entry.payload[start : start + size]) != digest for start, size, digest in spans):
        return None
    payload = as_aligned(np.frombuffer(entry.payload, np.uint8))
    blocks = [payload[start : start + size] for start, size, _ in spans]
    promote_soon(payload, len(blocks[0]))
    return blocks, details


def keep(key: disk.Key, linked: Linked, details: Any = None) -> None:
    """It calls no host functions."""
    objects = {symbol: loader.objects[symbol] for symbol in (*DRIVER_SYMBOLS, *linked.image.functions)}
    starts = sorted((block.ctypes.data, number) for number, block in enumerate(linked.blocks))
    owners = (starts[bisect(starts, (address, math.inf)) - 1] for address in linked.constants)
    places = [(number, address - start) for address, (start, number) in zip(linked.constants, owners, strict=True)]
    keep_blocks(key, linked.blocks, (objects, linked._replace(blocks=(), constants=()), places, details))


def find(key: disk.Key) -> tuple[Linked, Any] | None:
    """What `keep` was given."""
    if not (found := find_blocks(key)):
        return None
    blocks, (objects, linked, places, details) = found
    loader.load_objects(objects)
    starts = [block.ctypes.data for block in blocks]
    return linked._replace(blocks=blocks, constants=[starts[number] + at for number, at in places]), details


def kept_runner(
    name: object, inputs: Sequence[Port], trace: Callable[[], Graph], target: Target, threads: int
) -> Runner:
    """For a graph that takes its weights as inputs. Only `name` and our own source may decide what `trace` gives."""
    if found := find(key := disk.key_of((name, inputs, target, threads))):
        return Runner(found[0])
    from hybrid.runtime.cpu.executable import CpuExecutable
    from hybrid.runtime.cpu.planning import planned  # the compiler takes long to import

    options = Options("cpu", target.isa, threads)
    runner = CpuExecutable(planned(trace(), options), options).runner
    keep(key, runner.linked)
    return runner
