"""Tree ensembles."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hybrid.core.dispatch import from_array
from hybrid.ir.base.dtypes import Array, DType, int64
from hybrid.ir.base.errors import FormatError
from hybrid.onnx.known import shape_of
from hybrid.onnx.operators.ml.scores import TRANSFORMS, Classes, for_both_classes, transformed
from hybrid.onnx.operators.ml.splits import MEMBER, Splits, Trees
from hybrid.onnx.operators.ml.tables import array_of, filled, ml_operator, precision_of, rows_of, table_of
from hybrid.onnx.operators.registry import chosen
from hybrid.onnx.values import Strings
from hybrid.ops.pointwise import where
from hybrid.ops.shapes import cat, view
from hybrid.tensors import Tensor

_LEAF = -1
_MODES = {f"BRANCH_{name}": n for n, name in enumerate(["LEQ", "LT", "GTE", "GT", "EQ", "NEQ"])} | {"LEAF": _LEAF}
# In the order of TreeEnsemble's numbers for them.
_AGGREGATES = {"AVERAGE": "sum", "SUM": "sum", "MIN": "min", "MAX": "max"}
_FOLDS = {"sum": (np.add, 0.0), "min": (np.minimum, np.inf), "max": (np.maximum, -np.inf)}


class _Ensemble(NamedTuple):
    """Trees, and what their leaves give: a leaf may have a weight for any of the outputs."""

    trees: Trees
    leaf_count: int
    leaves: Array
    targets: Array
    weights: Array
    outputs: int

    def folded(self, fold: str) -> Tensor:
        """[rows, outputs]. Where each tree serves one output, as boosted ones do, a leaf holds only that."""
        (function, nothing), roots, owners = _FOLDS[fold], self.trees.roots, self.trees.tree_of_leaf
        if self.outputs < 1 or ((self.targets < 0) | (self.targets >= self.outputs)).any():
            raise FormatError(f"a leaf has a weight for an output that is not among the {self.outputs}")
        groups, columns, width = roots[None], self.targets, self.outputs
        if owners is not None and self.outputs > 1:
            served = np.zeros(len(roots) + 1, np.int64)
            served[owners[self.leaves]] = self.targets
            if (served[owners[self.leaves]] == self.targets).all():
                order, columns, width = np.argsort(served[:-1], kind="stable"), 0 * columns, 1
                ranks = np.arange(len(roots)) - np.searchsorted(served[order], served[order])
                groups = filled((self.outputs, ranks.max() + 1), ~self.leaf_count, int64)  # an extra, empty leaf
                groups[served[order], ranks] = roots[order]
        values = filled((self.leaf_count + 1, width), nothing, self.trees.dtype)
        function.at(values, (self.leaves, columns), self.weights)
        totals = self.trees.folded(groups, values, fold)
        return view(totals, shape_of(totals)[0], self.outputs)

    def scored(self) -> Tensor:
        """Whether any leaf that a row reaches has a weight for an output; one row if that is the same for all."""
        used = np.bincount(self.targets, minlength=self.outputs) > 0
        if (owners := self.trees.tree_of_leaf) is not None:
            leaves, targets = np.divmod(np.unique(self.leaves * self.outputs + self.targets), self.outputs)
            pairs, counts = np.unique(owners[leaves] * self.outputs + targets, return_counts=True)
            whole = (pairs >= 0) & (counts == np.bincount(owners + 1)[pairs // self.outputs + 1])
            if len(np.unique(pairs[whole] % self.outputs)) == used.sum():
                return from_array(used[None])
        return self._replace(weights=np.ones_like(self.weights)).folded("sum") > 0

    def aggregated(self, function: str) -> Tensor:
        totals = self.folded(fold := chosen("aggregate_function", function, _AGGREGATES))
        if fold != "sum":
            return where(self.scored(), totals, 0)
        return totals / len(self.trees.roots) if function == "AVERAGE" else totals


def _either(listed: Sequence[float], tensor: Tensor | None, dtype: DType) -> Array:
    return array_of(listed if tensor is None else tensor, dtype)


def _listed(
    x: Tensor,
    votes: tuple[Sequence[int], Sequence[int], Sequence[int], Array],
    outputs: int,
    *,
    nodes_treeids: Sequence[int],
    nodes_nodeids: Sequence[int],
    nodes_modes: Sequence[str],
    nodes_featureids: Sequence[int],
    nodes_truenodeids: Sequence[int],
    nodes_falsenodeids: Sequence[int],
    nodes_values: Sequence[float] = (),
    nodes_values_as_tensor: Tensor | None = None,
    nodes_missing_value_tracks_true: Sequence[int] = (),
    nodes_hitrates: Sequence[float] = (),
    nodes_hitrates_as_tensor: Tensor | None = None,
) -> _Ensemble:
    """From one list of splits and leaves, in which a tree's first node is its root. Hit rates are only hints."""
    dtype, count = precision_of(x), len(nodes_modes)
    codes = {mode: chosen("nodes_modes", mode, _MODES) for mode in set(nodes_modes)}
    modes = np.array([codes[mode] for mode in nodes_modes], np.int64)
    lists = nodes_treeids, nodes_nodeids, nodes_featureids, nodes_truenodeids, nodes_falsenodeids
    trees, ids, features, if_true, if_false, nan_is_true = (
        table_of(each, "each list of nodes", count, dtype=int64)
        for each in (*lists, nodes_missing_value_tracks_true or [0] * count)
    )
    thresholds = table_of(_either(nodes_values, nodes_values_as_tensor, dtype), "nodes_values", count, dtype=dtype)
    inner = modes != _LEAF
    numbers = np.where(inner, inner.cumsum() - 1, -(~inner).cumsum())
    names, firsts = np.unique(trees << 32 | ids & 0xFFFFFFFF, return_index=True)
    if not 0 < len(names) == count:
        raise FormatError("expected one or more nodes, with distinct ids")

    def numbered(in_trees: Array, with_ids: Array) -> Array:
        found = firsts[np.searchsorted(names, in_trees << 32 | with_ids & 0xFFFFFFFF).clip(max=count - 1)]
        if (trees[found] != in_trees).any() or (ids[found] != with_ids).any():
            raise FormatError("a tree refers to a node that does not exist")
        return np.asarray(numbers[found])

    *places, weights = votes
    yes, no = (numbered(trees[inner], each[inner]) for each in (if_true, if_false))
    splits = Splits(modes[inner], features[inner], thresholds[inner], yes, no, nan_is_true[inner] == 1)
    roots, leaf_count = numbers[np.sort(np.unique(trees, return_index=True)[1])], int((~inner).sum())
    voting_trees, voting_ids, targets = (
        table_of(each, "each list of weights", len(weights), dtype=int64) for each in places
    )
    leaves = ~numbered(voting_trees, voting_ids)
    counts = leaves >= 0  # old converters gave inner nodes weights too
    forest = Trees(rows_of(x, dtype), splits, roots, leaf_count)
    return _Ensemble(forest, leaf_count, leaves[counts], targets[counts], weights[counts], outputs)


