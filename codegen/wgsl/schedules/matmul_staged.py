"""Matmul with many results: a workgroup shares operand tiles, and fetches the next while it multiplies."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from hybrid.codegen.wgsl.language.module import Module, SharedArray
from hybrid.codegen.wgsl.language.scalars import Value, type_name
from hybrid.codegen.wgsl.language.scope import Scope
from hybrid.codegen.wgsl.language.writer import plus, times
from hybrid.codegen.wgsl.schedules.blocks import Block, block_named, block_type
from hybrid.codegen.wgsl.schedules.contraction import Operands, Tile
from hybrid.ir.base.sizes import ceildiv
from hybrid.ir.kernel.kernels import Contraction


class _Stage(NamedTuple):
    """One operand's tile in workgroup memory. Lines of neighbouring blocks are adjacent, to avoid bank conflicts."""

    array: SharedArray
    width: int  # in blocks

    def places(self, quad: str, block: str) -> list[str]:
        first = times(quad, 4 * self.width)
        return [plus(first, block, line * self.width) for line in range(4)]

    def read(self, module: Module, quad: str, block: str) -> Block:
        return [Value(module.let("line", self.array.read(place)), True) for place in self.places(quad, block)]


class _Errand(NamedTuple):
    """A block that an invocation brings to a stage for each step, if `mine` holds."""

    stage: _Stage
    mine: str
    quad: str
    block: str
    held: str
    fetch: Callable[[str, str], str]


def emit_staged(module: Module, anchor: Contraction, tile: Tile) -> None:
    operands, scope = Operands(module, anchor, tile), Scope(module)
    threads, element = tile.threads, type_name(operands.dtype, True)
    widths = tile.rows * tile.down // 4, tile.columns * tile.across // 4
    lefts, rights = (_Stage(module.shared("stage", element, 4 * tile.depth * width), width) for width in widths)
    with scope.entry(f"matmul in {tile}", operands.grid.workgroups, threads):
        first_row, first_column, _ = operands.grid.place(module, "0")
        y, x = (module.let("at", text) for text in scope.split("thread", str(tile.across)))
        fetches: dict[_Stage, Callable[[str, str], str]] = {
            lefts: lambda quad, block: f"left(batch, {first_row} + 4 * {block}, {quad})",
            rights: lambda quad, block: f"right(batch, {quad}, {first_column} + 4 * {block})",
        }
        errands = []
        for stage, fetch in fetches.items():
            count = stage.width * tile.depth
            # Right blocks go to the last invocations, which may have no left block to bring.
            runner = "thread" if stage is lefts or count >= threads else f"(thread + {count}) % {threads}"
            for start in range(0, count, threads):
                number = module.let("errand", plus(runner, start))
                if stage is lefts:
                    block, quad = scope.split(number, str(tile.depth))
                else:
                    quad, block = scope.split(number, str(stage.width))
                mine = f"{number} < {count}" if start + threads > count else ""
                held = module.var("held", f"{block_type(operands.dtype)}()")
                errands.append(_Errand(stage, mine, module.let("quad", quad), module.let("block", block), held, fetch))
        quads = scope.size(operands.quads)

        def fetch_from(first_quad: str) -> None:
            for errand in errands:
                quad = module.let("quad", plus(first_quad, errand.quad))
                module.assign(errand.held, f"{block_type(operands.dtype)}()")
                with module.when(errand.mine, f"{quad} < {quads}"):
                    module.assign(errand.held, errand.fetch(quad, errand.block))

        totals = operands.zeros()
        row_blocks = [plus(y, n * tile.down) for n in range(tile.rows // 4)]
        column_blocks = [plus(x, n * tile.across) for n in range(tile.columns // 4)]
        fetch_from("0")
        with module.loop("step", 0, quads, tile.depth, ceildiv(operands.quads, tile.depth)) as step:
            for errand in errands:
                with module.when(errand.mine):
                    places = errand.stage.places(errand.quad, errand.block)
                    for place, line in zip(places, block_named(errand.held), strict=True):
                        module.line(errand.stage.array.write(place, line.text))
            module.barrier()
            fetch_from(plus(step, tile.depth))
            for quad in map(str, range(tile.depth)):
                left_blocks = [lefts.read(module, quad, block) for block in row_blocks]
                operands.multiply(totals, left_blocks, [rights.read(module, quad, block) for block in column_blocks])
            module.barrier()
        for row_block, row_totals in zip(row_blocks, totals, strict=True):
            for column_block, results in zip(column_blocks, row_totals, strict=True):
                column = plus(first_column, times(column_block, 4))
                for offset, total in enumerate(results):
                    operands.finish(plus(first_row, times(row_block, 4), offset), column, total)
