"""If, Loop and Scan."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TypeAlias

from hybrid.core import dispatch
from hybrid.core.dispatch import apply, scalar_tensor
from hybrid.ir.base import dtypes
from hybrid.ir.base.dtypes import DType, bool_, int64
from hybrid.ir.base.errors import ShapeError, UnsupportedError
from hybrid.ir.base.sizes import Size, evaluate, maximum
from hybrid.ir.base.types import TensorType, require_equal
from hybrid.ir.graph.nodes import Node
from hybrid.onnx.known import formula_of, import_trace, integer_of, refuse_unknown, shape_of, size_of, small_constant
from hybrid.onnx.operators.registry import Subgraph, Value, operator
from hybrid.onnx.operators.shapes import concat, sections
from hybrid.onnx.rehearsal import Rehearsal
from hybrid.ops.promotion import converted
from hybrid.ops.recurrence import recur
from hybrid.ops.shapes import axis_of, expand, movedim, reversed_along, stack, strided, view
from hybrid.tensors import Tensor

MAX_UNROLLED = 32
_USUAL_SIZE = 64  # of every named dimension, when a branch must be chosen
_SAME_WIDTH_INTEGER = {2: dtypes.int16, 4: dtypes.int32, 8: int64}

# From the iteration's number and the states, to the next states and then the iteration's own outputs.
Step: TypeAlias = Callable[[Tensor, Sequence[Value]], list[Value]]


def _tensors(values: Sequence[Value], what: str) -> list[Tensor]:
    tensors = [value for value in values if isinstance(value, Tensor)]
    if len(tensors) != len(values):
        raise UnsupportedError(f"{what} must be tensors")
    return tensors


@operator("If", limits="see [control flow](#control-flow)")
def if_(condition: Tensor, *, then_branch: Subgraph, else_branch: Subgraph) -> tuple[Value, ...]:
    condition = view(condition, ())
    formula = formula_of(condition)
    truth: Size | None = None if formula is None else formula.item()
    if isinstance(truth, int):
        return tuple(then_branch() if truth else else_branch())
    then, otherwise = Rehearsal(then_branch), Rehearsal(else_branch)
    if _interchangeable(then, otherwise):
        pairs = zip(_tensors(then.performed(), "results"), _tensors(otherwise.performed(), "results"), strict=True)
        return tuple(apply("where", condition, *pair) for pair in pairs)
    if truth is None:
        refuse_unknown(condition)
    usual = evaluate(truth, defaultdict(lambda: _USUAL_SIZE))
    require_equal(truth, usual, lambda: "these sizes need the other branch of an If; load the model with `sizes` fixed")
    return tuple((then if usual else otherwise).performed())


def _interchangeable(a: Rehearsal, b: Rehearsal) -> bool:
    """Whether both can always be computed, and give the same types."""
    if a.tensors is None or b.tensors is None or a.can_fail or b.can_fail:
        return False
    return [node.type for node in a.tensors] == [node.type for node in b.tensors]


@operator("Loop", any_values=True, limits="see [control flow](#control-flow)")
def loop(trips: Tensor | None, condition: Tensor | None, *states: Value, body: Subgraph) -> tuple[Value, ...]:
    if trips is None:
        raise UnsupportedError("a loop without a trip count may never end, and cannot be compiled")
    if condition is not None and not integer_of(condition):
        trips = scalar_tensor(0, int64)

    def step(number: Tensor, carried: Sequence[Value]) -> list[Value]:
        going_on, *results = body(number, scalar_tensor(True, bool_), *carried)
        if condition is not None:
            known = small_constant(*_tensors([going_on], "conditions"))
            if known is None or not known.all():
                raise UnsupportedError("a loop that may end before its trip count cannot be compiled")
        return results

    return tuple(_iterated(step, maximum(size_of(trips), 0), states))


@operator("Scan", limits="in opset 8, no `sequence_lens`")
def scan(
    *operands: Tensor,
    body: Subgraph,
    num_scan_inputs: int,
    directions: Sequence[int] | None = None,
    scan_input_axes: Sequence[int] | None = None,
    scan_input_directions: Sequence[int] | None = None,
    scan_output_axes: Sequence[int] | None = None,
    scan_output_directions: Sequence[int] | None = None,
    opset: int,
) -> tuple[Value, ...]:
    if opset < 9:  # all operands had a batch axis first
        lengths, *batched = operands
        if lengths is not None:
            raise UnsupportedError("sequence_lens is not supported")

        def row(number: Tensor, _: Sequence[Value]) -> list[Value]:
            rows = (apply("take", x, number, axis=0) for x in batched)
            return [*scan(*rows, body=body, num_scan_inputs=num_scan_inputs, scan_input_directions=directions, opset=9)]

        return tuple(_iterated(row, shape_of(batched[0])[0], ()))
    carried = len(operands) - num_scan_inputs
    sequences = []
    for number, x in enumerate(operands[carried:]):
        x = movedim(x, scan_input_axes[number] if scan_input_axes else 0, 0)
        sequences.append(reversed_along(x, 0) if scan_input_directions and scan_input_directions[number] else x)
    count = shape_of(sequences[0])[0]
    for x in sequences:
        require_equal(shape_of(x)[0], count, lambda: "the scanned inputs differ in length")

    def step(number: Tensor, states: Sequence[Value]) -> list[Value]:
        return body(*states, *(apply("take", x, number, axis=0) for x in sequences))

    results = _iterated(step, count, operands[:carried])
    for number, y in enumerate(_tensors(results[carried:], "results")):
        y = reversed_along(y, 0) if scan_output_directions and scan_output_directions[number] else y
        results[carried + number] = movedim(y, 0, axis_of(scan_output_axes[number], y.ndim) if scan_output_axes else 0)
    return tuple(results)


def _iterated(step: Step, count: Size, states: Sequence[Value]) -> list[Value]:
    """The last states, and then each of the iterations' outputs, stacked."""
    trace = import_trace()
    if not isinstance(count, int) or not 0 < count * trace.unrolled <= MAX_UNROLLED:
        return list(_as_recurrence(step, count, _tensors(states, "the states of a long loop")))
    outputs = []
    trace.unrolled *= count
    try:
        for number in range(count):
            results = step(scalar_tensor(number, int64), states)
            states = results[: len(states)]
            outputs.append(_tensors(results[len(states) :], "the outputs of a loop's iterations"))
    finally:
        trace.unrolled //= count
    return [*states, *(stack(each) for each in zip(*outputs, strict=True))]


