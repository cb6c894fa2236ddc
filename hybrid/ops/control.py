"""Branches and loops. A trace for inference holds each as one node; everywhere else they are plain Python."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

from hybrid.core import dispatch, tape
from hybrid.core.capture import Trace, active_trace, user_line
from hybrid.core.regions import RegionTrace
from hybrid.core.traced_size import TracedSize, for_user
from hybrid.ir.base.dtypes import bool_, int64, is_integer
from hybrid.ir.base.errors import ArgumentError, AutogradError, DTypeError, ShapeError
from hybrid.ir.base.sizes import Shape, Size, dim
from hybrid.ir.base.types import Condition, Several, TensorType, require_equal
from hybrid.ir.graph.nodes import Node
from hybrid.ir.graph.ports import dims_in
from hybrid.ops import shapes

if TYPE_CHECKING:
    from hybrid.tensors import Tensor

Tensors: TypeAlias = "Sequence[Tensor]"
# From the turn's number and the carried values: whether to go on, the next values, and the rows to stack.
Body: TypeAlias = Callable[..., tuple[Any, Tensors, Tensors]]


def cond(pred: Any, then: Callable[..., Any], otherwise: Callable[..., Any], operands: Sequence[Any] = ()) -> Any:
    """`then(*operands)` if `pred` is true, and else `otherwise(*operands)`. A compiled program runs only that branch.

    `pred` is a bool, a tensor of one element, or a comparison of dynamic sizes. Both branches give a tensor, or
    tuples, lists and dictionaries of them, of the same types and ranks.

    >>> def safe_root(x):
    ...     return hy.cond(x.min() < 0, lambda: hy.zeros_like(x), lambda: x.sqrt())
    >>> safe_root(hy.tensor([4.0, 9.0]))
    tensor([2., 3.])
    """
    _check_arguments("cond", (then, otherwise), operands)
    test, trace = _test(pred), _inference_trace()
    if trace is None or isinstance(test, bool) or dispatch.known_array(test) is not None:
        returned = (then if test else otherwise)(*operands)
        return _filled(returned, map(_own_copy, _tensors("cond", returned)))
    sides = []
    for function in (then, otherwise):
        with (region := RegionTrace(trace)).active():
            returned = _called(function, operands)
            tensors = _tensors("cond", returned)
            results, records = list(map(dispatch.value_of, tensors)), list(map(dispatch.record_of, tensors))
        sides.append((*region.close((), results), _filled(returned, iter(range(len(tensors)))), records))
    (first, first_operands, form, records), (second, second_operands, other_form, more_records) = sides
    if form != other_form:
        raise ArgumentError(f"cond: the branches return their tensors differently, as {form} and {other_form}")
    if not first.results:
        return returned
    a, b = ([node.type for node in graph.results] for graph in (first, second))
    _check_alike("cond: the branches give", a, b)
    types, dims = _common_types(
        trace, a, b, lambda size, other: size == other and dims_in(size).isdisjoint(first.defined)
    )
    attrs = {"then": first, "otherwise": second, "shapes": tuple(each.shape for each in types), "dims": dims}
    node = trace.emit("if", (dispatch.value_of(test), *first_operands, *second_operands), attrs)
    return _filled(returned, iter(_results(trace, node, "cond", [*records, *more_records])))


def while_loop(cond: Callable[..., Any], body: Callable[..., Any], carried: Sequence[Any]) -> Any:
    """Runs `carried = body(*carried)` while `cond(*carried)` is true, and gives the last values as a tuple.

    The values are tensors, or tuples, lists and dictionaries of them; an integer becomes a tensor. They keep their
    types and ranks from turn to turn, and may change their sizes.

    >>> hy.while_loop(lambda x: x < 100, lambda x: (x * 2,), (hy.tensor(1),))
    (tensor(128),)
    """
    _check_arguments("while_loop", (cond, body), carried)
    carried = tuple(carried)
    form = _filled(carried, iter(range(len(start := _tensors("while_loop", carried)))))

    def turn(_: Any, *values: Tensor) -> tuple[Any, Tensors, Tensors]:
        returned = _called(body, _filled(carried, iter(values)))
        returned = tuple(returned) if isinstance(returned, tuple | list) else (returned,)
        values = tuple(_tensors("while_loop", returned))
        if (new_form := _filled(returned, iter(range(len(values))))) != form:
            raise ArgumentError(f"while_loop: the body takes its tensors as {form}, and returns them as {new_form}")
        return _called(cond, _filled(carried, iter(values))), values, ()

    last, _ = loop(turn, start, going=cond(*_filled(carried, iter(start))))
    return _filled(carried, map(_own_copy, last))


def scan(
    step: Callable[..., tuple[Tensors, Tensors]], carried: Tensors, sequences: Tensors, from_end: bool = False
) -> tuple[Tensors, Tensors]:
    """`step(*carried, *items)` gives the next values and some rows, for the items along the sequences' first axes.

    The result is the last values, which keep their shapes, and each row stacked in the order of the turns.
    """
    count = sequences[0]._type.shape[0]
    for each in sequences[1:]:
        count = require_equal(count, each._type.shape[0], lambda: "the sequences of a scan differ in length")
    if _inference_trace():

        def turn(number: TracedSize, *values: Tensor) -> tuple[Any, Tensors, Tensors]:
            at = count - 1 - number.symbol if from_end else number.symbol
            items = (shapes.view(shapes.strided(x, 0, at, 1), x._type.shape[1:]) for x in sequences)
            new, rows = step(*values, *items)
            return (
                True,
                [shaped("what a scan carries", x, old._type.shape) for x, old in zip(new, values, strict=True)],
                rows,
            )

        return loop(turn, carried, count)
    if count == 0:  # only a step can tell the rows' types
        _, rows = step(*carried, *(x.new_zeros(x.shape[1:]) for x in sequences))
        return carried, [shapes.expand(row, 0, *row._type.shape).clone() for row in rows]
    items = list(zip(*map(shapes.unbind, sequences), strict=True))[:: -1 if from_end else 1]
    return loop(lambda number, *values: (True, *step(*values, *items[number])), carried, count)


def loop(body: Body, carried: Tensors, count: Size | None = None, going: Any = True) -> tuple[Tensors, Tensors]:
    """Runs `body(turn, *carried)` at most `count` times, while `going` is true. Gives the last values and the stacks.

    Outside a trace for inference, a loop without turns gives no stacks.
    """
    if trace := _inference_trace():
        return _traced_loop(trace, body, carried, count, _test(going))
    stacks: list[Tensors] = []
    while len(stacks) != count and _test(going):
        going, values, rows = body(len(stacks), *carried)
        _check_alike("a loop's body takes and gives", [x._type for x in carried], [x._type for x in values])
        carried = values
        stacks.append(rows)
    return carried, [shapes.stack(rows) for rows in zip(*stacks, strict=True)]


def _traced_loop(trace: Trace, body: Body, carried: Tensors, count: Size | None, test: Any) -> tuple[Tensors, Tensors]:
    """Traces the body again for as long as it changes sizes that were taken to stay."""
    counter, types = trace.new_dim("i"), [each._type for each in carried]
    dims: tuple[str, ...] = ()
    while True:
        with (region := RegionTrace(trace, dim(counter))).active():
            if count is not None:
                region.ranges.note(Condition(count - 1 - dim(counter), ">="))
            parameters = [region.builder.parameter(f"carried{n}", each) for n, each in enumerate(types)]
            going, values, rows = body(for_user(dim(counter)), *map(dispatch.from_node, parameters))
            tested = (going := _test(going)) is not True or test is not True or count is None
            tensors = [*([_as_tensor(going)] if tested else []), *values, *rows]
            results, records = list(map(dispatch.value_of, tensors)), list(map(dispatch.record_of, tensors))
        _check_alike("a loop's body takes and gives", types, new_types := [each._type for each in values])

        def stays(size: Size, new: Size, required: Any = region.builder.conditions, own: Any = dims) -> bool:
            equal = any(Condition(difference, "==") in required for difference in (size - new, new - size))
            return size == new or equal or not dims_in(size).isdisjoint(own)

        types, more = _common_types(trace, types, new_types, stays)
        if not more:
            break
        dims += more
    if tested:
        parameters.insert(0, region.builder.parameter("going", TensorType(bool_, ())))
        carried = [_as_tensor(test), *carried]
    graph, captured = region.close(parameters, results, (counter, *dims))
    turns = trace.new_dim("iterations") if tested else None
    attrs = {"body": graph, "carried": len(carried), "count": count, "counter": counter, "turns": turns, "dims": dims}
    node = trace.emit("while", (*map(dispatch.value_of, carried), *captured), attrs)
    outputs = _results(trace, node, "a loop", [*records, *map(dispatch.record_of, carried)])
    return outputs[tested : len(carried)], outputs[len(carried) :]


def _called(function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    trace = active_trace.get()
    while isinstance(trace, RegionTrace):
        trace = trace.outer
    return trace.call_in_region(function, arguments) if trace else function(*arguments)


def _inference_trace() -> Trace | None:
    trace = active_trace.get()
    return trace if trace and trace.inference else None


def _check_arguments(name: str, functions: Sequence[Any], values: Any) -> None:
    if not all(map(callable, functions)):
        raise ArgumentError(f"{name}: expected two functions, got {[type(each).__name__ for each in functions]}")
    if not isinstance(values, tuple | list):
        raise ArgumentError(f"{name}: expected the tensors in a tuple or a list, got {type(values).__name__}")


def _test(value: Any) -> Any:
    """A bool, or a bool tensor without axes."""
    if isinstance(value, TracedSize):
        value = value._tensor
    if not dispatch.is_tensor(value):
        return bool(value)
    require_equal(value._type.numel, 1, lambda: f"a test must have one element, got shape {list(value._type.shape)}")
    return shapes.view(value if value.dtype is bool_ else value != 0, ())


def _as_tensor(test: Any) -> Tensor:
    return dispatch.scalar_tensor(test, bool_) if isinstance(test, bool) else test


def shaped(what: str, x: Tensor, shape: Shape) -> Tensor:
    """`x`, which must have that shape, with its sizes spelled the same."""
    shapes.require_shape(what, x, shape)
    return x if x._type.shape == shape else shapes.view(x, shape)


def _own_copy(x: Tensor) -> Tensor:
    """A compiled program's results share no memory with its operands, so a later write must not in eager mode."""
    return dispatch.laid_out(x.clone(), None)


