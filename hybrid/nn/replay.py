"""Runs a graph as tensor operations, so that it goes onto the tape, or into a trace, like any other code."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, TypeAlias, cast

from hybrid.core import dispatch, tape
from hybrid.core.capture import active_trace
from hybrid.core.nests import nests_in
from hybrid.core.stops import active_stops
from hybrid.core.traced_size import as_size
from hybrid.ir.base.errors import ArgumentError, DTypeError, ShapeError, UnsupportedError
from hybrid.ir.base.sizes import Atom, Size, as_atom, dim, substitute
from hybrid.ir.base.types import Condition, Several, TensorType, require_at_least, require_equal
from hybrid.ir.graph.members import Member
from hybrid.ir.graph.nodes import Graph, Node, Origin
from hybrid.ir.graph.ports import dims_in, map_sizes
from hybrid.ir.graph.state import given_inputs
from hybrid.ops import control
from hybrid.ops.creation import zeros
from hybrid.tensors import Tensor

Dims: TypeAlias = dict[Atom, Size]

# These have no size among their attributes, and so follow a module whose result has another shape than before.
_ANY_SHAPE = ("relu", "sigmoid", "gelu", "softmax", "log_softmax", "argmax", "max", "min", "sum")


class Step(NamedTuple):
    node: Node
    operands: tuple[Node, ...]
    spent: list[Node]  # the values that no later step reads
    path: str | None  # of the module that gives this node's value in the graph's place


class Schedules:
    """A graph, and its steps for each set of replaced modules. A compiled step need not look inside."""

    __slots__ = ("_known", "output_ports", "port_nests", "source_graph")

    def __init__(self, graph: Graph) -> None:
        states = {state.output for state in graph.states}
        self.source_graph = graph
        self.output_ports = {name: number for number, name in enumerate(graph.output_names) if number not in states}
        inputs = [port.name for port in given_inputs(graph)]
        self.port_nests = nests_in(graph.interface.metadata, inputs, list(self.output_ports))
        self._known: dict[tuple[Graph, frozenset[str]], list[Step]] = {}

    def steps(self, graph: Graph, replaced: Collection[str]) -> list[Step]:
        if (key := (graph, frozenset(replaced))) not in self._known:
            self._known[key] = _steps(graph, replaced)
        return self._known[key]

    def __deepcopy__(self, memo: object) -> Schedules:
        return self

    def __reduce__(self) -> NoReturn:
        raise ArgumentError("a GraphModule cannot be pickled; save its state_dict(), or compile it and save that")


def is_below(name: str, path: str) -> bool:
    return f"{name}.".startswith(f"{path}.")


def _ends(graph: Graph, path: str) -> tuple[Node, Node]:
    """The one value that a module's nodes take, and the one that they give."""
    varying = set(graph.parameters)
    for node in graph.nodes:
        if not varying.isdisjoint(node.inputs):
            varying.add(node)
    own = {node for node in graph.nodes[len(graph.parameters) :] if is_below(node.origin.module, path)}
    taken = {x for node in own for x in node.inputs if x in varying and x not in own}
    read = {*graph.results, *(x for node in graph.nodes if node not in own for x in node.inputs)}
    given = read & own & varying
    weights = (x.weight for node in own for x in node.inputs if x.op == "constant" and isinstance(x.weight, Member))
    foreign = any(all("." in name and not is_below(name, path) for name in each.names) for each in weights)
    if len(taken) != 1 or len(given) != 1 or foreign:
        raise UnsupportedError(
            f"{path!r} cannot be replaced: that needs a part of the graph that takes one tensor and gives one, with "
            f"weights of its own, and this one takes {len(taken)} and gives {len(given)}"
        )
    return taken.pop(), given.pop()


def _steps(graph: Graph, replaced: Collection[str]) -> list[Step]:
    cuts = {end: (path, (start,)) for path in replaced for start, end in [_ends(graph, path)]}
    needed, steps = {*graph.results, *graph.defined.values()}, []
    checks = (node for node in graph.nodes if node.op == "untrainable")
    needed.update(node for node in checks if not any(is_below(node.origin.module, path) for path in replaced))
    for node in reversed(graph.nodes[len(graph.parameters) :]):
        if node in needed:
            own = node.inputs[1:] if node.op == "result_of" else node.inputs  # its function makes the first anew
            path, operands = cuts.get(node, (None, own))
            steps.append(Step(node, operands, list(set(operands) - needed), path))
            needed.update(operands)
    return steps[::-1]