def _as_recurrence(step: Step, count: Size, states: Sequence[Tensor]) -> list[Tensor]:
    """`recur` carries one tensor, so the states and an iteration's outputs travel flattened and joined."""
    carried = [each._type for each in states]
    stand_ins = [Node("input", (), {"name": "state"}, each) for each in (TensorType(int64, ()), *carried)]
    number, *inputs = map(dispatch.from_node, stand_ins)
    body = Rehearsal(lambda: step(number, inputs))
    if body.tensors is None:
        raise body.error or UnsupportedError("the results of a long loop must be tensors")
    types = [node.type for node in body.tensors]
    for before, after in zip(carried, types, strict=False):
        _require_same(before, after)
    types[: len(states)] = carried
    carrier = types[0].dtype if len({each.dtype for each in types}) == 1 else int64

    def joined(values: Sequence[Tensor]) -> Tensor:
        return concat(*(view(_recoded(each, carrier), each._type.numel) for each in values), axis=0)

    def parted(rows: Tensor) -> list[Tensor]:
        parts = zip(sections(rows, rows.ndim - 1, [each.numel for each in types]), types, strict=True)
        return [_recoded(view(part, (*shape_of(rows)[:-1], *shape)), dtype) for part, (dtype, shape) in parts]

    def advance(state: Tensor, number: Tensor) -> Tensor:
        given = dict(zip(stand_ins, [number, *parted(state)], strict=False))
        return joined(_tensors(body.performed(given), "results"))

    start = joined([*states, *(expand(scalar_tensor(0, dtype), shape) for dtype, shape in types[len(states) :])])
    history = recur(advance, start, apply("iota", length=count))
    last = strided(concat(start.unsqueeze(0), history, axis=0), 0, count, 1)
    return [*parted(view(last, shape_of(start)))[: len(states)], *parted(history)[len(states) :]]


def _require_same(before: TensorType, after: TensorType) -> None:
    problem = f"a state goes from {before} to {after}, which needs a fixed trip count of up to {MAX_UNROLLED}"
    if (before.dtype, len(before.shape)) != (after.dtype, len(after.shape)):
        raise ShapeError(problem)
    for sizes in zip(before.shape, after.shape, strict=True):
        require_equal(*sizes, lambda: problem)


def _recoded(x: Tensor, dtype: DType) -> Tensor:
    """To or from the int64 that carries mixed types, with every bit kept."""
    if x.dtype is dtype or not (x.dtype.is_floating_point or dtype.is_floating_point):
        return converted(x, dtype)
    if x.dtype.is_floating_point:
        return converted(apply("bitcast", x, dtype=_SAME_WIDTH_INTEGER[x.dtype.itemsize]), dtype)
    return apply("bitcast", converted(x, _SAME_WIDTH_INTEGER[dtype.itemsize]), dtype=dtype)
