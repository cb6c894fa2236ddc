"""Matmul with few results: operands go straight to registers, and the depth is shared out to fill the device."""

from __future__ import annotations

from hybrid.codegen.wgsl.language.module import Module, SharedArray
from hybrid.codegen.wgsl.language.scalars import Value, type_name
from hybrid.codegen.wgsl.language.scope import Scope
from hybrid.codegen.wgsl.language.writer import plus, times
from hybrid.codegen.wgsl.schedules.blocks import Block, block_named
from hybrid.codegen.wgsl.schedules.contraction import Operands, Tile
from hybrid.codegen.wgsl.schedules.grid import Place
from hybrid.codegen.wgsl.schedules.loops import folded
from hybrid.ir.base.sizes import ceildiv
from hybrid.ir.kernel.kernels import Contraction


def emit_direct(module: Module, anchor: Contraction, tile: Tile) -> None:
    operands, scope = Operands(module, anchor, tile), Scope(module)
    with scope.entry(f"matmul in {tile}", operands.grid.workgroups, tile.threads):
        rest, x = scope.split("thread", str(tile.across))
        team, layer = scope.split(rest, str(tile.depth))
        row, first_column, exists = operands.grid.place(module, team)
        layer, column = module.let("layer", layer), module.let("column", plus(first_column, times(x, 4)))
        rows = [plus(row, n) for n in range(0, tile.rows, tile.height)]
        columns = [plus(column, n * tile.across) for n in range(0, tile.columns, 4)]
        totals = operands.zeros()
        turns = ceildiv(operands.quads, tile.depth)
        with module.loop("quad", layer, scope.size(operands.quads), tile.depth, turns) as quad:
            lefts = [block_named(module.let("a", f"left(batch, {at}, {quad})"), tile.height) for at in rows]
            rights = [block_named(module.let("b", f"right(batch, {quad}, {at})")) for at in columns]
            operands.multiply(totals, lefts, rights)
        partials = None
        if tile.depth > 1:
            partials = module.shared("partials", type_name(operands.dtype, True), tile.threads * tile.height)
        for row, row_totals in zip(rows, totals, strict=True):
            for column, block in zip(columns, row_totals, strict=True):
                if partials:
                    _finish_layers(operands, partials, layer, block, Place(row, column, exists))
                else:
                    with module.when(exists):
                        for line, total in enumerate(block):
                            operands.finish(plus(row, line), column, total)


def _finish_layers(operands: Operands, partials: SharedArray, layer: str, block: Block, place: Place) -> None:
    """Adds up the layers' blocks. The first layers each take a line."""
    module, tile = operands.module, operands.tile
    for number, total in enumerate(block):
        module.line(partials.write(plus("thread", number * tile.threads), total.text))
    module.barrier()
    for start in range(0, tile.height, tile.depth):
        with module.when(place.exists, f"{layer} < {tile.height}" if tile.depth > tile.height else ""):
            line = module.let("line", plus(layer, start))
            first = module.let("first", f"{line} * {tile.threads} + thread - {layer} * {tile.across}")
            parts = [Value(partials.read(plus(first, n * tile.across)), True) for n in range(tile.depth)]
            while len(parts) > 1:
                parts = [folded(module, "add", operands.dtype, parts[n : n + 4]) for n in range(0, len(parts), 4)]
            operands.finish(plus(place.row, line), place.column, parts[0])
    module.barrier()