@ml_operator("TreeEnsembleRegressor", options_of=_listed)
def tree_ensemble_regressor(
    x: Tensor,
    *,
    n_targets: int,
    target_treeids: Sequence[int],
    target_nodeids: Sequence[int],
    target_ids: Sequence[int],
    target_weights: Sequence[float] = (),
    target_weights_as_tensor: Tensor | None = None,
    base_values: Sequence[float] = (),
    base_values_as_tensor: Tensor | None = None,
    aggregate_function: str = "SUM",
    post_transform: str = "NONE",
    **nodes: Any,
) -> Tensor:
    weights = _either(target_weights, target_weights_as_tensor, precision_of(x))
    ensemble = _listed(x, (target_treeids, target_nodeids, target_ids, weights), n_targets, **nodes)
    totals = ensemble.aggregated(aggregate_function)
    if (base := _either(base_values, base_values_as_tensor, totals.dtype)).size:
        totals = totals + from_array(table_of(base, "base_values", n_targets, dtype=totals.dtype))
        totals = where(ensemble.scored(), totals, 0) if n_targets > 1 else totals
    return transformed(totals, post_transform).float()


@ml_operator("TreeEnsembleClassifier", options_of=_listed)
def tree_ensemble_classifier(
    x: Tensor,
    *,
    class_treeids: Sequence[int],
    class_nodeids: Sequence[int],
    class_ids: Sequence[int],
    class_weights: Sequence[float] = (),
    class_weights_as_tensor: Tensor | None = None,
    classlabels_int64s: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    base_values: Sequence[float] = (),
    base_values_as_tensor: Tensor | None = None,
    post_transform: str = "NONE",
    **nodes: Any,
) -> tuple[Tensor | Strings, Tensor]:
    classes, dtype = Classes(classlabels_int64s, classlabels_strings), precision_of(x)
    weights = _either(class_weights, class_weights_as_tensor, dtype)
    base = _either(base_values, base_values_as_tensor, dtype)
    ensemble = _listed(x, (class_treeids, class_nodeids, class_ids, weights), len(classes), **nodes)
    if len(base) > len(classes):
        raise FormatError(f"it has {len(base)} base values, but {len(classes)} classes")
    if len(classes) == 2:
        labels, scores = _of_two_classes(ensemble, classes, base, post_transform)
        return labels, scores.float()
    totals = ensemble.folded("sum") + from_array(np.pad(base, (0, len(classes) - len(base))))
    ranked = totals
    if len(base) < len(classes) and (base.size or weights.min(initial=1) <= 0):  # a class without a score cannot win
        ranked = where(ensemble.scored() | from_array(np.arange(len(classes)) < len(base)), totals, -np.inf)
    return classes.at(ranked.argmax(1)), transformed(totals, post_transform).float()


