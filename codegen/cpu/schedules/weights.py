"""Constant right operands, packed once into the order in which tiles read them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from hybrid.codegen.cpu.llvm.emitter import ceildiv
from hybrid.ir.base import sizes
from hybrid.ir.base.dtypes import Array
from hybrid.ir.base.sizes import Atom
from hybrid.ir.kernel.kernels import Contraction, Kernel, extent


class Weights(NamedTuple):
    """A constant that a contraction reads whole."""

    slot: int
    batch: tuple[Atom, ...]  # the batch loops that it depends on
    axes: tuple[tuple[int, int], ...]  # the length and stride of those, then of each tap, the depth and the columns

    @property
    def depth(self) -> int:
        return self.axes[-2][0]

    @property
    def columns(self) -> int:
        return self.axes[-1][0]

    def by_loop(self, constant: Array) -> Array:
        """A view with an axis for each loop."""
        in_memory = sorted(range(len(self.axes)), key=lambda axis: -self.axes[axis][1])
        shaped = constant.reshape([self.axes[axis][0] for axis in in_memory])
        return shaped.transpose([in_memory.index(axis) for axis in range(len(self.axes))])

    def packed_length(self, width: int) -> int:
        return math.prod(length for length, _ in self.axes[:-1]) * ceildiv(self.columns, width) * width  # type: ignore[no-any-return]

    def pack(self, constant: Array, out: Array, width: int, group: int) -> None:
        """[batch, panel, tap, depth / group, column in the panel, group], padded with zeros."""
        for panel, columns in self._panels(constant, out, width, group):
            count = columns.shape[-2]
            panel[..., :count, :], panel[..., count:, :] = columns, 0

    def unpack(self, packed: Array, width: int, group: int) -> Array:
        constant = np.empty(math.prod(length for length, _ in self.axes), packed.dtype)
        for panel, columns in self._panels(constant, packed, width, group):
            columns[...] = panel[..., : columns.shape[-2], :]
        return constant

    def _panels(self, constant: Array, packed: Array, width: int, group: int) -> Iterator[tuple[Array, Array]]:
        """Views of each panel, and of its columns in the constant."""
        source = self.by_loop(constant)
        source = source.reshape(*source.shape[:-2], -1, group, self.columns).swapaxes(-1, -2)
        batch = source.shape[: len(self.batch)]
        panels = packed.reshape(*batch, -1, *source.shape[len(batch) : -2], width, group)
        for number, start in enumerate(range(0, self.columns, width)):
            yield panels[(slice(None),) * len(batch) + (number,)], source[..., start : start + width, :]


def constant_weights(kernel: Kernel) -> Weights | None:
    anchor = kernel.anchor
    assert isinstance(anchor, Contraction)
    right = anchor.right
    if right.op != "load" or not kernel.buffers[right.tag].constant or right.guard:
        return None
    batch = tuple(each for each in anchor.batch if each in right.variables)
    loops = [*batch, *anchor.taps, anchor.depth, anchor.column]
    axes = [(extent(each), sizes.stride_of(right.offset, each)) for each in loops]
    fixed = tuple((length, stride) for length, stride in axes if isinstance(length, int) and isinstance(stride, int))
    covered = 1
    for length, stride in sorted((axis for axis in fixed if axis[0] != 1), key=lambda axis: axis[1]):
        covered = covered * length if stride == covered else 0
    whole = len(fixed) == len(axes) and covered == kernel.buffers[right.tag].length != 0
    starts_at_zero = sizes.substitute(right.offset, dict.fromkeys(loops, 0)) == 0
    return Weights(right.tag, batch, fixed) if whole and starts_at_zero else None
