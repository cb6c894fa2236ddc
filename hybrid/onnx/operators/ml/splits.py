"""ONNX's seven kinds of split as the one kind that a forest has: an integer key against a cut."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hybrid.core.dispatch import apply, from_array
from hybrid.ir.base.dtypes import Array, as_dtype
from hybrid.ir.base.errors import FormatError, OutOfRangeError, UnsupportedError
from hybrid.ir.ops.forests import MAX_DEPTH, depth_of
from hybrid.onnx.known import shape_of
from hybrid.onnx.operators.ml.tables import ordinals, ordinals_of
from hybrid.ops.pointwise import where
from hybrid.tensors import Tensor

MODES = LEQ, LT, GTE, GT, EQ, NEQ, MEMBER = range(7)


class Splits(NamedTuple):
    """The inner nodes of all trees. A child is the position of another, or `~leaf`."""

    modes: Array
    features: Array
    thresholds: Array
    if_true: Array
    if_false: Array
    nan_is_true: Array
    members: Sequence[Array] = ()  # for each split of the mode MEMBER


class Trees:
    """Splits in the form that the operation `forest` takes, with the keys of the rows `x`."""

    def __init__(self, x: Tensor, splits: Splits, roots: Array, leaves: int) -> None:
        for children in (splits.if_true, splits.if_false, roots):
            if ((children >= len(splits.modes)) | (~children >= leaves)).any():
                raise FormatError("a tree refers to a node or a leaf that does not exist")
        if not np.isin(splits.modes, MODES).all() or (splits.modes == MEMBER).sum() != len(splits.members):
            raise FormatError("a node has an unknown mode, or lacks its members")
        features, cuts, lows, highs, nan_goes_high = _as_cuts(splits).T
        width = shape_of(x)[1]
        if features.min() < 0 or features.max() >= (width if isinstance(width, int) else 1 << 31):
            raise OutOfRangeError(f"the trees read features {features.min()} to {features.max()}, of {width}")
        # A feature has a column for each way that its NaNs go.
        used, columns = np.unique(2 * features + nan_goes_high, return_inverse=True)
        numbers, is_nan = ordinals(apply("take", x, from_array(used // 2), axis=1))
        self.dtype, self.roots = x.dtype, roots
        self._keys = where(is_nan, from_array(np.array(numbers.dtype.limits, numbers.dtype.numpy)[used % 2]), numbers)
        self._nodes = np.stack([columns, cuts, lows, highs], 1).astype(numbers.dtype.numpy)
        if (depth := depth_of(self._nodes[:, 2:], roots)) is None:
            raise UnsupportedError(f"a tree has a cycle, or is deeper than the limit of {MAX_DEPTH}")
        self._depth, self.tree_of_leaf = depth, self._owners(leaves)

    def _owners(self, leaves: int) -> Array | None:
        """The tree of each leaf, or -1 if it has none; unless trees share nodes."""
        owners = np.full(len(self._nodes) + leaves, -1)  # `~leaf` counts from the end
        level, trees = self.roots, np.arange(len(self.roots))
        while level.size:
            before = owners[level]
            owners[level] = trees
            if (owners[level] != trees).any() or ((before >= 0) & (before != trees)).any():
                return None
            inner = np.unique(level[(level >= 0) & (before < 0)])
            level, trees = self._nodes[inner, 2:].ravel(), owners[inner].repeat(2)
        return owners[::-1][:leaves]

    def folded(self, roots: Array, values: Array, fold: str) -> Tensor:
        """[rows, groups, outputs], from the roots of each group and the outputs of each leaf."""
        tables = map(from_array, (self._nodes, roots.astype(self._nodes.dtype), values))
        return apply("forest", self._keys, *tables, depth=self._depth, fold=fold)


def _as_cuts(splits: Splits) -> Array:
    """Rows of (feature, cut, low, high, whether NaN goes high). Each split keeps its position, and may add more."""
    modes, features, thresholds, if_true, if_false, nan_is_true, members = splits
    keys, is_nan = ordinals_of(thresholds).astype(np.int64), np.isnan(thresholds)
    lowest, highest = map(int, as_dtype(f"int{8 * thresholds.itemsize}").limits)  # the keys of NaN
    true_is_high = (modes == GTE) | (modes == GT)
    cuts = np.where(is_nan, np.where(true_is_high, highest - 1, lowest), keys - ((modes == LT) | (modes == GTE)))
    lows, highs = np.where(true_is_high, [if_false, if_true], [if_true, if_false])
    rows = np.stack([features, cuts, lows, highs, true_is_high == nan_is_true], 1)
    added: list[list[int]] = [] if len(rows) else [[0, 0, -1, -1, 0]]

    def search(feature: int, bounds: list[int], targets: list[int]) -> list[int]:
        """A node that finds the target of a key among the ranges between the bounds."""
        middle, children = len(bounds) // 2, []
        for part, ends in ((bounds[:middle], targets[: middle + 1]), (bounds[middle + 1 :], targets[middle + 1 :])):
            if part:
                added.append(search(feature, part, ends))
            children.append(len(rows) + len(added) - 1 if part else ends[0])
        return [feature, bounds[middle], *children, 0]

    sets = iter(members)
    for node in np.flatnonzero(modes >= EQ):
        values = next(sets) if modes[node] == MEMBER else thresholds[node : node + 1]
        inside, outside = (if_false[node], if_true[node]) if modes[node] == NEQ else (if_true[node], if_false[node])
        bounds = [key + end for key in np.unique(ordinals_of(values[~np.isnan(values)])).tolist() for end in (-1, 0)]
        targets = [outside, *[inside, outside] * (len(bounds) // 2)]
        if (nan_is_true[node] and modes[node] != NEQ) or not bounds:
            bounds, targets = [lowest, *bounds], [if_true[node] if nan_is_true[node] else outside, *targets]
        rows[node] = search(features[node], bounds, targets)
    return np.concatenate([rows, np.array(added, np.int64).reshape(-1, 5)])
