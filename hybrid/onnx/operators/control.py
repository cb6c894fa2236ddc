"""If, Loop and Scan."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from hybrid.core.dispatch import scalar_tensor
from hybrid.core.traced_size import TracedSize
from hybrid.ir.base.dtypes import Array, bool_, int64
from hybrid.ir.base.errors import Error, FormatError, OutOfRangeError, ShapeError, UnsupportedError
from hybrid.ir.base.sizes import OWN_DIM_PREFIX, Size, evaluate, leaves, maximum, substitute
from hybrid.ir.base.types import TensorType, require_equal
from hybrid.ir.graph.nodes import Origin
from hybrid.ir.graph.ports import dims_in
from hybrid.ir.ops.control import SIZE_LIMIT
from hybrid.onnx.known import formula_of, import_trace, refuse_unknown, shape_of, small_constant
from hybrid.onnx.operators.creation import vector
from hybrid.onnx.operators.registry import operator
from hybrid.onnx.operators.sequences import extended, joined
from hybrid.onnx.operators.shapes import concat
from hybrid.onnx.run_time_sizes import Unknown, as_scalar, entry_of
from hybrid.onnx.values import Growing, Joined, Stacked, Subgraph, Value
from hybrid.ops import control
from hybrid.ops.promotion import converted
from hybrid.ops.selection import size_of
from hybrid.ops.shapes import axis_of, expand, movedim, require_shape, reversed_along, stack, strided, view
from hybrid.tensors import Tensor

MAX_UNROLLED = 32
_USUAL_SIZE = 64  # of every dimension, when the branches' ranks differ and one must be chosen

# From the turn's number and the states, to whether to go on, and the next states followed by the turn's own outputs.
Step: TypeAlias = Callable[[Tensor, Sequence[Value]], tuple[Tensor | bool, list[Value]]]


def _tensors(values: Sequence[Value], what: str) -> list[Tensor]:
    tensors = [value for value in values if isinstance(value, Tensor)]
    if len(tensors) != len(values):
        raise UnsupportedError(f"{what} must be tensors")
    return tensors


@operator("If", limits="see [control flow](#control-flow)")
def if_(condition: Tensor, *, then_branch: Subgraph, else_branch: Subgraph) -> tuple[Value, ...]:
    condition, branches = view(condition, ()), (else_branch, then_branch)
    truth: Size | None = None if (formula := formula_of(condition)) is None else formula.item()
    if isinstance(truth, int):
        return tuple(branches[bool(truth)]())
    origin = import_trace().origin or Origin()
    formulas: list[list[Array | None]] = []  # of the results of each branch that has been imported

    def imported(branch: Subgraph) -> list[Value]:
        results = branch()
        formulas.append(list(map(_formula_in_sizes, results)))
        return results

    try:
        results = control.cond(condition, lambda: imported(then_branch), lambda: imported(else_branch))
    except FormatError:
        raise
    except Error as error:
        if len(formulas) < 2 and isinstance(error, ShapeError | OutOfRangeError):  # it would fail in every call
            taken = len(formulas)
        elif truth is not None:
            taken = import_trace().guess(origin, evaluate(truth, defaultdict(lambda: _USUAL_SIZE)))
        elif len(formulas) < 2:
            raise
        else:
            refuse_unknown(condition, "the choice between branches of different ranks")
        message = f"this call needs the other branch of an If, which cannot be compiled with this one: {error}"
        require_equal(size_of(condition) if truth is None else truth, taken, lambda: message)
        return tuple(branches[taken]())
    return tuple(_chosen(truth, *each) for each in zip(results, *formulas, strict=True))


def _formula_in_sizes(value: Value) -> Array | None:
    """The elements of a list of integers, if they mean the same outside the branch."""
    formula = formula_of(value) if isinstance(value, Tensor) and not value.dtype.is_floating_point else None
    inner = formula is None or any(name.startswith(OWN_DIM_PREFIX) for name in dims_in(tuple(formula.flat)))
    return None if inner else formula


def _chosen(truth: Size | None, result: Any, then: Array | None, otherwise: Array | None) -> Any:
    """A shape that an If picks by sizes stays known at import."""
    if truth is None or then is None or otherwise is None or then.shape != otherwise.shape:
        return result
    if result.dtype.kind == "uint":
        return result
    sizes = tuple(truth * (a - b) + b for a, b in zip(then.flat, otherwise.flat, strict=True))
    return converted(view(vector(sizes), then.shape), result.dtype)


@operator("Loop", any_values=True, limits="see [control flow](#control-flow)")
def loop(trips: Tensor | None, condition: Tensor | None, *states: Value, body: Subgraph) -> tuple[Value, ...]:
    if trips is None and condition is None:
        raise FormatError("a loop without a trip count or a condition never ends")

    def step(number: Tensor, carried: Sequence[Value]) -> tuple[Tensor | bool, list[Value]]:
        going, *results = body(number, scalar_tensor(True, bool_), *carried)
        return True if condition is None else _test(*_tensors([going], "conditions")), results

    going = True if condition is None else _test(condition)
    return tuple(_iterated(step, None if trips is None else _trip_count(trips), states, going))


def _test(condition: Tensor) -> Tensor | bool:
    known = small_constant(condition)
    return condition if known is None else bool(known.item())


def _trip_count(trips: Tensor) -> Size | None:
    """Exporters write the largest integer for a loop that only its condition ends."""
    count = entry_of(trips)
    if isinstance(count, Unknown):
        return size_of(as_scalar(count).clamp(0, SIZE_LIMIT - 1))
    return None if isinstance(count, int) and count >= SIZE_LIMIT else maximum(count, 0)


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

        def row(*rows: Value) -> list[Value]:
            options: Any = {"num_scan_inputs": num_scan_inputs, "scan_input_directions": directions}
            return list(scan(*_tensors(rows, "rows"), body=body, opset=9, **options))

        return tuple(_scanned(row, (), batched))
    carried = len(operands) - num_scan_inputs
    sequences = []
    for number, x in enumerate(operands[carried:]):
        x = movedim(x, scan_input_axes[number] if scan_input_axes else 0, 0)
        sequences.append(reversed_along(x, 0) if scan_input_directions and scan_input_directions[number] else x)
    results = _scanned(body, operands[:carried], sequences)
    for number, y in enumerate(_tensors(results[carried:], "results")):
        y = reversed_along(y, 0) if scan_output_directions and scan_output_directions[number] else y
        results[carried + number] = movedim(y, 0, axis_of(scan_output_axes[number], y.ndim) if scan_output_axes else 0)
    return tuple(results)


def _scanned(body: Subgraph, states: Sequence[Tensor], sequences: Sequence[Tensor]) -> list[Value]:
    count = shape_of(sequences[0])[0]
    for x in sequences:
        require_equal(shape_of(x)[0], count, lambda: "the scanned inputs differ in length")

    def step(number: Tensor, states: Sequence[Value]) -> tuple[bool, list[Value]]:
        turn: Any = entry_of(number)
        return True, body(*states, *(view(strided(x, 0, turn, 1), shape_of(x)[1:]) for x in sequences))

    return _iterated(step, count, states, True)


def _iterated(step: Step, count: Size | None, states: Sequence[Value], going: Tensor | bool) -> list[Value]:
    """The last states, and then each of the turns' outputs, stacked."""
    short = isinstance(count, int) and 0 < count * import_trace().unrolled <= MAX_UNROLLED
    if short and going is True and isinstance(count, int) and (results := _unrolled(step, count, states)):
        return results
    return _looped(step, count, states, going)


