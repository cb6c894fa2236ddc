"""A decoder's weights in memory, as the CPU's kernels read them: matrices in panels, and vectors in float32."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate

import numpy as np

from hybrid.ir.base.dtypes import Array
from hybrid.ir.base.pages import Pages
from hybrid.ir.ops.panels import FORMATS, WIDTH
from hybrid.runtime.base.parallel import in_parallel
from hybrid.runtime.cpu import jit, loader
from hybrid.runtime.cpu.cache import Key, key_of
from hybrid.runtime.cpu.host import host_target, memory_bytes
from hybrid.runtime.cpu.kept import find_blocks, keep_blocks
from hybrid.runtime.cpu.memory import aligned
from hybrid.runtime.model_copies import Original
from hybrid.text.files.stored import StoredTensor, Weights

_PIECE_BYTES = 512 << 10  # read and packed while it is in the second cache
_PIECES_PER_JOB = 32  # threads that fill one huge page would wait for each other
_MAX_THREADS = 8


def _nbytes(tensor: StoredTensor) -> int:
    if len(tensor.shape) == 1:
        return 4 * tensor.shape[0]
    return tensor.row_count // tensor.shape[-2] * FORMATS[tensor.kind].matrix_bytes(*tensor.shape[-2:])


def _packer(kind: str) -> Callable[[int, int, int, int], None]:
    from hybrid.codegen.cpu.schedules.panel_packing import Packer  # kept weights need no code generator

    jit.load([module := Packer(kind)], host_target(None))
    return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)(loader.address(module.symbol))


def packed(weights: Weights, threads: int, files: Original | None = None) -> dict[str, Array]:
    """By name, in one block of memory. If the weights follow from `files` alone, the cache keeps that block."""
    sizes = list(map(_nbytes, weights.values()))
    *starts, total = accumulate(map(aligned, sizes), initial=0)
    if total > memory_bytes():  # the system would promise it, and then kill the process
        raise MemoryError(f"the weights take {total:,} bytes, but this process may have {memory_bytes():,}")

    def parts(memory: Array) -> dict[str, Array]:
        return {
            name: memory[start : start + size].view(np.float32 if len(tensor.shape) == 1 else np.uint8)
            for (name, tensor), start, size in zip(weights.items(), starts, sizes, strict=True)
        }

    def key(files: Original) -> Key:
        return key_of((files.model, described(weights)), files.digests)

    if files and files.looks_unchanged() and (found := find_blocks(key(files))):
        (kept,), _ = found
        return parts(kept)
    memory = np.frombuffer(Pages(total).whole, np.uint8)
    _fill(arrays := parts(memory), weights, threads)
    if files and files.is_unchanged():
        keep_blocks(key(files), [memory])
    return arrays


def described(weights: Weights) -> list[tuple[str, str, tuple[int, ...]]]:
    return [(name, tensor.kind, tensor.shape) for name, tensor in weights.items()]


def _fill(arrays: Mapping[str, Array], weights: Weights, threads: int) -> None:
    packers = {kind: _packer(kind) for kind in {x.kind for x in weights.values() if len(x.shape) > 1}}
    for name, tensor in weights.items():
        if len(tensor.shape) == 1:
            arrays[name][...] = tensor.floats()
    pieces = [(x, *each) for name, x in weights.items() if len(x.shape) > 1 for each in _pieces(x, arrays[name])]

    def fill(first: int) -> None:
        for tensor, start, stop, out in pieces[first : first + _PIECES_PER_JOB]:
            rows, form = tensor.rows(start, stop), FORMATS[tensor.kind]
            if any(padding := (-len(rows) % WIDTH, -rows.shape[1] % form.nbytes)):
                rows = np.pad(rows, [(0, each) for each in padding])
            assert rows.flags.c_contiguous and rows.nbytes == out.nbytes
            packers[tensor.kind](rows.ctypes.data, out.ctypes.data, len(out), rows.shape[1] // form.nbytes)

    in_parallel(fill, range(0, len(pieces), _PIECES_PER_JOB), min(threads, _MAX_THREADS))


def _pieces(tensor: StoredTensor, out: Array) -> Iterator[tuple[int, int, Array]]:
    """Ranges of rows, each with its panels."""
    columns, depth = tensor.shape[-2:]
    panel_bytes = FORMATS[tensor.kind].panel_bytes(depth)
    step = max(_PIECE_BYTES // panel_bytes, 1)
    for number, matrix in enumerate(out.reshape(tensor.row_count // columns, -1, panel_bytes)):
        for panel in range(0, len(matrix), step):
            start, stop = (number * columns + min(each * WIDTH, columns) for each in (panel, panel + step))
            yield start, stop, matrix[panel : panel + step]
