"""Which tile of a product's results each team of invocations computes."""

from __future__ import annotations

from typing import NamedTuple

from hybrid.codegen.wgsl.language.module import Module
from hybrid.codegen.wgsl.language.scope import Scope, is_multiple
from hybrid.codegen.wgsl.language.writer import plus, times
from hybrid.ir.base.sizes import Size, ceildiv


class Place(NamedTuple):
    row: str
    column: str
    exists: str  # a condition, or empty if it always holds


class Grid(NamedTuple):
    """Tiles of `height` by `width`, numbered down the rows, then along the columns, then through the batch.

    A workgroup's `teams` take consecutive tiles. With many rows they share their columns' operand in the cache, and
    with few they go on to further columns, so that none idles, whatever the sizes turn out to be.
    """

    batch: Size
    rows: Size
    columns: Size
    height: int
    width: int
    teams: int

    @property
    def tiles(self) -> Size:
        return self.batch * ceildiv(self.rows, self.height) * ceildiv(self.columns, self.width)

    @property
    def workgroups(self) -> Size:
        return ceildiv(self.tiles, self.teams)

    def place(self, module: Module, team: str) -> Place:
        """Names `batch`, and gives where the tile starts for this team of the workgroup."""
        scope, exists = Scope(module), ""
        tile = module.let("tile", plus(times("group", self.teams), team) if self.teams > 1 else "group")
        if not is_multiple(self.tiles, self.teams):  # spare teams must reach the barriers too, so they repeat a tile
            exists = module.let("exists", f"{tile} < {scope.size(self.tiles)}")
            tile = module.let("tile", f"min({tile}, {scope.size(self.tiles - 1)})")
        rest, down = scope.split(tile, scope.size(ceildiv(self.rows, self.height)))
        batch, along = scope.split(rest, scope.size(ceildiv(self.columns, self.width)))
        module.line(f"let batch = {batch};")
        return Place(
            module.let("row", times(down, self.height)), module.let("column", times(along, self.width)), exists
        )
