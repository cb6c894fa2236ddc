"""Which tile suits a contraction. Large tiles reuse more, but the device must first be filled."""

from __future__ import annotations

from hybrid.codegen.wgsl.contraction import Tile, quad_count
from hybrid.codegen.wgsl.loops import power_of_two_below
from hybrid.codegen.wgsl.module import Target
from hybrid.ir.kernel import Contraction, extent
from hybrid.ir.sizes import Size, ceildiv, minimum

_THREADS = 128
_WORTH_STAGING = 1 << 21  # results


def _at_most(size: Size, limit: int) -> int:
    """The largest power of two within both. A size that only a call knows counts as large."""
    return power_of_two_below(min(size, limit) if isinstance(size, int) else limit)


def tiles_for(anchor: Contraction, target: Target) -> list[tuple[Size, Tile]]:
    """Tiles in order of preference, each with a size that is at least 0 where it suits. The last always does."""
    rows, columns, quads = extent(*anchor.rows), extent(anchor.column), quad_count(anchor)
    results = extent(*anchor.batch) * rows * columns
    across = _at_most(2 * ceildiv(columns, 4) - 1, 8)
    layers = _at_most(quads // 2, min(16, target.busy_threads // 32))
    return [
        (2 - rows, Tile(1, 4, 4, 1, _at_most(quads // 2, 64))),
        (minimum(results - _WORTH_STAGING, columns - 128, quads - 16, rows - 128), Tile(8, 8, 16, 8, 4, staged=True)),
        (minimum(results - 32 * target.busy_threads, rows - 16), Tile(8, 4, across, 64 // across, 1)),
        (0, Tile(4, 4, across, _THREADS // across // layers, layers)),
    ]