def _of_two_classes(
    ensemble: _Ensemble, classes: Classes, base: Array, transform: str
) -> tuple[Tensor | Strings, Tensor]:
    """Converters list the second class's score under the first class's id, and nothing under the second's."""
    ids = set(np.unique(ensemble.targets).tolist())
    is_probability = len(ids) == 1 and bool((ensemble.weights >= 0).all())
    if ids <= {0}:
        score = ensemble._replace(outputs=1).folded("sum") + float(base[:1].sum())
        if len(base) < 2:
            scores = for_both_classes(score, transform, is_probability)
        else:
            scores = transformed(cat([score, 0 * score], 1), transform)
    else:
        totals = ensemble.folded("sum")
        first, second = totals[:, :1], totals[:, 1:]
        score = first + float(base[1]) if len(base) == 2 else second
        if len(ids) == 2:
            first = -score if len(base) == 2 else first + float(base.sum())
        scores = transformed(cat([first, score], 1), transform)
    second_wins = score[:, 0] > (0.5 if is_probability else 0)
    return classes.at(second_wins) if len(ids) < 2 or classes.are_strings else second_wins.long(), scores


@ml_operator("TreeEnsemble")
def tree_ensemble(
    x: Tensor,
    *,
    n_targets: int,
    tree_roots: Sequence[int],
    nodes_modes: Tensor,
    nodes_featureids: Sequence[int],
    nodes_splits: Tensor,
    nodes_truenodeids: Sequence[int],
    nodes_trueleafs: Sequence[int],
    nodes_falsenodeids: Sequence[int],
    nodes_falseleafs: Sequence[int],
    leaf_targetids: Sequence[int],
    leaf_weights: Tensor,
    nodes_missing_value_tracks_true: Sequence[int] = (),
    nodes_hitrates: Tensor | None = None,
    membership_values: Tensor | None = None,
    aggregate_function: int = 1,
    post_transform: int = 0,
) -> Tensor:
    dtype, modes, roots = precision_of(x), array_of(nodes_modes, int64), array_of(tree_roots, int64)
    lists = nodes_featureids, nodes_truenodeids, nodes_trueleafs, nodes_falsenodeids, nodes_falseleafs
    features, if_true, true_ends, if_false, false_ends, nan_is_true = (
        table_of(each, "each list of nodes", len(modes), dtype=int64)
        for each in (*lists, nodes_missing_value_tracks_true or [0] * len(modes))
    )
    if not roots.size or np.concatenate([roots, if_true, if_false]).min() < 0:
        raise FormatError("expected one or more roots, and no negative node")
    members = array_of(membership_values, dtype)
    splits = Splits(
        modes,
        features,
        table_of(nodes_splits, "nodes_splits", len(modes), dtype=dtype),
        np.where(true_ends, ~if_true, if_true),
        np.where(false_ends, ~if_false, if_false),
        nan_is_true == 1,
        np.split(members, np.flatnonzero(np.isnan(members)))[: (modes == MEMBER).sum()],
    )
    count, targets = len(leaf_targetids), array_of(leaf_targetids, int64)
    trees = Trees(rows_of(x, dtype), splits, roots, count)
    weights = table_of(leaf_weights, "leaf_weights", count, dtype=dtype)
    function = chosen("aggregate_function", aggregate_function, dict(enumerate(_AGGREGATES)))
    totals = _Ensemble(trees, count, np.arange(count), targets, weights, n_targets).aggregated(function)
    return transformed(totals, chosen("post_transform", post_transform, dict(enumerate(TRANSFORMS)))).to(x.dtype)
