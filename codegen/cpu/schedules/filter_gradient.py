"""The gradient of a 3x3 convolution's weights, by the transpose of Winograd's method.

A unit takes a block of input channels and a panel of output channels over one part of the squares. It transforms a few
squares of inputs and of gradients at a time, adds their products to one matrix for each position, and at last
transforms those back. If the result is too small beside its terms, as next to a NaN or a masked "no data" mark, the
unit starts again with squares of one pixel, which is the direct sum.
"""

from __future__ import annotations

from operator import add
from typing import NamedTuple

from hybrid.codegen.cpu.counts import Dims, Number
from hybrid.codegen.cpu.llvm.emitter import Function, Int, Value, ceildiv
from hybrid.codegen.cpu.llvm.points import Point
from hybrid.codegen.cpu.llvm.scalar_ops import across_lanes
from hybrid.codegen.cpu.schedules.schedule import CACHE_LINE, Frame, Launch, RoutineSchedule, padded
from hybrid.codegen.cpu.schedules.tiles import Panels, TileCall, row_tiles
from hybrid.codegen.cpu.schedules.winograd_transforms import LEAST_ENERGY, energy_of, transformed, transforms_for
from hybrid.codegen.cpu.targets import Target
from hybrid.ir.base.dtypes import Array, float32
from hybrid.ir.base.sizes import Shape, evaluate
from hybrid.ir.kernel.kernels import Kernel

BLOCK_CHANNELS = 64
_SQUARES_AT_ONCE = 24
_LINE = CACHE_LINE // 4


class _Operand(NamedTuple):
    """A unit's channels of the inputs or of the gradients, and their transforms: [position, square, channel]."""

    source: Value
    shape: Shape
    channels: Int
    room: int  # for the channels of one square
    out: Value

    @property
    def stride(self) -> int:
        return _position_stride(_SQUARES_AT_ONCE * self.room)


class _Unit(NamedTuple):
    origin: Point
    part: Value
    inputs: _Operand
    gradients: _Operand
    table: Value
    sums: Value  # [position, input channel, output channel]
    tile_function: Value
    result: Value


def _position_stride(floats: int) -> int:
    """The extra line keeps positions from sharing cache sets."""
    return floats + _LINE


