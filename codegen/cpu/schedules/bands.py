"""The schedule of a band: a unit runs each of its kernels on one strip of an image.

What lies between them is in the thread's scratch memory. The kernels still address whole images, so they get a
pointer that is as far before the strip as the strip's first line is into those.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import accumulate
from typing import Any

from hybrid.codegen.cpu.counts import Dims, Number, counted, maximum
from hybrid.codegen.cpu.llvm.emitter import Function, Value, ceildiv
from hybrid.codegen.cpu.schedules.contraction import ContractionSchedule, Pass, Unit, shared_evenly
from hybrid.codegen.cpu.schedules.depthwise import DepthwiseSchedule, window_of
from hybrid.codegen.cpu.schedules.schedule import SCRATCH_HEADER, Arrangement, Frame, Launch, Schedule, padded
from hybrid.codegen.cpu.schedules.weights import constant_weights
from hybrid.codegen.cpu.schedules.winograd_squares import slides_by_one
from hybrid.codegen.cpu.targets import Target
from hybrid.ir.base import sizes
from hybrid.ir.base.dtypes import bfloat16, float32
from hybrid.ir.base.sizes import Atom, Size
from hybrid.ir.kernel.kernels import Band, Contraction, Kernel, Loops, Stage, extent

_STRIP_BYTES = 512 << 10  # of all that lies between the kernels
_FEWEST_LINES = 4  # of a strip whose neighbours overlap it
_BLOCK_TILES = 8


def image_loops(kernel: Kernel) -> tuple[Atom, ...]:
    """The loops over its output, which end with lines, pixels and channels; none if it cannot be part of a band."""
    match kernel.anchor:
        case Loops(axes) if window_of(kernel):
            return axes
        case Contraction(batch=(), rows=rows, left=left) as anchor if left.dtype in (float32, bfloat16):
            plain = len(rows) > 1 and constant_weights(kernel) and not slides_by_one(anchor)
            return (*rows, anchor.column) if plain else ()
    return ()


class LinesSchedule(ContractionSchedule):
    """A convolution whose units are the lines of its images. It has few weights, so each block meets all panels."""

    parameter_count = 0
    units_per_line = 1

    def __init__(self, kernel: Kernel, target: Target) -> None:
        super().__init__(kernel, target)
        self.streamed, self.scratch_bytes = None, int(sum(self._scratch(_BLOCK_TILES * self.panels.rows)))

    @property
    def symbol(self) -> str:
        return f"{super().symbol}_lines"

    def source_of(self, f: Function, unit: Unit, part: Pass, right: Value) -> tuple[Value, int]:
        return right, 0

    def launch(self, dims: Dims, threads: Number) -> Launch:
        return Launch(counted(extent(*self.anchor.rows[:-1]), dims), self.scratch_bytes)

    def emit(self, f: Function, frame: Frame) -> None:
        anchor, origin, size = self.anchor, frame.origin, _BLOCK_TILES * self.panels.rows
        table, sums, workspace = frame.divided(self._scratch(size))
        width = origin.size(extent(anchor.rows[-1]))
        left_stride = origin.size(sizes.stride_of(anchor.left.offset, anchor.depth) or 0)
        for first in f.loop(frame.begin * width, frame.end * width, size):
            unit = Unit(
                origin, first, f.minimum(frame.end * width - first, size), 0, table, sums, workspace, left_stride
            )
            self._list_rows(f, unit)
            for panel in f.loop(0, ceildiv(origin.size(extent(anchor.column)), self.panels.width)):
                self.multiply(f, unit._replace(panel=panel), frame.helpers)


class BandSchedule(Schedule):
    parameter_count = 1

    def __init__(self, kernel: Kernel, target: Target) -> None:
        super().__init__(kernel, target)
        assert isinstance(kernel.anchor, Band)
        self.stages = kernel.anchor.stages
        self.parts = [_part(stage.kernel, target) for stage in self.stages]
        self.helpers = [each for part in self.parts for each in (part, *part.helpers)]
        self.flushes_denormals = all(part.flushes_denormals for part in self.parts)
        own = [part.scratch_bytes for part in self.parts if isinstance(part, LinesSchedule)]
        self.shared_bytes = SCRATCH_HEADER + padded(max(own, default=0))  # which each kernel uses in turn
        self.images, self.height = self.stages[-1].shape[:2]

    def arrangement(self, slot: int) -> Arrangement | None:
        stage, part = next(pair for pair in zip(self.stages, self.parts, strict=True) if slot in pair[0].slots)
        return part.arrangement(stage.slots.index(slot))

    def cycles(self, dims: Dims) -> Number:
        return sum(part.cycles(dims) for part in self.parts)

    def _strip_bytes(self, lines: Any, value_of: Any) -> list[Any]:
        """For the output of each kernel but the last, when a strip has so many lines of the last one's."""
        counts = accumulate(self.stages[:0:-1], lambda n, stage: (n - 1) * stage.stride + stage.reach, initial=lines)
        _, *inner = counts
        return [padded(n * value_of(_line_bytes(stage))) for n, stage in zip(inner[::-1], self.stages, strict=False)]

    def launch(self, dims: Dims, threads: Number) -> Launch:
        def total(lines: Number) -> Number:
            return sum(self._strip_bytes(lines, lambda size: counted(size, dims)))

        images, height = counted(self.images, dims), counted(self.height, dims)
        most = maximum((_STRIP_BYTES - total(0)) // maximum(total(1) - total(0), 1), _FEWEST_LINES)
        strips = shared_evenly(maximum(ceildiv(height, most), 1), height // 2, images, threads)
        lines = maximum(ceildiv(height, strips), 1)
        return Launch(images * ceildiv(height, lines), self.shared_bytes + total(lines), (lines,))

    def emit(self, f: Function, frame: Frame) -> None:
        origin, (lines,), helpers = frame.origin, frame.parameters, iter(frame.helpers)
        height = origin.size(self.height)
        starts = accumulate(self._strip_bytes(lines, origin.size), initial=self.shared_bytes)
        strips = [f.at(frame.scratch, start, "i8") for start in starts]
        for unit in f.loop(frame.begin, frame.end):
            image, strip = divmod(unit, ceildiv(height, lines))
            spans = list(self._spans(frame, strip * lines, f.minimum(strip * lines + lines, height)))[::-1]
            source = None
            for stage, part, span, memory in zip(self.stages, self.parts, spans, strips, strict=True):
                first, stop = (image * origin.size(stage.shape[1]) + line for line in span)
                result = f.at(memory, 0 - first * origin.size(_line_bytes(stage)), "i8")
                function, *tiles = (next(helpers) for _ in range(1 + len(part.helpers)))
                buffers = [
                    origin.buffers[slot] if slot is not None else result if buffer.written else source
                    for slot, buffer in zip(stage.slots, stage.kernel.buffers, strict=True)
                ]
                dims = [origin.bound[each] for each in stage.kernel.dims]
                units = first * part.units_per_line, stop * part.units_per_line
                f.call(
                    function,
                    _row(f, "ptr", *buffers, *tiles),
                    _row(f, "i64", *dims),
                    *units,
                    frame.scratch,
                    origin.status,
                )
                source = result

    def _spans(self, frame: Frame, first: Value, stop: Value) -> Iterator[tuple[Value, Value]]:
        """The lines that each kernel must make, from the last kernel back."""
        f = first.function
        yield first, stop
        for stage, before in zip(self.stages[:0:-1], self.stages[-2::-1], strict=True):
            end = (stop - 1) * stage.stride + (stage.reach - stage.above)
            first = f.maximum(first * stage.stride - stage.above, 0)
            stop = f.maximum(f.minimum(end, frame.origin.size(before.shape[1])), first)
            yield first, stop


def _part(kernel: Kernel, target: Target) -> DepthwiseSchedule | LinesSchedule:
    window = window_of(kernel)
    return DepthwiseSchedule(kernel, target, window) if window else LinesSchedule(kernel, target)


def _line_bytes(stage: Stage) -> Size:
    return sizes.product(stage.shape[2:]) * stage.kernel.stores[0].value.dtype.itemsize


def _row(f: Function, element: str, *words: Any) -> Value:
    row = f.stack(element, max(len(words), 1))
    for position, word in enumerate(words):
        f.put(row, position, word)
    return row
