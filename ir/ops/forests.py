"""Decision trees as tables: their limits, and the form that a CPU walks.

In a graph, a tree is rows of (column, cut, low, high). A walk goes to `low` if its key in that column is at most the
cut, and else to `high`. Those, and the roots, are the number of a row or `~leaf`.

For walking, two siblings share six words: their columns, their cuts, and the place of their own children. A place is
the offset of a column. Columns count from 1 and cuts are unsigned. Column 0 holds the key 0 and marks a leaf, which
is its own low child and has its number as its cut. So a step is three loads and an add with carry, even past a leaf.
"""

from __future__ import annotations

import numpy as np

from hybrid.ir.base.dtypes import Array
from hybrid.ir.base.types import TensorType

MAX_DEPTH = 2048
COLUMN, CUT, CHILDREN = 0, 2, 4
_PAIR = 6
_FOLDS = {"sum": np.add, "min": np.minimum, "max": np.maximum}


def depth_of(children: Array, roots: Array) -> int | None:
    """The most steps from a root to a leaf, unless a cycle or a long chain makes them more than the limit."""
    level = roots.ravel()
    for depth in range(MAX_DEPTH + 1):
        if not (level := np.unique(level[level >= 0])).size:
            return depth
        level = children[level].ravel()
    return None


def for_walking(nodes: Array, roots: Array) -> tuple[Array, Array]:
    """The words, and the places of the roots among them."""
    targets = np.concatenate([nodes[:, 2:].ravel(), roots.ravel(), np.full(roots.size % 2, -1, nodes.dtype)])
    places = np.arange(len(targets)) // 2 * _PAIR + np.arange(len(targets)) % 2
    is_leaf, rows = targets < 0, nodes[np.maximum(targets, 0)]
    words = np.empty(len(targets) // 2 * _PAIR, nodes.dtype)
    words[places + COLUMN] = np.where(is_leaf, 0, rows[:, 0] + 1)
    words[places + CUT] = np.where(is_leaf, ~targets, rows[:, 1] ^ np.iinfo(nodes.dtype).min)
    words[places + CHILDREN] = np.where(is_leaf, places, targets * _PAIR)
    return words, places[2 * len(nodes) :][: roots.size].astype(nodes.dtype)


def walk_type(keys: TensorType, table: TensorType, values: TensorType, *, groups: int, **_: object) -> TensorType:
    return TensorType(values.dtype, (keys.shape[0], groups, values.shape[1]))


def walk(keys: Array, table: Array, values: Array, *, groups: int, trees: int, fold: str, steps: int) -> Array:
    """The table ends in the places of the roots, [groups, trees]. `steps` is a guess at the length of a walk."""
    unsigned = np.dtype(f"u{keys.itemsize}")
    keys = np.pad((keys ^ np.iinfo(keys.dtype).min).view(unsigned), [(0, 0), (1, 0)])
    places = np.broadcast_to(table[-groups * trees :], (len(keys), groups * trees))
    while (columns := table[places + COLUMN]).any():
        goes_high = np.take_along_axis(keys, columns, 1) > table[places + CUT].view(unsigned)
        places = table[places + CHILDREN] + goes_high
    found = values[table[places + CUT]].reshape(len(keys), groups, trees, values.shape[1])
    return np.asarray(_FOLDS[fold].accumulate(found, 2)[:, :, -1])
