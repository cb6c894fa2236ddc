"""A packed copy takes the place of the stored weight that it came from, if each step between them can be undone."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from functools import partial

import numpy as np

from hybrid.ir.base.dtypes import Array
from hybrid.ir.base.types import inverse_order
from hybrid.ir.graph.weights import Derived, Recover, Stored, Weight


class Handover:
    """Hears of one program's packed weights. A weight that was cut up is released once all its parts are there."""

    def __init__(self) -> None:
        self._parts: defaultdict[tuple[Weight, int], dict[int, tuple[int, Recover]]] = defaultdict(dict)

    def offer(self, weight: Weight, recover: Recover) -> None:
        """`recover` gives the weight's elements. It must refer to no weight, or one might rest on itself."""
        if isinstance(weight, Stored):
            weight.rest_on(recover)
        elif isinstance(weight, Derived) and weight.op == "slice":
            self._offer_part(weight, recover)
        elif isinstance(weight, Derived) and weight.op == "concat":
            axis, start = weight.attrs["axis"], 0
            for part in weight.operands:
                span = (slice(None),) * axis + (slice(start, start := start + part.shape[axis]),)
                self.offer(part, partial(_piece, recover, span))
        elif isinstance(weight, Derived) and (undo := _inverse(weight)):
            self.offer(weight.operands[0], lambda: undo(recover()))

    def _offer_part(self, part: Derived, recover: Recover) -> None:
        (whole,) = part.operands
        cut = [axis for axis, length in enumerate(whole.shape) if length != part.shape[axis]]
        if len(cut) != 1 or set(part.attrs["steps"]) != {1} or not part.size:
            return
        (axis,) = cut
        parts, start = self._parts[whole, axis], part.attrs["starts"][axis]
        parts[start] = start + part.shape[axis], recover
        reached, pieces = 0, []
        while reached in parts:
            reached, piece = parts[reached]
            pieces.append(piece)
        if reached == whole.shape[axis]:
            self.offer(whole, lambda: np.concatenate([piece() for piece in pieces], axis))


def _piece(recover: Recover, span: tuple[slice, ...]) -> Array:
    return recover()[span]


def _inverse(weight: Derived) -> Callable[[Array], Array] | None:
    """From the result back to the first operand, exactly."""
    attrs, dtype, shape = weight.attrs, weight.operands[0].dtype, weight.operands[0].shape
    widens = weight.dtype.itemsize > dtype.itemsize and np.can_cast(dtype, weight.dtype)
    match weight.op:
        case "reshape" | "copy":
            return lambda value: value.reshape(shape)
        case "permute":
            return lambda value: value.transpose(inverse_order(attrs["order"]))
        case "join":
            return lambda value: attrs["encoding"].parted(value, attrs["axis"], shape[attrs["axis"]], dtype)
        case "shrink" | "cast" if weight.op == "shrink" or widens:
            return lambda value: value.astype(dtype)
        case "sub" if weight.type.dtype.is_integer and 16 * weight.operands[1].size <= weight.operands[0].size:
            zero_point = weight.operands[1].read().copy()
            return (lambda value: value + zero_point) if shape == weight.shape else None
    return None
