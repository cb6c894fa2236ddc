"""A decoder's weights in memory, as the CPU's kernels read them: matrices in panels, and vectors in float32."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate

import numpy as np

from hybrid.ir.base.dtypes import Array
from hybrid.ir.base.pages import Pages
from hybrid.ir.ops.panels import FORMATS, WIDTH, pack
from hybrid.runtime.cpu.memory import aligned
from hybrid.text.stored import StoredTensor, Weights

_PIECE_BYTES = 256 << 10  # read and packed while it is in the second cache


def _nbytes(tensor: StoredTensor) -> int:
    if len(tensor.shape) == 1:
        return 4 * tensor.shape[0]
    return tensor.row_count // tensor.shape[-2] * FORMATS[tensor.kind].matrix_bytes(*tensor.shape[-2:])


def room_for(weights: Weights) -> dict[str, Array]:
    """An unfilled array for each."""
    sizes = list(map(_nbytes, weights.values()))
    *starts, total = accumulate(map(aligned, sizes), initial=0)
    memory = np.frombuffer(Pages(total).whole, np.uint8)
    return {
        name: memory[start : start + size].view(np.float32 if len(tensor.shape) == 1 else np.uint8)
        for (name, tensor), start, size in zip(weights.items(), starts, sizes, strict=True)
    }


def fillers(tensor: StoredTensor, out: Array) -> Iterator[Callable[[], None]]:
    """Jobs that together fill a tensor's array, in any order and on any thread."""
    if len(tensor.shape) == 1:
        yield lambda: np.copyto(out, tensor.floats())
        return
    columns, depth = tensor.shape[-2:]
    panel_bytes = FORMATS[tensor.kind].panel_bytes(depth)
    step = max(_PIECE_BYTES // panel_bytes, 1)
    for number, matrix in enumerate(out.reshape(tensor.row_count // columns, -1, panel_bytes)):
        for panel in range(0, len(matrix), step):
            start, stop = (number * columns + min(each * WIDTH, columns) for each in (panel, panel + step))
            yield partial(_fill, tensor, start, stop, matrix[panel : panel + step])


def _fill(tensor: StoredTensor, start: int, stop: int, out: Array) -> None:
    pack(tensor.rows(start, stop), tensor.kind, out)