class FilterGradientSchedule(RoutineSchedule):
    def __init__(self, kernel: Kernel, target: Target) -> None:
        super().__init__(kernel, target)
        self.channels, self.columns = (evaluate(shape[-1], {}) for shape in self.anchor.shapes)
        self.panels, self.block = Panels(target, float32, float32, self.columns), min(self.channels, BLOCK_CHANNELS)
        self.side: int = self.settings["side"]
        self.helpers, width = self.panels.tiles, self.panels.width
        self.blocks, self.panel_count = ceildiv(self.channels, self.block), ceildiv(self.columns, width)
        self.sums_stride = _position_stride(self.block * width)
        strides = [self.sums_stride, *(_position_stride(_SQUARES_AT_ONCE * n) for n in (self.block, width))]
        self.scratch = [padded(8 * self.block), *(4 * (self.side + 2) ** 2 * each for each in strides)]

    def launch(self, dims: Dims, threads: Number) -> Launch:
        return Launch(self.settings["parts"] * self.blocks * self.panel_count, sum(self.scratch))

    def emit(self, f: Function, frame: Frame) -> None:
        (x, g), (x_shape, g_shape), width = self.operands(frame), self.anchor.shapes, self.panels.width
        table, sums, x_out, g_out = frame.divided(self.scratch)
        for row in f.loop(0, self.block):
            f.put(table, row, f.at(x_out, row, "float"))
        for number in f.loop(frame.begin, frame.end):
            rest, panel = divmod(number, self.panel_count)
            part, block = divmod(rest, self.blocks)
            first, start = block * self.block, panel * width
            rows, columns = f.minimum(self.channels - first, self.block), f.minimum(self.columns - start, width)
            unit = _Unit(
                frame.origin,
                part,
                _Operand(f.at(x, first, "float"), x_shape, rows, self.block, x_out),
                _Operand(f.at(g, start, "float"), g_shape, columns, width, g_out),
                table,
                sums,
                self.panels.tile_for(frame.helpers, columns),
                f.at(self.result(frame), (part * self.channels + first) * (9 * self.columns) + start, "float"),
            )
            least = self._sum_products(unit, self.side) * LEAST_ENERGY
            with f.when(~(self._transform_back(unit, self.side) - least >= 0)):  # also if either is not finite
                self._sum_products(unit, 1)
                self._transform_back(unit, 1)

    def _sum_products(self, unit: _Unit, side: int) -> Value:
        """Fills the sums, and gives the energy of their terms."""
        f, transforms, parts = unit.origin.f, transforms_for(side), self.settings["parts"]
        images, height, width = (f.like(unit.origin.size(each), "i64") for each in unit.gradients.shape[:3])
        whole = self.side  # parts are cut between squares of this side, so that they always agree
        down, across, each_way = ceildiv(height, whole), ceildiv(width, whole), whole // side
        begin, end = (images * down * across * part // parts * each_way**2 for part in (unit.part, unit.part + 1))
        energy = f.variable(0, "float")
        for done in f.loop(0, f.maximum(end - begin, 1), _SQUARES_AT_ONCE, [energy]):  # no squares leave zeros
            count = f.minimum(end - begin - done, _SQUARES_AT_ONCE)
            for square in f.loop(0, count, carry=[energy]):
                rest, within = divmod(begin + done + square, each_way**2)
                rest, x = divmod(rest, across)
                image, y = divmod(rest, down)
                y, x = (at * whole + step * side for at, step in zip((y, x), divmod(within, each_way), strict=True))
                y = f.select((y < height) & (x < width), y, -whole - 2)  # past the outputs, inputs too must read 0
                corner = image, y - self.settings["top"], x - self.settings["left"]
                of_inputs = self._transform(unit.origin, unit.inputs, transforms.inputs, corner, square)
                of_gradients = self._transform(unit.origin, unit.gradients, transforms.outputs.T, (image, y, x), square)
                energy.value = f.fma(of_inputs, of_gradients, energy.value)
            for position in f.loop(0, (side + 2) ** 2):
                self._multiply(unit, position, count, done)
        return energy.value

    def _transform(
        self, origin: Point, operand: _Operand, matrix: Array, corner: tuple[Value, Value, Value], square: Value
    ) -> Value:
        """Transforms one square, whose pixels outside the image are 0, and gives its energy."""
        f, lanes, (span, side), (image, top, left) = origin.f, self.panels.lanes, matrix.shape, corner
        height, width, channels = map(origin.size, operand.shape[1:])
        out, energy = f.at(operand.out, square * operand.room, "float"), f.variable(0, "float", lanes)

        def pixel(y: Value, x: Value) -> Value:
            address = f.at(operand.source, ((image * height + y) * width + x) * channels, "float")
            return f.select(
                f.compare("ult", y, height) & f.compare("ult", x, width), address, f.zeros(4 * operand.room)
            )

        for j in f.loop(0, side, carry=[energy]):
            pixels = [pixel(top + i, left + j) for i in range(side)]
            column = [
                f.at(f.at(out, j * operand.stride, "float"), i * span * operand.stride, "float") for i in range(span)
            ]
            for _, values, _ in transformed(matrix, pixels, column, operand.channels, lanes, [energy]):
                energy.value += energy_of(values)
        for i in f.loop(0, span):
            row = [
                f.at(f.at(out, i * span * operand.stride, "float"), j * operand.stride, "float") for j in range(span)
            ]
            list(transformed(matrix, row[:side], row, operand.channels, lanes))
        return across_lanes(energy.value, add)

    def _multiply(self, unit: _Unit, position: Value, squares: Value, accumulate: Value) -> None:
        f, width = unit.origin.f, self.panels.width
        right = f.at(unit.gradients.out, position * unit.gradients.stride, "float")
        for _, row, height in row_tiles(f, unit.inputs.channels, self.panels.rows):
            left = (f.at(unit.table, row, "ptr"), 1, 1, squares, position * unit.inputs.stride, self.block)
            out = f.at(unit.sums, position * self.sums_stride + row * width, "float")
            f.call(unit.tile_function, *TileCall(height, *left, right, width, out, width, accumulate, out, 0))

    def _transform_back(self, unit: _Unit, side: int) -> Value:
        """Stores the result, and gives its energy."""
        f, lanes, span, matrix = unit.origin.f, self.panels.lanes, side + 2, transforms_for(side).weights.T
        energy, stride = f.variable(0, "float", lanes), self.sums_stride
        for channel in f.loop(0, unit.inputs.channels, carry=[energy]):
            sums = f.at(unit.sums, channel * self.panels.width, "float")
            for j in f.loop(0, span):
                column = [f.at(f.at(sums, j * stride, "float"), i * span * stride, "float") for i in range(span)]
                list(transformed(matrix, column, column, unit.gradients.channels, lanes))
            for i in f.loop(0, 3, carry=[energy]):
                row = [f.at(f.at(sums, i * span * stride, "float"), j * stride, "float") for j in range(span)]
                taps = [f.at(unit.result, (channel * 9 + i * 3 + j) * self.columns, "float") for j in range(3)]
                for _, _, results in transformed(matrix, row, taps, unit.gradients.channels, lanes, [energy]):
                    energy.value += energy_of(results)
        return across_lanes(energy.value, add)
