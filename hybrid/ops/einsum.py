"""Einstein summation, as batched matrix products from left to right."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from hybrid.core import dispatch, layout
from hybrid.core.storage import Order, dense_strides
from hybrid.ir.base.errors import ArgumentError, ShapeError
from hybrid.ir.base.sizes import Shape, Size, Sym, product
from hybrid.ir.base.types import listed, require_equal
from hybrid.ops import matrices, shapes
from hybrid.ops.promotion import promoted

if TYPE_CHECKING:
    from hybrid.tensors import Tensor

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class _Labelled(NamedTuple):
    tensor: Tensor
    labels: list[str]

    def arranged(self, *groups: Sequence[str]) -> Tensor:
        """One axis for each group of labels."""
        extent = dict(zip(self.labels, self.tensor._type.shape, strict=True))
        ordered = self.tensor.permute([self.labels.index(label) for group in groups for label in group])
        return shapes.view(ordered, [product(extent[label] for label in group) for group in groups])

    def spread_over(self, labels: Sequence[str]) -> tuple[Shape, Shape]:
        """The size and the stride along each label, once the others are summed over."""
        sizes, strides = self.tensor._type.shape, layout.strides_of(self.tensor)
        axes = [self.labels.index(label) if label in self.labels else -1 for label in labels]
        shape, summed = tuple((*sizes, 1)[axis] for axis in axes), not set(self.labels) <= set(labels)
        return shape, dense_strides(shape) if summed else tuple((*strides, 0)[axis] for axis in axes)

    def summed_to(self, kept: Collection[str]) -> _Labelled:
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        tensor = self.tensor.sum(axes) if axes else self.tensor
        return _Labelled(tensor, [label for label in self.labels if label in kept])


def einsum(equation: str, *operands: Any) -> Tensor:
    """Multiplies tensors and sums over axes, as an equation says. Each letter names an axis, and those that do not
    follow `->` are summed.

    `...` stands for any other axes, which broadcast.

    >>> hy.einsum("bij,bjk->bik", hy.ones(8, 2, 3), hy.ones(8, 3, 5)).shape
    (8, 2, 5)
    >>> hy.einsum("ii", hy.eye(3))
    tensor(3.)
    """
    if len(operands) == 1 and isinstance(operands[0], list | tuple):
        operands = tuple(operands[0])
    if not isinstance(equation, str) or not all(map(dispatch.is_tensor, operands)):
        raise ArgumentError("einsum: expected an equation and then tensors")
    terms, wanted = _parsed(equation, [each.ndim for each in operands])
    if len(terms) == 1 and sorted(terms[0]) == sorted(wanted):
        return operands[0].permute([terms[0].index(label) for label in wanted])  # type: ignore[no-any-return]
    mismatch = f"einsum: {equation!r} does not fit {listed([each._type.shape for each in operands])}"
    extents: dict[str, Size] = {}
    factors = []
    for tensor, labels in zip(operands, terms, strict=True):
        factor = _without_repeats(tensor, labels, mismatch)
        # An axis of size 1 broadcasts, which is the same as not having its label.
        wide = {label: size for label, size in zip(factor.labels, factor.tensor._type.shape, strict=True) if size != 1}
        for label, size in wide.items():
            extents[label] = require_equal(extents.get(label, size), size, lambda: mismatch)
        factors.append(_Labelled(shapes.view(factor.tensor, list(wide.values())), list(wide)))
    result = before = factors[0]
    for number, factor in enumerate(factors[1:], 2):
        needed = {*wanted, *(label for later in factors[number:] for label in later.labels)}
        before, result = result, _contracted(result, factor, needed, extents)
    total = result.summed_to(wanted).arranged(*([label] if label in extents else [] for label in wanted))
    if len(factors) > 1:
        order = _product_order(before, factors[-1], wanted, set().union(*terms))
        summed = product(size for label, size in extents.items() if label not in wanted)
        if isinstance(summed, Sym) and (trace := total._storage.owner) is not None:
            unsummed = layout.order_among((before.spread_over(wanted), factors[-1].spread_over(wanted)))
            trace.layout_margins += (summed - 2,) * (order != unsummed)  # PyTorch only multiplies for a sum of one term
        return dispatch.laid_out(total, order)
    return total if set(terms[0]) <= set(wanted) else dispatch.unlinked(total)


def _product_order(a: _Labelled, b: _Labelled, wanted: list[str], labels: set[str]) -> Order:
    """PyTorch's layout for the last product: [batch, rows, columns] if it sums, and otherwise that of its factors."""
    if not (inner := set(a.labels) & set(b.labels) - set(wanted)):
        return layout.order_among((a.spread_over(wanted), b.spread_over(wanted)))
    groups = [2 if label not in a.labels else int(label not in b.labels) for label in wanted]
    if 1 in groups and 2 not in groups[groups.index(1) :] and labels == {*wanted, *inner}:
        groups = [-group % 3 for group in groups]  # it swaps the factors where all columns come before the rows
    return tuple(sorted(range(len(wanted)), key=groups.__getitem__)) if groups != sorted(groups) else None


def _parsed(equation: str, ranks: Sequence[int]) -> tuple[list[list[str]], list[str]]:
    """The labels of each operand and of the result. Axes under an ellipsis are numbered from the right."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    if left.count(",") + 1 != len(ranks):
        raise ArgumentError(f"einsum: {equation!r} names {left.count(',') + 1} operands, got {len(ranks)}")

    def labels(term: str, hidden: int) -> list[str]:
        if not (match := _TERM.fullmatch(term)):
            raise ArgumentError(f"einsum: expected letters and at most one ellipsis, got {term!r}")
        return [*match[1], *(str(axis) for axis in reversed(range(hidden if match[2] else 0))), *match[3]]

    terms = [labels(term, rank - len(labels(term, 0))) for term, rank in zip(left.split(","), ranks, strict=True)]
    if list(map(len, terms)) != list(ranks):
        raise ShapeError(f"einsum: {equation!r} does not fit operands of {list(ranks)} axes")
    used = [label for term in terms for label in term]
    if not arrow:
        right = "..." + "".join(sorted(label for label in used if label.isalpha() and used.count(label) == 1))
    wanted = labels(right, len({label for label in used if label.isdigit()}))
    if len(set(wanted)) != len(wanted) or not set(wanted) <= set(used):
        raise ArgumentError(f"einsum: each label of the result must occur once there, and in an operand: {equation!r}")
    return terms, wanted


def _without_repeats(tensor: Tensor, labels: list[str], mismatch: str) -> _Labelled:
    while repeated := [label for label in labels if labels.count(label) > 1]:
        first = labels.index(repeated[0])
        second = labels.index(repeated[0], first + 1)
        require_equal(tensor._type.shape[first], tensor._type.shape[second], lambda: mismatch)
        tensor = matrices.diagonal(tensor, 0, first, second)
        labels = [label for axis, label in enumerate(labels) if axis not in (first, second)] + repeated[:1]
    return _Labelled(tensor, labels)


def _contracted(a: _Labelled, b: _Labelled, needed: set[str], extents: dict[str, Size]) -> _Labelled:
    a, b = a.summed_to({*needed, *b.labels}), b.summed_to({*needed, *a.labels})
    batch = [label for label in a.labels if label in b.labels and label in needed]
    inner = [label for label in a.labels if label in b.labels and label not in needed]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    each = [[label] for label in batch]
    left, right = promoted(a.arranged(*each, rows, inner), b.arranged(*each, inner, columns))
    labels = batch + rows + columns
    return _Labelled(shapes.view(left @ right if inner else left * right, [extents[n] for n in labels]), labels)
