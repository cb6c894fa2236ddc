"""What a tensor stands on: a storage, and the steps that view it."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from hybrid.ir.base.dtypes import Array
from hybrid.ir.base.errors import AutogradError
from hybrid.ir.base.sizes import Shape, Size
from hybrid.ir.base.types import TensorType, inverse_order, replaced, with_rank

if TYPE_CHECKING:
    from hybrid.core.capture import Trace
    from hybrid.core.layout import Doubt
    from hybrid.tensors import Tensor

# Axes from the slowest in memory to the fastest, or None for row-major.
Order: TypeAlias = tuple[int, ...] | None


class _Token:
    pass


class _Loan:
    """The base of a lent array. NumPy would skip over an array in this place."""

    def __init__(self, window: Array, token: object) -> None:
        self.__array_interface__, self.keeps = window.__array_interface__, (window, token)


class Storage:
    """A host array, an array on the GPU, or a node of the trace `owner`. Every write raises `version`.

    A `placeless` one is made from numbers alone, inside some operation, and so may meet tensors of any device.
    `order` is the layout that it counts as having, however `data` lies. A `shared` array is also seen from outside,
    as through `numpy()`, so it really has that layout and must stay where it is. `loan` lives while that lasts.
    """

    __slots__ = (
        *("__weakref__", "data", "doubts", "loan", "order", "owner"),
        *("placeless", "readers", "shared", "type", "version"),
    )

    def __init__(self, data: Any, type: TensorType, owner: Trace | None = None, placeless: bool = False) -> None:
        self.data, self.type, self.owner, self.version, self.placeless = data, type, owner, 0, placeless
        self.order: Order = None
        self.shared = False
        self.doubts: tuple[Doubt, ...] = ()
        self.loan: weakref.ref[Any] | None = None
        self.readers: tuple[Callable[[Storage], None], ...] = ()  # of lazy traces that have yet to read the elements
        if owner is not None:
            owner.adopt(self)

    def before_write(self) -> None:
        """Lets each of the `readers` save the elements."""
        for reader in self.readers:
            reader(self)

    def like(self, data: Any) -> Storage:
        """A storage of the same kind for other elements."""
        twin = Storage(data, self.type, None, self.placeless)
        twin.order = self.order
        return twin

    @property
    def lent(self) -> bool:
        """Whether an array outside hybrid can read and change the elements."""
        return self.loan is not None and self.loan() is not None

    def lend(self, window: Array) -> Array:
        """An array on part of the elements, which keeps the storage `lent` while it or any view of it lives."""
        token = self.loan and self.loan()
        if token is None:
            self.loan = weakref.ref(token := _Token())
        self.shared = True
        return np.asarray(_Loan(window, token)).view(window.dtype)

    def arrange(self) -> None:
        """Makes a host array lie in its `order`, so that each view which counts as a window on it is one."""
        order = self.order or range(self.data.ndim)
        if not self.shared and not (turned := self.data.transpose(order)).flags.c_contiguous:
            self.data = turned.copy().transpose(inverse_order(order))


@dataclass(slots=True, eq=False)
class ViewStep:
    """One view primitive, applied to a tensor of type `source` that `previous` leads to."""

    previous: ViewStep | None
    op: str
    attrs: Mapping[str, Any]
    source: TensorType
    indices: tuple[Tensor, ...] = ()  # in a trace, `x[i]` with a 0-d `i` is a step of "take"
    strides: Shape | None = None  # filled in by `strides_after`
    pinned: bool = False  # whether `strides` were given, as a diagonal's are, and do not follow from the steps
    turned: bool = False  # whether this step or an earlier one may have changed the order of the axes


def steps_between(first: ViewStep | None, last: ViewStep | None) -> list[ViewStep]:
    """The steps after `first`, up to `last`, in order."""
    steps = []
    while last is not None and last is not first:
        steps.append(last)
        last = last.previous
    return steps[::-1]


def route(base: Tensor, view: Tensor) -> list[ViewStep]:
    """The steps by which a gradient finds its way between a view and its base."""
    steps = steps_between(base._step, view._step)
    if (steps[0].previous if steps else view._step) is not base._step:
        raise AutogradError(
            "no gradient can pass through a view that was taken before its base was reshaped in place, "
            "as by unsqueeze_ or t_, or given other data; take the view again"
        )
    return steps


def shortened(step: ViewStep, kept: tuple[ViewStep | None, ...]) -> ViewStep:
    """The step joined with those before it, back to any of `kept`, so that slicing in a loop builds no chain."""
    last = step.previous
    if last is None or last in kept or last.pinned:
        return step
    outer, inner = last.attrs, step.attrs
    match last.op, step.op:
        case _, "reshape" if inner["shape"] == step.source.shape:
            return last
        case "permute", "permute":
            order = tuple(outer["order"][axis] for axis in inner["order"])
            return ViewStep(last.previous, "permute", {"order": order}, last.source)
        case "slice", "slice":
            axes = list(zip(outer["starts"], outer["steps"], inner["starts"], inner["steps"], strict=True))
            starts, steps = tuple(a + by * b for a, by, b, _ in axes), tuple(a * b for _, a, _, b in axes)
            return ViewStep(last.previous, "slice", {**inner, "starts": starts, "steps": steps}, last.source)
        case "permute", "slice" if last.previous is not None and last.previous.op == "slice":
            attrs = {name: tuple(each[axis] for axis in inverse_order(outer["order"])) for name, each in inner.items()}
            first = shortened(ViewStep(last.previous, "slice", attrs, last.source), kept)
            return ViewStep(first, "permute", outer, TensorType(last.source.dtype, attrs["shape"]))
    return step


def dense_strides(shape: Shape, order: Order = None) -> Shape:
    strides: list[Size] = [1] * len(shape)
    covered: Size = 1
    for axis in reversed(order or range(len(shape))):
        strides[axis], covered = covered, covered * (shape[axis] or 1)
    return tuple(strides)


def _own_strides(storage: Storage) -> Shape:
    if storage.shared and type(array := storage.data) is np.ndarray:  # it may have gaps
        return tuple(step // array.itemsize for step in array.strides)
    return dense_strides(storage.type.shape, storage.order)


def strides_after(storage: Storage, last: ViewStep | None) -> Shape:
    """The element strides that a view counts as having."""
    known = last
    while known is not None and known.strides is None:
        known = known.previous
    strides = _own_strides(storage) if known is None else known.strides or ()
    for step in steps_between(known, last):
        strides = step.strides = _stepped(step, strides)
    return strides


def _stepped(step: ViewStep, strides: Shape) -> Shape:
    attrs, shape = step.attrs, step.source.shape
    match step.op:
        case "permute":
            return tuple(strides[axis] for axis in attrs["order"])
        case "slice":
            return tuple(stride * by for stride, by in zip(strides, attrs["steps"], strict=True))
        case "broadcast":
            rank = len(attrs["shape"])
            axes = zip(with_rank(shape, rank), attrs["shape"], (0,) * (rank - len(shape)) + strides, strict=True)
            return tuple(0 if old == 1 != new else stride for old, new, stride in axes)
        case "take":
            return replaced(strides, attrs["axis"])
        case "window":
            stride = strides[attrs["axis"]]
            return replaced(strides, attrs["axis"], stride * attrs["stride"], stride * attrs["dilation"])
    return reshaped_strides(shape, strides, attrs["shape"]) or dense_strides(attrs["shape"])


def reshaped_strides(shape: Shape, strides: Shape, new_shape: Shape) -> Shape | None:
    """The strides of a reshape that moves no element, or None if it needs a copy."""
    if shape == new_shape or 0 in shape:
        return strides if shape == new_shape else dense_strides(new_shape)
    runs: list[tuple[Size, Size]] = []  # (length, stride) of each evenly spaced stretch, innermost first
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if runs and stride == runs[-1][0] * runs[-1][1]:
            runs[-1] = (runs[-1][0] * size, runs[-1][1])
        elif size != 1:
            runs.append((size, stride))
    result: list[Size] = []
    covered: Size = 1
    outer = runs[0][1] if runs else 1  # an axis of size 1 lies just outside its neighbour, which sways later layouts
    for size in reversed(new_shape):
        if size == 1:
            result.append(outer)
            continue
        length, stride = runs[0] if runs else (1, 1)
        result.append(stride * covered)
        covered *= size
        outer = stride * covered
        if runs and covered == length:
            runs, covered = runs[1:], 1
    return None if runs else tuple(reversed(result))
