"""The layout that PyTorch would give each result. It decides whether `reshape` and `contiguous` alias or copy.

It is bookkeeping alone: an array may lie otherwise, as a convolution's does, and a node or a GPU array has no
layout to ask for. So a write reaches the same tensors on every path.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from operator import mul
from typing import TYPE_CHECKING, NamedTuple

from hybrid.core.storage import Order, Storage, dense_strides, strides_after
from hybrid.ir.base.sizes import Shape, Size, Sym, evaluate, maximum, product
from hybrid.ir.base.types import require_at_least, with_rank

if TYPE_CHECKING:
    from hybrid.tensors import Tensor

CHANNELS_LAST = (0, 2, 3, 1)
_TYPICAL: dict[str, int] = defaultdict(lambda: 1 << 20)  # strides are compared as if each dynamic size were large


def strides_of(x: Tensor) -> Shape:
    return strides_after(x._storage, x._step)


def pinned(view: Tensor, strides: Shape) -> Tensor:
    """A view that was just made, with strides that its steps do not imply. Even an axis of size 1 sways results."""
    assert view._step is not None
    view._step.pinned, view._step.strides = True, strides
    return view


def new_axis_stride(x: Tensor, axis: int) -> Size:
    """The stride of an axis of size 1 that is put in before `axis`."""
    return x._type.shape[axis] * strides_of(x)[axis] if axis < x.ndim else 1


def is_turned(x: Tensor) -> bool:
    """False if the axes surely lie in their own order, as nearly all do. Results made from those are row-major."""
    return x._storage.order is not None or (x._step is not None and x._step.turned)


def is_dense(shape: Shape, strides: Shape, order: Order) -> bool:
    """Whether the elements lie side by side, with the axes in this order."""
    pairs = zip(shape, strides, dense_strides(shape, order), strict=True)
    return 0 in shape or all(size == 1 or actual == expected for size, actual, expected in pairs)


def has_order(x: Tensor, order: Order) -> bool:
    return (order is None and not is_turned(x)) or is_dense(x._type.shape, strides_of(x), order)


def has_strides_of(x: Tensor, order: Order) -> bool:
    """Stricter than `has_order`, since even the stride of an axis of one element can steer a later result."""
    return (order is None and not is_turned(x)) or strides_of(x) == dense_strides(x._type.shape, order)


def _typical(sizes: Shape) -> tuple[int, ...]:
    return tuple(abs(evaluate(size, _TYPICAL)) for size in sizes)


def elementwise(*operands: Tensor) -> Order:
    """The order of a result that follows its operands, of which earlier ones have the first say."""
    for each in operands:
        if is_turned(each):
            return order_among(tuple([(x._type.shape, strides_of(x)) for x in operands if x._type.shape]))
    return None


@lru_cache(maxsize=4096)
def order_among(operands: tuple[tuple[Shape, Shape], ...]) -> Order:
    """`elementwise`, for each operand's shape and strides."""
    rank = max((len(shape) for shape, _ in operands), default=0)
    if rank < 2:
        return None
    shapes = [_typical(with_rank(shape, rank)) for shape, _ in operands]
    whole = [max(sizes) for sizes in zip(*shapes, strict=True)]
    if len({shape for shape, _ in operands}) == 1:
        for usual in (None, CHANNELS_LAST) if rank == 4 else (None,):
            if all(is_dense(*each, usual) for each in operands):
                return usual
    votes = []  # each operand's strides, with 0 where it is broadcast and so has no say
    for shape, (_, strides) in zip(shapes, operands, strict=True):
        padded = (0,) * (rank - len(strides)) + _typical(strides)
        votes.append([step if size == full else 0 for step, size, full in zip(padded, shape, whole, strict=True)])
    return _voted(whole, votes)


