"""The matrices of Winograd's minimal filtering (Lavin and Gray, 2015), and the code that applies them to vectors.

A square of m x m outputs of a 3x3 convolution takes (m + 2)**2 multiplications instead of 9 m**2.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache, reduce
from typing import NamedTuple

import numpy as np
from numpy.polynomial.polynomial import polyfromroots

from hybrid.codegen.cpu.llvm.emitter import Int, Value, Variable
from hybrid.ir.base.dtypes import Array

# Where the polynomials are evaluated. Near-reciprocal pairs lose fewer bits than the usual 1 and 2.
_POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}
SIDES = tuple(_POINTS)
LEAST_ENERGY = 2.0**-11  # of an output pixel, as a share of its square's. An energy is a sum of squares.


class _Transforms(NamedTuple):
    inputs: Array
    weights: Array
    outputs: Array


@cache
def transforms_for(side: int) -> _Transforms:
    """The Toom-Cook construction, with infinity as the last point. A side of 1 is the direct sum."""
    if side == 1:
        return _Transforms(np.eye(3), np.eye(3), np.ones((1, 3)))
    points = np.array(_POINTS[side], np.float64)
    others = [np.delete(points, number) for number in range(len(points))]
    inputs = np.array([*(np.append(polyfromroots(each), 0) for each in others), polyfromroots(points)])
    scales = [np.prod(point - each) for point, each in zip(points, others, strict=True)]
    weights = np.array(
        [*(point ** np.arange(3) / scale for point, scale in zip(points, scales, strict=True)), [0, 0, 1]]
    )
    return _Transforms(
        inputs, weights, np.column_stack([*(point ** np.arange(side) for point in points), np.eye(side)[-1]])
    )


def _combined(matrix: Array, values: Sequence[Value]) -> list[Value]:
    """`matrix @ values`. Rows for opposite points share their even and odd halves, which are written once."""
    f, results = values[0].function, []

    def weighted(terms: list[tuple[float, Value]]) -> Value:
        (first, total), *rest = sorted(terms, key=lambda term: term[0] != 1)
        total = total * first
        for factor, value in rest:
            total = total + value if factor == 1 else total - value if factor == -1 else f.fma(value, factor, total)
        return total

    for row in matrix.tolist():
        even, odd = ([(row[n], values[n]) for n in range(start, len(row), 2) if row[n]] for start in (0, 1))
        if not (even and odd):
            results.append(weighted(even or odd))
            continue
        scale = odd[-1][0]
        results.append(weighted([(1, weighted(even)), (scale, weighted([(c / scale, value) for c, value in odd]))]))
    return results


def combined_both_ways(matrix: Array, square: Sequence[Value]) -> Iterator[Value]:
    """`matrix @ square @ matrix.T`, each in row-major order."""
    side = matrix.shape[1]
    for row in zip(*(_combined(matrix, square[column::side]) for column in range(side)), strict=True):
        yield from _combined(matrix, row)


def transformed(
    matrix: Array,
    sources: Sequence[Value],
    targets: Sequence[Value],
    length: Int,
    lanes: int,
    carry: Sequence[Variable] = (),
) -> Iterator[tuple[Int, list[Value], list[Value]]]:
    """A loop over vectors, which yields the offset of each, its values and its results."""
    f = sources[0].function
    for offset in f.loop(0, length, lanes, carry):
        values = [f.load(f.at(source, offset, "float"), "float", lanes) for source in sources]
        results = _combined(matrix, values)
        for target, result in zip(targets, results, strict=False):
            f.store(result, f.at(target, offset, "float"))
        yield offset, values, results


def energy_of(values: Sequence[Value]) -> Value:
    first, *rest = values
    return reduce(lambda total, value: first.function.fma(value, value, total), rest, first * first)