def _unrolled(step: Step, count: int, states: Sequence[Value]) -> list[Value] | None:
    """Turn by turn, so that ranks, axes and sequences may change. It gives up if only a call knows when to stop."""
    trace, outputs = import_trace(), []
    trace.unrolled *= count
    try:
        for number in range(count):
            going, results = step(scalar_tensor(number, int64), states)
            states = results[: len(states)]
            outputs.append(_tensors(results[len(states) :], "the outputs of a loop's turns"))
            if going is False or number == count - 1:
                return [*states, *(stack(each) for each in zip(*outputs, strict=True))]
            if going is not True:
                break
    finally:
        trace.unrolled //= count
    return None


def _looped(step: Step, count: Size | None, states: Sequence[Value], going: Tensor | bool) -> list[Value]:
    """What a turn appends to a sequence is stacked, like its outputs."""
    sequences = [place for place, state in enumerate(states) if isinstance(state, list | Stacked)]
    pieces: dict[int, TensorType] = {}  # for the sequences that grow, by their places

    def turn(number: TracedSize, *carried: Tensor) -> tuple[Any, list[Tensor], list[Tensor]]:
        ends, given = {place: Growing(object()) for place in sequences}, iter(carried)
        going, results = step(scalar_tensor(number, int64), [ends.get(at) or next(given) for at in range(len(states))])
        if going is True and count is None:
            raise FormatError("nothing ends this loop")
        added = {place: new for place, end in ends.items() if (new := end.appended_in(results[place]))}
        pieces.update({place: new[0]._type for place, new in added.items()})
        tensors = _tensors([x for place, x in enumerate(results) if place not in ends], "a loop's states and outputs")
        outputs = (_as_in_first_turn(x, number.symbol) for x in tensors[len(carried) :])
        return going, tensors[: len(carried)], [*map(stack, added.values()), *outputs]

    starts = _tensors([state for place, state in enumerate(states) if place not in sequences], "a loop's states")
    try:
        last, stacks = map(iter, control.loop(turn, starts, count, going))
    except ShapeError:
        uneven = {place: piece for place, piece in pieces.items() if piece.shape and isinstance(states[place], list)}
        if not uneven:
            raise
        return _looped_end_to_end(step, count, states, going, uneven)
    finals = [state if place in sequences else next(last) for place, state in enumerate(states)]
    return [*(extended(x, next(stacks)) if place in pieces else x for place, x in enumerate(finals)), *stacks]


