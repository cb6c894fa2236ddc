"""Which tile suits a contraction. Large tiles reuse more, but the device must first be filled.

The tiles and their thresholds come from sweeps over matmul and convolution shapes on an NVIDIA H100.
"""

from __future__ import annotations

from hybrid.codegen.wgsl.language.module import Target
from hybrid.codegen.wgsl.language.scope import power_of_two_within
from hybrid.codegen.wgsl.schedules.contraction import Tile, quad_count
from hybrid.ir.base.sizes import Size, ceildiv, minimum
from hybrid.ir.kernel.kernels import Contraction, extent

_THREADS = 128
_WORTH_STAGING = 1 << 21  # results
_WORTH_STAGING_TAPS = 1 << 17  # finding a tap's pixels costs more than a plain load, so sharing them pays sooner


def tiles_for(anchor: Contraction, target: Target) -> list[tuple[Size, Tile]]:
    """Tiles in order of preference, each with a size that is at least 0 where it suits. The last always does."""
    rows, columns, quads = extent(*anchor.rows), extent(anchor.column), quad_count(anchor)
    results, busy = extent(*anchor.batch) * rows * columns, target.busy_threads
    across = power_of_two_within(2 * ceildiv(columns, 4) - 1, 8)

    def direct(height: int, layers: int) -> Tile:
        return Tile(height, 4, across, max(_THREADS // across // layers, 1), layers)

    # A sum much longer than there are results, as in a convolution's weight gradient, takes all the layers that fit.
    most_layers = 256 // across if isinstance(quads, int) and quads >= 192 else min(16, busy // 32)
    large = minimum(results - _WORTH_STAGING, columns - 128, rows - 64, quads - 16)
    many_taps = minimum(results - _WORTH_STAGING_TAPS, columns - 64, quads - 32) if anchor.taps else -1
    return [
        (2 - rows, Tile(1, 4, 4, 1, power_of_two_within(quads // 2, 64))),
        (large, Tile(8, 8, 16, 8, 4, staged=True)),
        (many_taps, Tile(4, 4, 16, 8, 8, staged=True)),
        (minimum(results - 4 * busy, rows - 16), direct(8, power_of_two_within(quads // 4, min(8, busy // 1024)))),
        (0, direct(4, power_of_two_within(quads // 2, most_layers))),
    ]
