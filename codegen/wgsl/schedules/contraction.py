"""What the matmul schedules share: functions that fetch operand blocks, and one that finishes four results.

A convolution is a matmul whose rows are output pixels and whose depth runs over taps, then channels.
"""

from __future__ import annotations

from typing import NamedTuple

from hybrid.codegen.wgsl.language.module import Module
from hybrid.codegen.wgsl.language.scalars import Value, type_name
from hybrid.codegen.wgsl.language.scope import Scope, is_multiple
from hybrid.codegen.wgsl.language.writer import plus, times
from hybrid.codegen.wgsl.schedules import blocks
from hybrid.codegen.wgsl.schedules.blocks import Block
from hybrid.codegen.wgsl.schedules.grid import Grid
from hybrid.ir.base.sizes import Size, ceildiv
from hybrid.ir.kernel.expressions import Expr
from hybrid.ir.kernel.kernels import Contraction, extent


class Tile(NamedTuple):
    """A workgroup is `across` by `down` invocations, each of which sums `rows` by `columns` results.

    With `staged`, operands pass through workgroup memory, `depth` quads at a time. Otherwise they come straight
    from their buffers, and the workgroup has `depth` layers, which take the quads in turn.
    """

    rows: int
    columns: int
    across: int
    down: int
    depth: int
    staged: bool = False

    @property
    def height(self) -> int:
        """The rows in one register block."""
        return min(self.rows, 4)

    @property
    def teams(self) -> int:
        """Unless they share staged operands, the workgroup's lines of invocations each have a tile of their own."""
        return 1 if self.staged else self.down

    @property
    def threads(self) -> int:
        return self.across * self.down * (1 if self.staged else self.depth)

    @property
    def shape(self) -> tuple[int, int]:
        """Of the results that one team computes."""
        return self.rows * self.down // self.teams, self.columns * self.across

    def __str__(self) -> str:
        shape = "x".join(map(str, self.shape))
        if self.staged:
            return f"{shape} tiles, staged in workgroup memory"
        return f"{shape} tiles, depth in {self.depth} parts" if self.depth > 1 else f"{shape} tiles"


def quad_count(anchor: Contraction) -> Size:
    """The steps of the sum, each four deep."""
    return extent(*anchor.taps) * ceildiv(extent(anchor.depth), 4)


class Operands:
    """Declares `left`, `right` and `finish`, and gives the schedules the calls to them."""

    def __init__(self, module: Module, anchor: Contraction, tile: Tile) -> None:
        self.module, self.anchor, self.tile, self.dtype = module, anchor, tile, anchor.left.dtype
        self.rows, self.columns, self.quads = extent(*anchor.rows), extent(anchor.column), quad_count(anchor)
        self.grid = Grid(extent(*anchor.batch), self.rows, self.columns, *tile.shape, tile.teams)
        self._size = Scope(module).size
        self._declare_finish()
        self._declare_right()
        self._declare_left()

    def _at_quad(self) -> tuple[Scope, str]:
        scope = Scope(self.module).at_flat(self.anchor.batch, "batch")
        if not self.anchor.taps:
            return scope, self.module.let("depth", "4 * quad")
        tap, quad = scope.split("quad", scope.size(ceildiv(extent(self.anchor.depth), 4)))
        return scope.at_flat(self.anchor.taps, tap), self.module.let("depth", times(quad, 4))

    def _declare_left(self) -> None:
        module, anchor, height = self.module, self.anchor, self.tile.height
        with module.function(f"fn left(batch: i32, row: i32, quad: i32) -> {blocks.block_type(self.dtype, height)}"):
            scope, depth = self._at_quad()
            last = scope.size(self.rows - 1)
            if len(anchor.rows) == 1:
                first = f"min(row, {scope.size((self.rows - 1) // height * height)})"
                block = blocks.read_block(scope, anchor.left, (anchor.rows[0], first), (anchor.depth, depth), height)
            else:
                pixels = [scope.at_flat(anchor.rows, f"min({plus('row', n)}, {last})") for n in range(height)]
                block = [pixel.at({anchor.depth: depth}, lanes=anchor.depth).value(anchor.left) for pixel in pixels]
            blocks.return_block(module, blocks.zero_lanes_beyond(scope, self.dtype, block, anchor.depth, depth))

    def _declare_right(self) -> None:
        module, anchor = self.module, self.anchor
        with module.function(f"fn right(batch: i32, quad: i32, column: i32) -> {blocks.block_type(self.dtype)}"):
            scope, depth = self._at_quad()
            first = module.let("column", f"min(column, {scope.size((self.columns - 1) // 4 * 4)})")
            block = blocks.read_block(scope, anchor.right, (anchor.depth, depth), (anchor.column, first))
            blocks.return_block(module, blocks.zero_lines_beyond(scope, self.dtype, block, anchor.depth, depth))

    def _declare_finish(self) -> None:
        module, anchor, grid = self.module, self.anchor, self.grid
        with module.function(f"fn finish(batch: i32, row: i32, column: i32, product: {type_name(self.dtype, True)})"):
            limits = (("row", self.rows, grid.height), ("column", self.columns, grid.width))
            with module.when(*(f"{at} < {self._size(end)}" for at, end, step in limits if not is_multiple(end, step))):
                scope = Scope(module).at_flat(anchor.batch, "batch").at_flat(anchor.rows, "row")
                scope = scope.at({anchor.column: "column"}, lanes=anchor.column)
                scope.define(Expr("product", self.dtype), Value("product", True))
                scope.store(module.kernel.stores)

    def zeros(self) -> list[list[Block]]:
        """One invocation's totals: a block for each of its row blocks and column quads."""
        tile = self.tile
        return [
            [blocks.zero_block(self.module, "total", self.dtype, tile.height) for _ in range(tile.columns // 4)]
            for _ in range(tile.rows // tile.height)
        ]

    def multiply(self, totals: list[list[Block]], lefts: list[Block], rights: list[Block]) -> None:
        for row_totals, left in zip(totals, lefts, strict=True):
            for total, right in zip(row_totals, rights, strict=True):
                blocks.multiply_into(self.module, self.dtype, total, left, right)

    def finish(self, row: str, column: str, product: Value) -> None:
        self.module.line(f"finish(batch, {row}, {column}, {product.text});")