class Replay:
    """One call. `constant` gives the tensor for a constant's node, and `modules` are the replaced ones by path."""

    def __init__(
        self, schedules: Schedules, constant: Callable[[Node], Tensor], modules: Mapping[str, Callable[..., Any]]
    ) -> None:
        self._schedules, self._constant, self._modules = schedules, constant, modules
        self._reshaped: dict[Node, str] = {}  # values whose shapes are not the graph's, and the module that did it
        trace = active_trace.get()
        self._prefix = trace.module_path if trace and trace.inference else None

    def outputs(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        graph, dims = self._schedules.source_graph, cast("Dims", {})
        for port, given in zip(graph.inputs, inputs, strict=True):
            problem = f"input {port.name!r}: expected {TensorType(port.dtype, port.shape)}, got {given._type}"
            if given.dtype is not port.dtype:
                raise DTypeError(problem)
            if given.ndim != len(port.shape):
                raise ShapeError(problem)
            for declared, size in zip(port.shape, given._type.shape, strict=True):
                require_equal(dims.setdefault(x, size) if (x := as_atom(declared)) else declared, size, problem.__str__)
        return self._run(graph, inputs, dims, self._modules)

    def _run(self, graph: Graph, inputs: Sequence[Tensor], dims: Dims, replaced: Collection[str] = ()) -> list[Tensor]:
        _check(graph.conditions_after[None], dims)
        values: dict[Node, Any] = dict(zip(graph.parameters, inputs, strict=True))
        for node, operands, spent, path in self._schedules.steps(graph, replaced):
            given = [values[each] for each in operands]
            if self._reshaped:
                self._follow_shapes(node, operands, path)
            values[node] = self._named(node, given, dims) if path is None else self._called(path, node, given[0], dims)
            if node.kind == "control":
                _check(graph.conditions_after.get(node, {}), dims)
            for each in spent:
                del values[each]
        return [values[node] for node in graph.results]

    def _called(self, path: str, node: Node, x: Tensor, dims: Dims) -> Tensor:
        result = self._modules[path](x)
        if not isinstance(result, Tensor):
            raise ArgumentError(f"the module {path!r} must return a tensor, got {type(result).__name__}")
        if result._type.shape != _sized(node.shape, dims):
            self._reshaped[node] = path
        return result

    def _follow_shapes(self, node: Node, operands: Sequence[Node], path: str | None) -> None:
        cause = next((self._reshaped[x] for x in operands if x in self._reshaped), None)
        if cause is not None and path is None:
            is_mean = node.op in ("div", "mul") and operands[0].op == "sum" and operands[1] not in self._reshaped
            if is_mean or (node.kind != "pointwise" and node.op not in _ANY_SHAPE):
                raise ShapeError(f"{cause!r} gives another shape than the graph's, which a later {node.op} counts on")
            self._reshaped[node] = cause

    def _named(self, node: Node, operands: list[Any], dims: Dims) -> Any:
        """In a trace for inference, the new nodes keep the source line and the module of the old one."""
        if self._prefix is None or (trace := active_trace.get()) is None:
            return self._value(node, operands, dims)
        before = trace.origin
        trace.origin = Origin(node.origin.source, ".".join(filter(None, (self._prefix, node.origin.module))))
        try:
            return self._value(node, operands, dims)
        finally:
            trace.origin = before

    def _value(self, node: Node, operands: list[Any], dims: Dims) -> Any:
        match node.op:
            case "constant":
                return self._constant(node)
            case "result":
                return operands[0][node.attrs["index"]]
            case "size_of":
                dims[_atom(node.defines[0])] = as_size(operands[0])
                return ()
            case "detach":
                return operands[0].detach()
            case "result_of":
                tensors, arguments = iter(operands), _sized(node.attrs["arguments"], dims)
                return node.attrs["function"](*(next(tensors) if each is ... else each for each in arguments))
            case "untrainable":
                return _require_no_gradient(node, operands)
            case "if":
                return self._branch(node, operands, dims)
            case "while":
                return self._loop(node, operands, dims)
        return dispatch.apply(node.op, *operands, **{name: _sized(each, dims) for name, each in node.attrs.items()})

    def _branch(self, node: Node, operands: list[Tensor], dims: Dims) -> list[Tensor]:
        then, otherwise = node.attrs["then"], node.attrs["otherwise"]
        split = 1 + len(then.parameters)
        results: list[Tensor] = control.cond(
            operands[0],
            lambda: self._run(then, operands[1:split], dict(dims)),
            lambda: self._run(otherwise, operands[split:], dict(dims)),
        )
        dims.update(_defined(node, results))
        return results

    def _loop(self, node: Node, operands: list[Tensor], dims: Dims) -> list[Tensor]:
        attrs, carried, turns = node.attrs, node.attrs["carried"], node.attrs["turns"]

        def turn(number: Any, *values: Tensor) -> tuple[Any, list[Tensor], list[Tensor]]:
            inside = dims | _defined(node, values) | {_atom(attrs["counter"]): as_size(number)}
            results = self._run(attrs["body"], [*values, *operands[carried:]], inside)
            if not turns:
                return True, results[:carried], results[carried:]
            return results[0], results[:carried], [*results[carried:], results[0]]  # its stack counts the turns

        last, stacks = control.loop(turn, operands[:carried], _sized(attrs["count"], dims), not turns or operands[0])
        dims.update(_defined(node, last))
        if turns:
            dims[_atom(turns)], stacks = stacks[-1]._type.shape[0] if stacks else 0, stacks[:-1]
        rows = cast(Several, node.type).parts[carried:]
        return [*last, *(stacks or [zeros(_sized(x.shape, dims), dtype=x.dtype) for x in rows])]


def _require_no_gradient(node: Node, operands: Sequence[Tensor]) -> None:
    if stops := active_stops():
        stops.refuse(operands[0] if operands else None, node.attrs["cause"])
    elif tape.grad_mode.get() and all(x.requires_grad for x in operands):
        raise UnsupportedError(
            f"{node.origin}: a graph does not hold the gradient of {node.attrs['cause']}; freeze the parameters that "
            "lead to it, replace its module, or call this one under no_grad()"
        )


def _atom(name: str) -> Atom:
    return cast(Atom, as_atom(dim(name)))


def _sized(value: Any, dims: Dims) -> Any:
    return map_sizes(value, lambda size: substitute(size, dims)) if dims else value


def _defined(node: Node, values: Sequence[Tensor]) -> Dims:
    """The sizes that a branch or a loop has names for, read from its first results."""
    pairs = zip(cast(Several, node.type).parts, values, strict=False)
    sizes = (each for declared, x in pairs for each in zip(declared.shape, x._type.shape, strict=True))
    return {atom: size for name, size in sizes if (atom := as_atom(name)) and dims_in(name) <= set(node.attrs["dims"])}


def _check(conditions: Mapping[Condition, str], dims: Dims) -> None:
    for (size, relation), message in conditions.items():
        (require_equal if relation == "==" else require_at_least)(substitute(size, dims), 0, message.__str__)