def _tensors(name: str, nest: Any) -> list[Tensor]:
    if isinstance(nest, tuple | list | Mapping):
        parts = (nest[key] for key in sorted(nest, key=repr)) if isinstance(nest, Mapping) else nest
        return [tensor for part in parts for tensor in _tensors(name, part)]
    if isinstance(nest, bool) or is_integer(nest) or type(nest) is TracedSize:
        return [dispatch.scalar_tensor(nest, bool_ if isinstance(nest, bool) else int64)]
    if nest is not None and not dispatch.is_tensor(nest):
        raise ArgumentError(f"{name}: expected tensors, or tuples, lists and dictionaries of them, got {nest!r}")
    return [] if nest is None else [nest]


def _filled(nest: Any, values: Iterator[Any]) -> Any:
    """The nest with `values` in the place of what `_tensors` lists."""
    if isinstance(nest, Mapping):
        filled = {key: _filled(nest[key], values) for key in sorted(nest, key=repr)}
        return {key: filled[key] for key in nest}
    if not isinstance(nest, tuple | list):
        return None if nest is None else next(values)
    parts = [_filled(part, values) for part in nest]
    return type(nest)(*parts) if hasattr(nest, "_fields") else tuple(parts) if isinstance(nest, tuple) else parts


def _check_alike(what: str, first: Sequence[TensorType], second: Sequence[TensorType]) -> None:
    for error, feature in ((DTypeError, lambda x: x.dtype), (ShapeError, lambda x: len(x.shape))):
        if list(map(feature, first)) != list(map(feature, second)):
            raise error(f"{what} {Several(first)} and {Several(second)}, which must agree in types and ranks")


