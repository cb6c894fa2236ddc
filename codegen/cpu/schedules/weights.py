"""Constant right operands, packed once into the order in which tiles read them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from hybrid.ir.base import sizes
from hybrid.ir.base.dtypes import Array
from hybrid.ir.base.sizes import Atom, Size
from hybrid.ir.base.types import inverse_order
from hybrid.ir.kernel.kernels import Contraction, Kernel, extent


class Panelled(NamedTuple):
    """The arrangement [batch, panel, tap, depth / group, column in the panel, group], padded with zeros."""

    axes: tuple[tuple[int, int], ...]  # the length and stride of each batch axis, each tap, the depth and the columns
    batch_axes: int
    width: int
    group: int

    @property
    def rows(self) -> int:
        return math.prod(length for length, _ in self.axes[:-1])

    @property
    def length(self) -> int:
        return self.rows * (self.axes[-1][0] + -self.axes[-1][0] % self.width)

    def pack(self, constant: Array, out: Array) -> None:
        for panel, columns in self._panels(constant, out):
            count = columns.shape[-2]
            panel[..., :count, :], panel[..., count:, :] = columns, 0

    def unpack(self, packed: Array) -> Array:
        constant = np.empty(self.rows * self.axes[-1][0], packed.dtype)
        for panel, columns in self._panels(constant, packed):
            columns[...] = panel[..., : columns.shape[-2], :]
        return constant

    def _panels(self, constant: Array, packed: Array) -> Iterator[tuple[Array, Array]]:
        """Views of each panel, and of its columns in the constant."""
        axes, batch, width, group = self
        in_memory = sorted(range(len(axes)), key=lambda axis: -axes[axis][1])
        source = constant.reshape([axes[axis][0] for axis in in_memory]).transpose(inverse_order(in_memory))
        source = source.reshape(*source.shape[:-2], -1, group, axes[-1][0]).swapaxes(-1, -2)
        panels = packed.reshape(*source.shape[:batch], -1, *source.shape[batch:-2], width, group)
        for number, start in enumerate(range(0, axes[-1][0], width)):
            yield panels[(slice(None),) * batch + (number,)], source[..., start : start + width, :]


class Weights(NamedTuple):
    """A constant that a contraction reads whole."""

    slot: int
    batch: tuple[Atom, ...]  # the batch loops that it depends on
    axes: tuple[tuple[int, int], ...]  # as in `Panelled`

    @property
    def matrix(self) -> Size:
        """The number of the one that a point of the batch reads."""
        return sizes.flatten(list(map(sizes.of_atom, self.batch)), list(map(extent, self.batch)))

    @property
    def depth(self) -> int:
        return self.axes[-2][0]

    @property
    def columns(self) -> int:
        return self.axes[-1][0]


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
