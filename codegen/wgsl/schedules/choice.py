"""Which schedule a kernel gets."""

from __future__ import annotations

from collections.abc import Sequence

from hybrid.codegen.wgsl.language.module import Module, Shader, Target
from hybrid.codegen.wgsl.schedules.attention import emit_attention
from hybrid.codegen.wgsl.schedules.contraction import Tile
from hybrid.codegen.wgsl.schedules.loops import emit_loops
from hybrid.codegen.wgsl.schedules.matmul_direct import emit_direct
from hybrid.codegen.wgsl.schedules.matmul_staged import emit_staged
from hybrid.codegen.wgsl.schedules.scan import emit_scan
from hybrid.codegen.wgsl.schedules.scatter import emit_scatter
from hybrid.codegen.wgsl.schedules.sort import emit_sort
from hybrid.codegen.wgsl.schedules.tiling import tiles_for
from hybrid.codegen.wgsl.schedules.transpose import emit_transpose, find_turn
from hybrid.ir.base.sizes import Size, nonnegative
from hybrid.ir.kernel.kernels import Attention, Contraction, Kernel, Loops, Scan, Scatter, Sort


def generate(kernel: Kernel, target: Target, pages: Sequence[int]) -> list[tuple[Size, Shader]]:
    """The kernel's shaders, each after a size. A launch takes the first whose size is at least 0.

    Any of them gives the right result. `pages` is the number of bindings that each buffer takes.
    """
    module = Module(kernel, target, pages)
    match anchor := kernel.anchor:
        case Contraction():
            choices = []
            for suits, tile in tiles_for(anchor, target):
                if not nonnegative(-suits - 1):
                    choices.append((suits, _generate_tiled(kernel, target, pages, tile)))
                if nonnegative(suits):
                    break
            return choices
        case Loops() if turn := find_turn(kernel, anchor):
            emit_transpose(module, anchor, turn)
        case Loops():
            emit_loops(module, anchor)
        case Attention():
            emit_attention(module, anchor)
        case Scan():
            emit_scan(module, anchor)
        case Sort():
            emit_sort(module, anchor)
        case Scatter():
            emit_scatter(module, anchor)
    return [(0, module.finish())]


def _generate_tiled(kernel: Kernel, target: Target, pages: Sequence[int], tile: Tile) -> Shader:
    assert isinstance(kernel.anchor, Contraction)
    module = Module(kernel, target, pages)
    (emit_staged if tile.staged else emit_direct)(module, kernel.anchor, tile)
    return module.finish()