def _common_types(
    trace: Trace, first: Sequence[TensorType], second: Sequence[TensorType], agree: Callable[[Size, Size], bool]
) -> tuple[list[TensorType], tuple[str, ...]]:
    """The first types with a new dimension for each pair of sizes that do not agree, and the names of those."""
    names: list[str] = []

    def common(size: Size, other: Size) -> Size:
        if agree(size, other):
            return size
        names.append(trace.new_dim("n"))
        return dim(names[-1])

    pairs = zip(first, second, strict=True)
    return [TensorType(a.dtype, tuple(map(common, a.shape, b.shape))) for a, b in pairs], tuple(names)


class _NoGradient(tape.Record):
    __slots__ = ()

    def propagate(self, gradient: Any, wanted: Sequence[bool]) -> NoReturn:
        raise AutogradError(f"{user_line()}: {self.name} has no gradient in a graph for inference; hybrid.jit has")


def _results(trace: Trace, node: Node, name: str, records: Sequence[tape.Record | None]) -> list[Tensor]:
    assert isinstance(node.type, Several)
    results = [dispatch.from_node(trace.emit("result", (node,), {"index": n})) for n in range(len(node.type.parts))]
    for each in results:
        if each.dtype.is_floating_point and tape.grad_mode.get() and any(records):
            each._record = _NoGradient(name, records)
    return results
