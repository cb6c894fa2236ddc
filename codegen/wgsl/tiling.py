"""Which tile suits a contraction. Large tiles reuse more, but the device must first be filled."""

from __future__ import annotations

from hybrid.codegen.wgsl.contraction import Tile, quad_count
from hybrid.codegen.wgsl.loops import power_of_two_below
from hybrid.codegen.wgsl.module import Target
from hybrid.ir.kernel import Contraction, extent
from hybrid.ir.sizes import Size

TILE_FAMILIES = [
    Tile(1, 4, 4, 1, 64),
    Tile(4, 4, 8, 1, 16),
    Tile(8, 4, 8, 8, 2),
    Tile(8, 8, 8, 16, 4, True),
    Tile(4, 4, 16, 16, 4, True),
]


def tiles_for(anchor: Contraction, target: Target) -> list[tuple[Size, Tile]]:
    """Tiles in order of preference, each with a size that is at least 0 where it suits. The last always does."""
    rows, columns, quads = extent(*anchor.rows), extent(anchor.column), quad_count(anchor)
    results = extent(*anchor.batch) * rows * columns
    depth = power_of_two_below(quads // 2) if isinstance(quads, int) else 64
    return [
        (2 - rows, Tile(1, 4, 4, 1, min(depth, 64))),
        (results - 64 * target.busy_threads, Tile(8, 8, 8, 16, 4, staged=True)),
        (0, Tile(4, 4, 8, 16 // min(depth, 16), min(depth, 16))),
    ]