def _as_in_first_turn(x: Tensor, counter: Size) -> Tensor:
    """Each turn checks that a size such as that of `x[i : i + 3]` has not changed."""
    first = tuple(substitute(size, dict.fromkeys(leaves(counter), 0)) for size in shape_of(x))
    require_shape("the output of a loop's turn", x, first)
    return x if first == shape_of(x) else view(x, first)


def _looped_end_to_end(
    step: Step, count: Size | None, states: Sequence[Value], going: Tensor | bool, pieces: Mapping[int, TensorType]
) -> list[Value]:
    """Sequences of tensors that cannot be stacked become states that grow, and their sizes further outputs."""

    def appending(number: Tensor, values: Sequence[Any]) -> tuple[Tensor | bool, list[Value]]:
        ends = {place: Growing(object()) for place in pieces}
        going, results = step(number, [ends.get(place, value) for place, value in enumerate(values)])
        for place, end in ends.items():
            new = joined(end.appended_in(results[place]))
            results[place] = concat(values[place], new.whole, axis=0)
            results.append(new.lengths)
        return going, results

    starts: list[Any] = list(states)
    before = {}
    for place, (dtype, shape) in pieces.items():
        if any(item.ndim != len(shape) for item in starts[place]):
            raise UnsupportedError("a loop that is not unrolled cannot collect tensors of different ranks")
        before[place] = joined([expand(scalar_tensor(0, dtype), 0, *shape[1:]), *starts[place]])
        starts[place] = before[place].whole
    results: list[Any] = _looped(appending, count, starts, going)
    for place in reversed(before):
        results[place] = Joined(results[place], concat(before[place].lengths[1:], results.pop().flatten(), axis=0))
    return results
