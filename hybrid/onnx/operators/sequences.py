"""Sequences and optionals inside a graph. Most are resolved at import, as Python lists and None."""

from __future__ import annotations

from collections.abc import Sequence

from hybrid.core.dispatch import checked, scalar_tensor
from hybrid.ir.base.dtypes import bool_, int64
from hybrid.ir.base.errors import FormatError, OutOfRangeError, UnsupportedError
from hybrid.ir.base.sizes import ceildiv, minimum
from hybrid.ir.base.types import replaced
from hybrid.onnx.known import Fixed, fixed_size, integer_of, one_size_of, shape_of, small_constant
from hybrid.onnx.limits import MAX_LIST
from hybrid.onnx.operators.creation import vector
from hybrid.onnx.operators.indexing import gather
from hybrid.onnx.operators.registry import operator
from hybrid.onnx.operators.shapes import concat, sections
from hybrid.onnx.run_time_sizes import counts_of
from hybrid.onnx.values import ONLY_APPENDS, Growing, Joined, Stacked, Value
from hybrid.ops.shapes import axis_of, movedim, stack, view
from hybrid.tensors import Tensor


def _items(sequence: Value) -> list[Tensor]:
    if isinstance(sequence, Stacked | Joined | Growing):
        raise UnsupportedError(ONLY_APPENDS if isinstance(sequence, Growing) else "the sequence's length must be fixed")
    if not isinstance(sequence, list):
        raise FormatError("expected a sequence")
    return sequence


def extended(sequence: Value, turns: Tensor) -> Stacked:
    """With the tensors of [turns, appended in each, ...] at its end."""
    count, each, *shape = shape_of(turns)
    rows = view(turns, count * each, *shape)
    if isinstance(sequence, Stacked):
        return Stacked(concat(sequence.rows, rows, axis=0))
    return Stacked(concat(stack(_items(sequence)), rows, axis=0) if sequence else rows)


def joined(tensors: Sequence[Tensor]) -> Joined:
    return Joined(concat(*tensors, axis=0), vector(tuple(shape_of(each)[0] for each in tensors)))


def _alike(sequence: Value) -> Value:
    """Tensors that lie end to end as a stack, for the calls in which they have one shape."""
    if not isinstance(sequence, Joined):
        return sequence
    (count,), (total, *rest) = shape_of(sequence.lengths), shape_of(sequence.whole)
    whole = checked(sequence.whole, sequence.lengths * count == total, "the sequence's tensors differ in size")
    return Stacked(view(whole, count, total // count, *rest))


def _place(position: Fixed, length: int, highest: int) -> int:
    place = integer_of(position)
    if not -length <= place <= highest:
        raise OutOfRangeError(f"position {place} is out of range for a sequence of {length}")
    return place + length if place < 0 else place


operator("SequenceEmpty")(lambda *, dtype=None: [])
operator("SequenceConstruct")(lambda *tensors: list(tensors))
operator("Optional", any_values=True)(lambda value=None, *, type=None: value)
operator("OptionalHasElement", any_values=True)(lambda value=None: scalar_tensor(value is not None, bool_))


@operator("OptionalGetElement", any_values=True)
def optional_get_element(value: Value) -> Value:
    if value is None:
        raise FormatError("the optional is empty")
    return value


@operator("SequenceLength", any_values=True)
def sequence_length(sequence: Value) -> Tensor:
    sequence = Stacked(sequence.lengths) if isinstance(sequence, Joined) else sequence
    return scalar_tensor(shape_of(sequence.rows)[0] if isinstance(sequence, Stacked) else len(_items(sequence)), int64)


@operator("SequenceAt", any_values=True)
def sequence_at(sequence: Value, position: Fixed) -> Tensor:
    if isinstance(position, Tensor) and isinstance(sequence := _alike(sequence), Stacked):
        return gather(sequence.rows, view(position, ()))
    alike = len({item._type for item in _items(sequence)}) == 1
    if isinstance(position, Tensor) and alike and small_constant(position) is None:
        return gather(stack(_items(sequence)), view(position, ()))
    items = _items(sequence)
    return items[_place(position, len(items), len(items) - 1)]


@operator("SequenceInsert", any_values=True)
def sequence_insert(sequence: Value, tensor: Tensor, position: Fixed | None = None) -> Value:
    if position is None and isinstance(sequence, Growing):
        return Growing(sequence.start, (*sequence.added, tensor))
    if position is None and isinstance(sequence, Stacked):
        return extended(sequence, tensor[None, None])
    items = _items(sequence)
    place = len(items) if position is None else _place(position, len(items), len(items))
    return [*items[:place], tensor, *items[place:]]


@operator("SequenceErase", any_values=True)
def sequence_erase(sequence: Value, position: Fixed | None = None) -> list[Tensor]:
    items = _items(sequence)
    place = _place(-1 if position is None else position, len(items), len(items) - 1)
    return items[:place] + items[place + 1 :]


@operator("ConcatFromSequence", any_values=True)
def concat_from_sequence(sequence: Value, *, axis: int, new_axis: int = 0) -> Tensor:
    if isinstance(sequence, Joined) and not new_axis and axis_of(axis, sequence.whole.ndim) == 0:
        return sequence.whole
    if isinstance(sequence := _alike(sequence), Stacked):
        rows = sequence.rows
        axis = axis_of(axis, rows.ndim if new_axis else rows.ndim - 1)
        return movedim(rows, 0, axis) if new_axis else movedim(rows, 0, axis).flatten(axis, axis + 1)
    return concat(*(each.unsqueeze(axis) if new_axis else each for each in _items(sequence)), axis=axis)


@operator("SplitToSequence")
def split_to_sequence(x: Tensor, split: Fixed | None = None, *, axis: int = 0, keepdims: int = 1) -> Value:
    axis = axis_of(axis, x.ndim)
    if isinstance(split, Tensor) and split.ndim:
        return sections(x, axis, counts_of(split))
    total, each = shape_of(x)[axis], 1 if split is None else one_size_of(split)
    if each == 1 and not isinstance(total, int):
        return Stacked(movedim(x.unsqueeze(axis + 1) if keepdims or split is not None else x, axis, 0))
    count = fixed_size(ceildiv(total, each), "the length of a sequence")
    if count > MAX_LIST:
        raise UnsupportedError(f"a sequence of {count} tensors is past the limit of {MAX_LIST}")
    parts = sections(x, axis, [minimum(each, total - each * number) for number in range(count)])
    return parts if keepdims or split is not None else [view(part, replaced(shape_of(x), axis)) for part in parts]