def _voted(shape: Sequence[int], votes: Sequence[Sequence[int]]) -> Order:
    def is_faster(axis: int, other: int) -> bool | None:
        for strides in votes:
            if strides[axis] and strides[other] and (strides[axis] != strides[other] or shape[axis] < shape[other]):
                return strides[axis] <= strides[other]
        return None

    order = list(range(len(shape)))
    for start in reversed(range(len(order) - 1)):  # each axis sinks inwards, past those that nobody ranks it against
        place = start
        for later in range(start + 1, len(order)):
            faster = is_faster(order[place], order[later])
            if faster:
                order[place], order[later], place = order[later], order[place], later
            elif faster is not None:
                break
    return None if order == sorted(order) else tuple(order)


def preserved(x: Tensor, *_: object) -> Order:
    """The order of a clone."""
    return order_of(x._type.shape, strides_of(x)) if is_turned(x) else None


@lru_cache(maxsize=4096)
def order_of(shape: Shape, strides: Shape) -> Order:
    return _voted(_typical(shape), [_typical(strides)])


def row_major(*_: object) -> Order:
    return None


def like_image(x: Tensor, *_: object) -> Order:
    """Functions of images keep channels last where they find them so, and otherwise give row-major results."""
    return image_order(x._type.shape, strides_of(x)) if len(x._type.shape) == 4 and is_turned(x) else None


def image_order(sizes: Shape, steps: Shape) -> Order:
    shape, strides = _typical(sizes), _typical(steps)
    nested = all(strides[outer] >= strides[inner] * shape[inner] for outer, inner in pairwise(CHANNELS_LAST))
    single_pixels = strides[2] * shape[2] == strides[1]
    return CHANNELS_LAST if strides[1] and nested and 0 not in shape and not single_pixels else None


class Doubt(NamedTuple):
    """A trace made a copy that some dynamic sizes would make a view, as a size of 1 can. `other` is its other end."""

    other: Storage
    version: int
    shape: Shape
    margins: tuple[Size, ...]  # while none is negative, the copy is needed

    def settle(self) -> None:
        """On a read after a write to the other end, has each call check that its sizes do call for a copy."""
        for margin in self.margins if self.other.version != self.version else ():
            require_at_least(maximum(margin, -product(self.shape)), 0, self._message)

    def _message(self) -> str:
        return (
            f"a write in place depends on whether reshape or contiguous copies {list(self.shape)}, which at these "
            "sizes it may not; use view or clone there"
        )


def _margins(shape: Shape, strides: Shape, cuts: Shape) -> tuple[Size, ...]:
    """A copy is needed if two axes do not continue each other, and the new shape has no cut between them.

    Failing that, it was made because the innermost axis has gaps.
    """
    axes = [axis for axis, size in enumerate(shape) if size != 1]
    reasons = [
        [shape[a] - 2, shape[b] - 2, *(each * each - 1 for each in (gap, *(product(shape[:b]) - cut for cut in cuts)))]
        for a, b in pairwise(axes)
        if (gap := strides[a] - shape[b] * strides[b]) != 0 and product(shape[:b]) not in cuts
    ] or [[*(shape[a] - 2 for a in axes), *(strides[a] * (strides[a] - 2) for a in axes[-1:])]]
    best = min(reasons, key=lambda margins: sum(isinstance(each, Sym) for each in margins[:2]))
    return tuple(each for each in best if isinstance(each, Sym))


def note_choice(source: Tensor, result: Tensor) -> Tensor:
    """Has a trace remember that its choice between a view and a copy may rest on a layout that depends on sizes."""
    if (trace := source._storage.owner) is not None and trace.layout_margins:
        for here, other in ((source._storage, result._storage), (result._storage, source._storage)):
            here.doubts += (Doubt(other, other.version, source._type.shape, trace.layout_margins),)
    return result


def note_copy(source: Tensor, copy: Tensor, new_shape: Shape = ()) -> None:
    """Has a trace remember that `copy`, reshaped or made contiguous, is no view only because of the layout."""
    old, new, shape = source._storage, copy._storage, source._type.shape
    if new.owner is not None and (margins := _margins(shape, strides_of(source), tuple(accumulate(new_shape, mul)))):
        for other in dict.fromkeys([old, *(doubt.other for doubt in old.doubts[:1])]):
            new.doubts += (Doubt(other, other.version, shape, margins),)
            if other.owner is new.owner:
                other.doubts += (Doubt(new, new.version, shape, margins),)
