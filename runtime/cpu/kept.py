"""Whole programs in the cache on disk: code, bytecode and packed weights. A hit compiles and packs nothing."""

from __future__ import annotations

import os
import pickle
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from hybrid.codegen.cpu.targets import Target
from hybrid.ir.graph.ports import Port
from hybrid.runtime.base.backend import Options
from hybrid.runtime.base.digests import memory_digest, source_digest
from hybrid.runtime.cpu import cache as disk
from hybrid.runtime.cpu import loader
from hybrid.runtime.cpu.huge_pages import promote_soon
from hybrid.runtime.cpu.memory import as_aligned, end_to_end
from hybrid.runtime.cpu.native import DRIVER_SYMBOLS
from hybrid.runtime.cpu.runner import Linked, Runner

if TYPE_CHECKING:
    from hybrid.ir.graph.nodes import Graph


def key_of(name: object, content: object = None) -> disk.Key:
    """`name` says which program it is, and `content` what it was made from. Each installation has its own entries."""
    return disk.Key(
        repr((name, os.path.dirname(__file__), sys.implementation.cache_tag, np.__version__, sys.platform)),
        "program",
        repr((content, source_digest(), object.__basicsize__)),
    )


def keep(key: disk.Key, linked: Linked, details: Any = None) -> None:
    """It calls no host functions, and `details` can be pickled."""
    starts, offsets = end_to_end(linked.blocks, linked.constants)
    objects = {symbol: loader.objects[symbol] for symbol in (*DRIVER_SYMBOLS, *linked.image.functions)}

    def fill(stream: BinaryIO) -> bytes:
        spans = []
        for start, block in zip(starts, linked.blocks, strict=True):
            content = block.reshape(-1).view(np.uint8).data
            stream.write(bytes(start - stream.tell()))
            stream.write(content)
            spans.append((start, len(content), memory_digest(content)))
        return pickle.dumps((objects, linked._replace(blocks=(), constants=offsets), spans, details))

    disk.write_with_payload(key, sum(block.nbytes for block in linked.blocks), fill)


def find(key: disk.Key) -> tuple[Linked, Any] | None:
    """What `keep` was given."""
    if (entry := disk.read(key)) is None:
        return None
    objects, linked, spans, details = pickle.loads(entry.note)
    if any(memory_digest(entry.payload[start : start + size]) != digest for start, size, digest in spans):
        return None
    payload = as_aligned(np.frombuffer(entry.payload, np.uint8))
    blocks, base = [payload[start : start + size] for start, size, _ in spans], payload.ctypes.data
    promote_soon(blocks[0])
    loader.load_objects(objects)
    return linked._replace(blocks=blocks, constants=[base + offset for offset in linked.constants]), details


def kept_runner(
    name: object, inputs: Sequence[Port], trace: Callable[[], Graph], target: Target, threads: int
) -> Runner:
    """For a graph that takes its weights as inputs. Only `name` and our own source may decide what `trace` gives."""
    if found := find(key := key_of((name, inputs, target, threads))):
        return Runner(found[0])
    graph = trace()
    from hybrid.runtime.cpu.backend import planned  # the compiler takes long to import
    from hybrid.runtime.cpu.executable import CpuExecutable

    options = Options("cpu", target.isa, threads)
    runner = CpuExecutable(planned(graph, options), options).runner
    keep(key, runner.linked)
    return runner
