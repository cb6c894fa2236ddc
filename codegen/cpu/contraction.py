"""The schedule of matmul and convolution.

A unit of work is one panel of columns for one block of rows. The panel stays in the second-level cache
while register tiles sweep down the block, and those tiles fetch the next panel on their way. Each tile's
epilogue runs straight after it, so its stores drain behind the next tile's arithmetic.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from hybrid.codegen.cpu.emitter import Function, Int, Value, ceildiv
from hybrid.codegen.cpu.points import Point
from hybrid.codegen.cpu.schedule import Frame, Launch, Schedule, padded
from hybrid.codegen.cpu.targets import Target
from hybrid.codegen.cpu.tiles import Panels, TileCall, row_tiles
from hybrid.ir import sizes
from hybrid.ir.dtypes import Array
from hybrid.ir.expressions import Expr, Substitution
from hybrid.ir.kernel import Contraction, Kernel, Store, extent
from hybrid.ir.sizes import Size, evaluate

_PANEL_BYTES = 192 << 10  # of the right operand, at a time
_RESIDENT_BYTES = 384 << 10  # a right operand this small stays in the cache from block to block
_MAX_BLOCK_ROWS = 288
_UNITS_PER_THREAD = 8


class ContractionSchedule(Schedule):
    flushes_denormals = True
    parameter_count = 2

    def __init__(self, kernel: Kernel, target: Target) -> None:
        super().__init__(kernel, target)
        assert isinstance(kernel.anchor, Contraction)
        self.anchor = anchor = kernel.anchor
        self.dtype = anchor.left.dtype
        self.panels = Panels(target, self.dtype, extent(anchor.column))
        self.helpers = self.panels.tiles
        self.taps = evaluate(extent(*anchor.taps), {})
        self.depth_block, self.tap_block = self._blocks()
        self.packed_axes = self._packed_axes()

    def _blocks(self) -> tuple[int, int]:
        """How much of the depth, and how many taps, make one pass over a block of rows."""
        most, depth = min(_PANEL_BYTES // (self.panels.width * self.dtype.itemsize), 2048), extent(self.anchor.depth)
        if not isinstance(depth, int):
            return most // 16 * 16, 1
        if depth > most:
            return padded(ceildiv(depth, ceildiv(depth, most)), 16), 1  # type: ignore[return-value]
        return max(depth, 1), ceildiv(self.taps, ceildiv(self.taps, most // max(depth, 1)))

    # Packing constant weights

    def _packed_axes(self) -> list[tuple[int, int]] | None:
        """For a constant that is read whole: the length and stride of each batch, tap, depth and column loop."""
        anchor, right = self.anchor, self.anchor.right
        if right.op != "load" or not self.kernel.buffers[right.tag].constant or right.guard:
            return None
        loops = [each for each in anchor.batch if each in right.variables] + [*anchor.taps, anchor.depth, anchor.column]
        axes = [(extent(each), sizes.stride_of(right.offset, each)) for each in loops]
        covered: Size = 1
        fixed = [(length, stride) for length, stride in axes if isinstance(length, int) and isinstance(stride, int)]
        for length, stride in sorted((axis for axis in fixed if axis[0] != 1), key=lambda axis: axis[1]):
            covered = covered * length if stride == covered else -1
        whole = covered == self.kernel.buffers[right.tag].length != 0
        starts_at_zero = sizes.substitute(right.offset, dict.fromkeys(loops, 0)) == 0
        return fixed if len(fixed) == len(axes) and whole and starts_at_zero else None

    def _is_packed(self, slot: int) -> bool:
        return self.packed_axes is not None and slot == self.anchor.right.tag

    def layout(self, slot: int) -> object:
        return (*(self.packed_axes or ()), self.taps, self.panels.width) if self._is_packed(slot) else None

    def arranged_length(self, slot: int, constant: Array) -> int:
        columns = evaluate(extent(self.anchor.column), {}) if self._is_packed(slot) else 0
        return (
            constant.size // columns * ceildiv(columns, self.panels.width) * self.panels.width
            if columns
            else constant.size
        )

    def arrange(self, slot: int, constant: Array, out: Array) -> None:
        """[batch, panel, tap, depth, column in the panel]."""
        if not self._is_packed(slot) or self.packed_axes is None:
            return super().arrange(slot, constant, out)
        axes, width = self.packed_axes, self.panels.width
        in_memory = sorted(range(len(axes)), key=lambda axis: -axes[axis][1])
        by_loop = constant.reshape([axes[axis][0] for axis in in_memory]).transpose(
            [in_memory.index(a) for a in range(len(axes))]
        )
        batch = by_loop.shape[: len(axes) - len(self.anchor.taps) - 2]
        panels = out.reshape(*batch, -1, *by_loop.shape[len(batch) : -1], width)
        for panel, start in enumerate(range(0, by_loop.shape[-1], width)):
            part = by_loop[..., start : start + width]
            panels[(slice(None),) * len(batch) + (panel, ..., slice(part.shape[-1]))] = part

    # Dividing the work

    def launch(self, dims: Mapping[str, int], threads: int) -> Launch:
        anchor, panels = self.anchor, self.panels
        batch, rows, columns, depth = (
            evaluate(extent(*loops), dims) for loops in (anchor.batch, anchor.rows, [anchor.column], [anchor.depth])
        )
        count = ceildiv(columns, panels.width)
        resident = self.packed_axes is not None and self.taps * depth * columns * self.dtype.itemsize <= _RESIDENT_BYTES
        tiles = ceildiv(rows, panels.rows)
        blocks = max(ceildiv(rows, 8 * panels.rows if resident else _MAX_BLOCK_ROWS), 1)
        while blocks < tiles and (units := batch * blocks * count) % threads and units < _UNITS_PER_THREAD * threads:
            blocks += 1
        block_rows = max(ceildiv(tiles, blocks), 1) * panels.rows
        # Threads take neighbouring units, and should divide the larger operand between them.
        by_panel = not resident and columns * self.taps > rows and blocks * block_rows <= 2 * _MAX_BLOCK_ROWS
        scratch = sum(self._scratch_parts(block_rows))
        return Launch(batch * ceildiv(rows, block_rows) * count, scratch, (block_rows, by_panel))

    def _scratch_parts(self, block_rows: Any) -> tuple[Any, Any, Any]:
        """Bytes for the address table, the sums, and a panel that is packed on the way."""
        row_bytes = self.panels.width * self.dtype.itemsize
        panel_rows = 0 if self.packed_axes else self.tap_block * self.depth_block + self.panels.lanes
        return padded(8 * self.taps * block_rows), padded(row_bytes * block_rows), row_bytes * panel_rows

    def emit(self, f: Function, frame: Frame) -> None:
        anchor, origin, (block_rows, by_panel) = self.anchor, frame.origin, frame.parameters
        table_bytes, sums_bytes, _ = self._scratch_parts(block_rows)
        table = frame.scratch
        sums = f.at(table, table_bytes, "i8")
        workspace = f.at(sums, sums_bytes, "i8")
        total_rows = origin.size(extent(*anchor.rows))
        blocks, panels = (
            ceildiv(total_rows, block_rows),
            origin.size(sizes.ceildiv(extent(anchor.column), self.panels.width)),
        )
        listed = f.variable(-1)
        for unit in f.loop(frame.begin, frame.end, carry=[listed]):
            batch = unit // (blocks * panels) if anchor.batch else 0
            within = unit - blocks * panels * batch
            fast_count = f.select(by_panel.ne(0), blocks, panels)
            slow = within // fast_count
            block, panel = (
                f.select(by_panel.ne(0), a, b)
                for a, b in ((within - slow * fast_count, slow), (slow, within - slow * fast_count))
            )
            point = origin.at_offset(anchor.batch, batch)
            first_row = block * block_rows
            rows = f.minimum(total_rows - first_row, block_rows)
            with f.when(listed.value.ne(blocks * batch + block)):
                self._list_rows(point, first_row, rows, table)
            listed.value = blocks * batch + block
            self._multiply(point, frame, first_row, rows, panel, table, sums, workspace)

    def _list_rows(self, point: Point, first_row: Value, rows: Value, table: Value) -> None:
        """The address at which each row starts, for each tap."""
        f, anchor, left = point.f, self.anchor, self.anchor.left
        for row in f.loop(0, rows):
            pixel = point.at_offset(anchor.rows, first_row + row).at({anchor.depth: 0})
            for tap in range(self.taps) if self.taps <= 9 else f.loop(0, self.taps):
                here = pixel.at_offset(anchor.taps, tap)
                address = f.at(point.buffers[left.tag], here.size(left.offset), self.panels.element)
                if (inside := here.active(left.guard)) is not None:
                    address = f.select(
                        inside, address, f.zeros(evaluate(extent(anchor.depth), {}) * self.dtype.itemsize)
                    )
                f.put(table, row * self.taps + tap, address)

    def _multiply(
        self,
        point: Point,
        frame: Frame,
        first_row: Value,
        rows: Value,
        panel: Int,
        table: Value,
        sums: Value,
        workspace: Value,
    ) -> None:
        f, anchor, panels = point.f, self.anchor, self.panels
        depth, left_stride = (
            point.size(extent(anchor.depth)),
            point.size(sizes.stride_of(anchor.left.offset, anchor.depth) or 0),
        )
        tile_function = panels.tile_for(frame.helpers, panels.columns_of(point, anchor.column, panel)[1])
        one_pass = isinstance(depth, int) and depth <= self.depth_block and self.taps == self.tap_block
        for first_tap in f.loop(0, self.taps, self.tap_block):
            for first_k in f.loop(0, f.maximum(depth, 1), self.depth_block):
                taps, count = (
                    f.minimum(self.taps - first_tap, self.tap_block),
                    f.minimum(depth - first_k, self.depth_block),
                )
                right, right_stride = self._right(point, rows, panel, first_tap, taps, first_k, count, workspace)
                block_bytes = taps * count * (panels.width * self.dtype.itemsize)
                step = panels.width * self.dtype.itemsize // ceildiv(rows, panels.rows) if self.packed_axes else 0
                for tile, row, height in row_tiles(f, rows, panels.rows):
                    out = sums if one_pass else f.at(sums, row * panels.width, panels.element)
                    ahead = f.at(right, block_bytes + tile * step * taps * count, "i8") if self.packed_axes else right
                    addresses = f.at(table, row * self.taps + first_tap, "ptr")
                    left = (addresses, self.taps, taps, count, first_k * left_stride, left_stride)
                    f.call(
                        tile_function,
                        *TileCall(
                            height, *left, right, right_stride, out, panels.width, first_tap + first_k, ahead, step
                        ),
                    )
                    with f.when(
                        f.compare("sge", first_tap + taps, self.taps) & f.compare("sge", first_k + count, depth)
                    ):
                        self._epilogue(point, first_row + row, height, panel, out)

    def _right(
        self,
        point: Point,
        rows: Value,
        panel: Int,
        first_tap: Int,
        taps: Int,
        first_k: Int,
        count: Int,
        workspace: Value,
    ) -> tuple[Value, Int]:
        """The address and row stride of a pass's part of the panel."""
        f, anchor, panels, right = point.f, self.anchor, self.panels, self.anchor.right
        if self.packed_axes:
            batch = [each for each in anchor.batch if each in right.variables]
            matrix = point.size(
                sizes.flatten([sizes.of_atom(each) for each in batch], [extent(each) for each in batch])
            )
            index = matrix * ceildiv(self.packed_axes[-1][0], panels.width) + panel
            row = (index * self.taps + first_tap) * self.packed_axes[-2][0] + first_k
            return f.at(point.buffers[right.tag], row * panels.width, panels.element), panels.width
        address, stride = f.variable(workspace), f.variable(panels.width)
        start, columns = panels.columns_of(point, anchor.column, panel)
        in_place = f.constant(0, "i1")
        row_stride = sizes.stride_of(right.offset, anchor.depth) if right.op == "load" else None
        if (
            row_stride is not None
            and not (anchor.taps or right.guard)
            and sizes.stride_of(right.offset, anchor.column) == 1
        ):
            # With few rows, packing would cost as much as multiplying.
            in_place = (rows <= 2 * panels.rows) & f.compare("eq", columns, panels.width)
            corner = point.at({anchor.depth: first_k, anchor.column: start}).size(right.offset)
            address.value = f.select(in_place, f.at(point.buffers[right.tag], corner, panels.element), workspace)
            stride.value = f.select(in_place, point.size(row_stride), panels.width)
        with f.when(~in_place):
            for tap in f.loop(0, taps):
                out = f.at(workspace, tap * count * panels.width, panels.element)
                here = point.at_offset(anchor.taps, first_tap + tap)
                panels.pack(here, right, anchor.depth, first_k, count, anchor.column, panel, out)
        return address.value, stride.value

    def _epilogue(self, point: Point, first_row: Value, rows: Int, panel: Int, sums: Value) -> None:
        f, anchor, panels = point.f, self.anchor, self.panels
        # Over one flat row number, most offsets need no division.
        flat = sizes.var("row", extent(*anchor.rows))
        index = sizes.unflatten(sizes.of_atom(flat), [extent(each) for each in anchor.rows])
        swap = Substitution(dict(zip(anchor.rows, index, strict=True)))
        stores = [Store(slot, swap.size(offset), swap(value)) for slot, offset, value in self.kernel.stores]
        start, columns = panels.columns_of(point, anchor.column, panel)
        for row in f.loop(0, rows):
            line = point.at({flat: first_row + row})
            line.hoist(store.value for store in stores)
            for vectors in line.along(anchor.column, panels.lanes, start, columns, panels.vectors):
                for each in vectors:
                    place = f.at(
                        f.at(sums, row * panels.width - start, panels.element),
                        each.bound[anchor.column],
                        panels.element,
                    )
                    each.values[Expr("product", self.dtype)] = f.load(place, panels.element, panels.lanes)
                    each.store(stores)
