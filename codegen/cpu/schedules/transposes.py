"""Maps that read along one axis and write along another. They work in squares, which turn in registers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from hybrid.codegen.cpu.counts import Dims, Number, counted
from hybrid.codegen.cpu.llvm.emitter import Function, Int, Value
from hybrid.codegen.cpu.llvm.points import Point, is_contiguous
from hybrid.codegen.cpu.llvm.scalar_ops import element_type, memory_type
from hybrid.codegen.cpu.schedules.loops import kernel_lanes
from hybrid.codegen.cpu.schedules.schedule import Frame, Launch, Schedule, two_level
from hybrid.codegen.cpu.targets import Target
from hybrid.ir.base import sizes
from hybrid.ir.base.dtypes import bool_
from hybrid.ir.base.sizes import Atom
from hybrid.ir.kernel.expressions import Expr
from hybrid.ir.kernel.kernels import Kernel, Loops, extent

_CHUNK = 64  # a unit's side


def turned_square(strip: Point, value: Expr, across: Atom, first: Int, count: Int) -> Sequence[Value]:
    """For each lane of `strip`, the value's vector along `across` from `first`. Lanes past `count` are 0."""
    f, element, lanes = strip.f, element_type(value.dtype), strip.lanes

    def line_at(line: Int) -> Value:
        return f.like(strip.at({across: first + line}).value(value), element, lanes)

    if isinstance(count, int) and count <= min(lanes, 4):
        lines = [line_at(line) for line in range(count)]
        lines += [f.constant(0, element, lanes)] * (lanes - count)
    else:
        square = f.stack(element, lanes * lanes)
        for line in f.loop(0, count):
            f.store(line_at(line), f.at(square, line * lanes, element))
        for line in f.loop(count, lanes):  # what the stack holds often reads as denormals, which are slow
            f.store(f.constant(0, element, lanes), f.at(square, line * lanes, element))
        lines = [f.load(f.at(square, line * lanes, element), element, lanes) for line in range(lanes)]
    block = lanes // 2
    while block:  # each round swaps the off-diagonal blocks of half the last size
        low = [lanes + lane - block if lane & block else lane for lane in range(lanes)]
        for upper in (line for line in range(lanes) if not line & block):
            pair = lines[upper], lines[upper + block]
            lines[upper], lines[upper + block] = f.shuffle(*pair, low), f.shuffle(*pair, [n + block for n in low])
        block //= 2
    return lines


def _turned_loads(kernel: Kernel, reading: Atom, writing: Atom, lanes: int) -> list[Expr]:
    loads = (expr for expr in kernel.expressions if expr.op == "load" and expr.dtype is not bool_ and not expr.lookups)
    crossing = (expr for expr in loads if reading in expr.variables and not is_contiguous(expr.offset, writing, lanes))
    return [expr for expr in crossing if is_contiguous(expr.offset, reading, lanes)]


def crossed_axes(kernel: Kernel, target: Target) -> tuple[Atom, Atom] | None:
    """The axes along which a map reads and writes, if they differ and are long enough for squares."""
    anchor, lanes = kernel.anchor, kernel_lanes(kernel, target)
    if not isinstance(anchor, Loops) or anchor.inner or len(anchor.axes) < 2 or lanes < 4:
        return None
    *others, writing = anchor.axes
    if not all(is_contiguous(store.offset, writing, lanes) for store in kernel.stores):
        return None
    for reading in reversed(others):
        lengths = [size if isinstance(size := extent(each), int) else lanes for each in (reading, writing)]
        if min(lengths) >= 3 and max(lengths) >= lanes and _turned_loads(kernel, reading, writing, lanes):
            return reading, writing
    return None


class TransposeSchedule(Schedule):
    def __init__(self, kernel: Kernel, target: Target, reading: Atom, writing: Atom) -> None:
        super().__init__(kernel, target)
        assert isinstance(kernel.anchor, Loops)
        self.reading, self.writing, self.lanes = reading, writing, kernel_lanes(kernel, target)
        self.outer = [each for each in kernel.anchor.axes if each not in (reading, writing)]
        self.down, self.across = (sizes.ceildiv(extent(each), _CHUNK) for each in (reading, writing))

    def launch(self, dims: Dims, threads: Number) -> Launch:
        return Launch(counted(extent(*self.outer) * self.down * self.across, dims))

    def emit(self, f: Function, frame: Frame) -> None:
        origin, reading, writing, lanes = frame.origin, self.reading, self.writing, self.lanes
        loads = _turned_loads(self.kernel, reading, writing, lanes)
        squares = {load: f.stack(element_type(load.dtype), lanes * lanes) for load in loads}

        short = isinstance(columns := extent(writing), int) and columns <= 4  # as an image's channels are
        width = 4 if short else lanes

        # A load that overlaps a recent masked store waits for it, so short rows are not visited one after another.
        phases = -(-width // columns) if isinstance(columns, int) and not short else 1
        # Where many rows of many buffers advance together, as in an optimizer, the hardware loses track of them.
        direct = [x for x in self.kernel.expressions if x.op == "load" and not x.lookups and x not in squares]
        streams = [(x.tag, x.offset, x.dtype) for x in direct if sizes.stride_of(x.offset, writing) == 1]
        streams += [(slot, offset, value.dtype) for slot, offset, value in self.kernel.stores if streams]

        def left(variable: Atom, start: Int, most: int) -> Int:
            length = origin.size(extent(variable))
            return length if isinstance(length, int) and length <= most else f.minimum(length - start, most)

        for rest, across in two_level(f, frame.begin, frame.end, origin.size(self.across)):
            offset, down = divmod(rest, origin.size(self.down))
            point, top, side = origin.at_offset(self.outer, offset), down * _CHUNK, across * _CHUNK
            for (strip,) in point.along(reading, lanes, top, left(reading, top, _CHUNK)):
                for (vector,) in point.along(writing, width, side, left(writing, side, _CHUNK)):
                    first_row, first_column = strip.bound[reading], vector.bound[writing]
                    for load, square in squares.items():
                        turned = turned_square(strip, load, writing, first_column, left(writing, first_column, lanes))
                        for row, column in enumerate(turned):
                            f.store(f.shuffle(column, column, range(width)), f.at(square, row * width, column.element))
                    for line in _spread(f, left(reading, first_row, lanes), phases):
                        here = vector.at({reading: first_row + line})
                        for load, square in squares.items():
                            element = element_type(load.dtype)
                            here.values[load] = f.load(f.at(square, line * width, element), element, width)
                        here.store(self.kernel.stores)
                        for slot, offset, dtype in streams:
                            address, _ = here.address(slot, offset + _CHUNK, memory_type(dtype))
                            f.prefetch(address, level=2)


def _spread(f: Function, count: Int, phases: int) -> Iterator[Int]:
    for phase in f.loop(0, phases):
        yield from f.loop(phase, count, phases)
