"""The schedules of the operations in `ir/ops/panels.py`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import add

from hybrid.codegen.cpu.counts import Dims, Number, counted, maximum
from hybrid.codegen.cpu.llvm.block_codes import Block
from hybrid.codegen.cpu.llvm.dot_products import viewed
from hybrid.codegen.cpu.llvm.emitter import Function, Int, Value, ceildiv
from hybrid.codegen.cpu.llvm.points import Point
from hybrid.codegen.cpu.schedules.epilogue import Traffic
from hybrid.codegen.cpu.schedules.panel_sweeps import Sweep, SweepCall
from hybrid.codegen.cpu.schedules.schedule import Frame, Launch, RoutineSchedule, padded
from hybrid.codegen.cpu.targets import Target
from hybrid.ir.base.dtypes import float32
from hybrid.ir.base.sizes import evaluate
from hybrid.ir.kernel.expressions import Expr
from hybrid.ir.kernel.kernels import Kernel, extent
from hybrid.ir.ops.panels import BIAS, BIAS_BITS, CODE_SLICE, FLOAT_SLICE, FORMATS, WIDTH, GroupFields, slice_bytes

_STREAMS = 8
_FEW_ROWS = 16  # up to which reading the weights takes about as long as multiplying
_BLOCK_ROWS = 64, 128
_BLOCK_BYTES = 512 << 10  # of activations, which should stay in the second cache
_SLICED_ROWS = 8  # in a unit
_BYTES_PER_CYCLE = 8  # from memory


class SlicingSchedule(RoutineSchedule):
    def launch(self, dims: Dims, threads: Number) -> Launch:
        return Launch(ceildiv(counted(self.anchor.shapes[0][0], dims), _SLICED_ROWS))

    def cycles(self, dims: Dims) -> Number:
        return counted(self.kernel.buffers[self.anchor.slots[0]].length, dims) // 2

    def emit(self, f: Function, frame: Frame) -> None:
        (x,), out, group = self.operands(frame), self.result(frame), self.settings["group"]
        rows, depth = frame.origin.size(self.anchor.shapes[0][0]), evaluate(self.anchor.shapes[0][1], {})
        size, step = slice_bytes(group), CODE_SLICE if group else FLOAT_SLICE
        together = max(self.target.lanes(float32) // 2 * group // CODE_SLICE, 1)  # slices
        whole = depth // (step * together) * together
        for unit in f.loop(frame.begin, frame.end):
            for count, begin, end in ((together, 0, whole), (ceildiv(depth, step) - whole, whole, whole + 1)):
                for first in f.loop(begin, end, count) if count else ():
                    for row in f.loop(unit * _SLICED_ROWS, f.minimum(unit * _SLICED_ROWS + _SLICED_ROWS, rows)):
                        source = f.at(x, row * depth + first * step, "float")
                        places = [f.at(out, ((first + n) * rows + row) * size, "i8") for n in range(count)]
                        if group:
                            self._round(f, source, places)
                        else:
                            mask = f.constants(range(step)) < depth % step if end > whole else None
                            f.store(f.load(source, "float", step, mask), places[0])

    def _round(self, f: Function, source: Value, slices: Sequence[Value]) -> None:
        """Several groups at once, so that they share the work across lanes."""
        group, zero, lanes = self.settings["group"], self.settings["zero"], max(self.target.lanes(float32), 4)
        stride = group + 4 * len(GroupFields)
        places = [f.at(each, n * stride, "i8") for each in slices for n in range(CODE_SLICE // group)]
        groups = [f.load(f.at(source, number * group, "float"), "float", group) for number in range(len(places))]
        # As integers, magnitudes keep their order, and NaN is the largest. So it reaches the result.
        peaks = _each_across([x.convert("bitcast", "i32") & 0x7FFFFFFF for x in groups], f.maximum, lanes)
        scales = f.maximum(peaks, 1 << 26).convert("bitcast", "float") * (1 / 127)
        scales = (scales.convert("bitcast", "i32") & -4).convert("bitcast", "float")  # BIAS times it is then exact
        inverses = f.constant(1, "float") / scales
        levels = [
            f.fma(x, f.shuffle(inverses, inverses, [number] * group), BIAS).convert("bitcast", "i32")
            for number, x in enumerate(groups)
        ]
        sums = _each_across(levels, add, lanes) - group * BIAS_BITS
        words = [BIAS_BITS - sums * zero, scales, scales * -BIAS, sums.convert("sitofp", "float") * scales]
        start, scale, unbias, total = (each.convert("bitcast", "i32") for each in words)
        count = peaks.lanes
        low, high = (f.shuffle(a, b, range(2 * count)) for a, b in ((start, scale), (unbias, total)))
        fields = f.shuffle(low, high, [field * count + number for number in range(count) for field in GroupFields])
        for number, place in enumerate(places):
            f.store(levels[number].convert("trunc", "i8"), place)
            f.store(f.shuffle(fields, fields, range(4 * number, 4 * number + 4)), f.at(place, group, "i8"))


def _each_across(vectors: list[Value], fold: Callable[[Value, Value], Value], lanes: int) -> Value:
    """A vector whose first lanes have the fold of each of the vectors, in order."""
    f, run = vectors[0].function, vectors[0].lanes  # the lanes that belong to one result
    while run > 1:
        shared = len(vectors) > 1 and vectors[0].lanes <= lanes
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False) if shared else ((x, x) for x in vectors)
        count = vectors[0].lanes * (2 if shared or vectors[0].lanes == 2 else 1)
        halves = [[lane for lane in range(count) if lane % run // (run // 2) == half] for half in (0, 1)]
        vectors = [fold(f.shuffle(a, b, halves[0]), f.shuffle(a, b, halves[1])) for a, b in pairs]
        run //= 2
    (result,) = vectors
    return result


class PanelProductSchedule(RoutineSchedule):
    """A unit is a pair of panels for a block of rows. With experts, a block ends where the expert changes."""

    parameter_count = 1

    def __init__(self, kernel: Kernel, target: Target) -> None:
        super().__init__(kernel, target)
        self.form, self.helpers = FORMATS[self.settings["kind"]], [Sweep(self.settings["kind"], target)]
        self.columns, self.slices = int(self.settings["columns"]), evaluate(self.anchor.shapes[0][0], {})
        self.panels, self.has_experts = -(-self.columns // WIDTH), len(self.anchor.slots) == 3
        self.panel_bytes = self.form.panel_bytes(self.slices * self.form.slice)
        fitting = _BLOCK_BYTES // (self.slices * slice_bytes(self.form.group))
        self.most_rows = padded(min(max(fitting, _BLOCK_ROWS[0]), _BLOCK_ROWS[1]), 4)
        self.traffic, self.flushes_denormals = Traffic(kernel.stores, self.anchor.row, self.anchor.column), True

    def launch(self, dims: Dims, threads: Number) -> Launch:
        rows = counted(extent(self.anchor.row), dims)
        block_rows = maximum(padded(ceildiv(rows, maximum(ceildiv(rows, self.most_rows), 1)), 4), 4)
        blocks = rows if self.has_experts else ceildiv(rows, block_rows)
        scratch = 4 * WIDTH * max(2 * self.most_rows, _STREAMS * _FEW_ROWS)
        return Launch(blocks * ceildiv(self.panels, 2), scratch, (block_rows,))

    def cycles(self, dims: Dims) -> Number:
        rows, reading = counted(extent(self.anchor.row), dims), self.panels * self.panel_bytes // _BYTES_PER_CYCLE
        return (rows if self.has_experts else 1) * reading + rows * (self.panels * self.slices * 5)

    def emit(self, f: Function, frame: Frame) -> None:
        (slices, weights, *experts), (block_rows,) = self.operands(frame), frame.parameters
        all_rows, pairs = frame.origin.size(extent(self.anchor.row)), ceildiv(self.panels, 2)
        size, blocks = slice_bytes(self.form.group), self.slices * self.form.slice // self.form.block
        for block in f.loop(frame.begin // pairs, ceildiv(frame.end, pairs)):
            first = block if experts else block * block_rows
            rows, matrix = f.minimum(all_rows - first, block_rows), weights
            if experts:
                rows = _run_length(f, experts[0], first, all_rows, block_rows)
                matrix = f.at(weights, f.get(experts[0], first) * (self.panels * self.panel_bytes), "i8")
            begin = f.maximum(frame.begin - block * pairs, 0) * 2
            count = f.select(rows > 0, f.minimum((frame.end - block * pairs) * 2, self.panels) - begin, 0)
            # For few rows, each stream runs on through neighbouring panels. For many, a turn takes two neighbours.
            few = rows <= _FEW_ROWS
            turns = f.select(few, ceildiv(count, _STREAMS), ceildiv(count, 2))
            spacing = f.select(few, turns, 1)
            for turn in f.loop(0, turns):
                start = f.select(few, turn, turn * 2)
                panels = f.select(few, ceildiv(count - start, turns), f.minimum(count - start, 2))
                for line in f.loop(0, padded(panels, 2) * rows):
                    f.store(f.constant(0, "float", WIDTH), f.at(frame.scratch, line * WIDTH, "float"))
                where = f.at(matrix, (begin + start) * self.panel_bytes, "i8"), spacing * self.panel_bytes
                left = f.at(slices, first * size, "i8"), all_rows * size
                self.traffic.prefetch(frame.origin, first, f.select(few, 0, rows), (begin + start) * WIDTH, 2 * WIDTH)
                f.call(frame.helpers[0], *SweepCall(*where, panels, blocks, *left, rows, frame.scratch))
                for number in f.loop(0, panels):
                    sums = f.at(frame.scratch, ((number & -2) * rows + (number & 1)) * WIDTH, "float")
                    self._finish(frame.origin, first, rows, begin + start + number * spacing, sums)

    def _finish(self, origin: Point, first: Value, rows: Value, panel: Value, sums: Value) -> None:
        f, anchor, lanes, start = origin.f, self.anchor, self.target.lanes(float32), panel * WIDTH
        count: Int = f.minimum(self.columns - start, WIDTH) if self.columns % WIDTH else WIDTH
        for row in f.loop(0, rows):
            line, own = origin.at({anchor.row: first + row}), f.at(sums, row * (2 * WIDTH) - start, "float")
            for (each,) in line.along(anchor.column, lanes, start, count):
                place = f.at(own, each.bound[anchor.column], "float")
                each.values[Expr("product", float32)] = f.load(place, "float", lanes)
                each.store(self.kernel.stores)


def _run_length(f: Function, experts: Value, row: Value, rows: Int, block_rows: Value) -> Value:
    """The rows of the block that starts at this one, or 0 if it lies inside another."""
    expert, end = f.get(experts, row), f.minimum((row // block_rows + 1) * block_rows, rows)
    starts = (row // block_rows * block_rows).eq(row) | f.get(experts, f.maximum(row - 1, 0)).ne(expert)
    count = f.variable(0)
    for other in f.loop(row, f.select(starts, end, row), carry=[count]):
        count.value += f.get(experts, other).eq(expert).convert("zext", "i64")
    return count.value


class LookupSchedule(RoutineSchedule):
    """Decodes one column of a panel for each id."""

    def launch(self, dims: Dims, threads: Number) -> Launch:
        return Launch(counted(extent(self.anchor.row), dims), 4 * padded(self.settings["depth"], FLOAT_SLICE))

    def cycles(self, dims: Dims) -> Number:
        return counted(extent(self.anchor.row), dims) * int(self.settings["depth"])

    def emit(self, f: Function, frame: Frame) -> None:
        (weights, ids), kind, depth = self.operands(frame), self.settings["kind"], self.settings["depth"]
        form = FORMATS[kind]
        for row in f.loop(frame.begin, frame.end):
            panel, column = divmod(f.get(ids, row), WIDTH)
            for number in f.loop(0, ceildiv(depth, form.block)):
                start = f.at(weights, panel * form.panel_bytes(depth) + number * form.nbytes * WIDTH, "i8")
                out = f.at(frame.scratch, number * form.block, "float")
                for place, value in enumerate(_decoded(Block(kind, start, column, 1, self.target))):
                    f.store(value, f.at(out, place * value.lanes, "float"))
            for element in f.loop(0, depth):
                f.put(self.result(frame), row * depth + element, f.get(frame.scratch, element, "float"))


def _decoded(block: Block) -> list[Value]:
    form = FORMATS[block.kind]
    if not form.bits:
        return block.floats()
    values = []
    for quads, scale, offset in (group for n in range(form.block // CODE_SLICE) for group in block.groups(n)):
        for quad in quads:
            value = (viewed(quad, "i8") - (form.zero if form.bits < 8 else 0)).convert("sitofp", "float") * scale
            values.append(value if offset is None else value + offset)
    return values
