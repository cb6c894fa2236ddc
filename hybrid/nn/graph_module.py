"""A graph as a module that trains."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from hybrid.core import devices, dispatch, generator
from hybrid.core.capture import outside_trace
from hybrid.ir.base.dtypes import Array
from hybrid.ir.base.errors import ArgumentError, ShapeError, UnsupportedError
from hybrid.ir.base.types import TensorType
from hybrid.ir.graph.members import Member
from hybrid.ir.graph.nodes import Graph, Node
from hybrid.ir.graph.ports import RANDOM_KEY
from hybrid.ir.graph.state import given_inputs, initial_state
from hybrid.nn.module import Module
from hybrid.nn.parameter import Parameter
from hybrid.nn.replay import Replay, Schedules, is_below
from hybrid.ops.creation import as_tensor
from hybrid.runtime.cpu.memory import aligned_empty
from hybrid.tensors import Tensor


class Part(Module):
    """The parameters and buffers of one module of the original. The graph does its work, so it has no `forward`."""


class GraphModule(Module):
    """Runs a graph from `hybrid.trace` or `hybrid.onnx.load`, with copies of its weights under their original names.

    It computes what the graph does, in either mode: a model that was traced for inference has no dropout, and its
    batch norms keep their statistics. Assign a module in the place of one of the original's, as in
    `model.fc = nn.Linear(512, 10)`, and that runs instead.

    >>> model = nn.GraphModule(hy.trace(nn.Linear(4, 2), hy.ones(1, 4)))
    >>> [name for name, _ in model.named_parameters()]
    ['weight', 'bias']
    """

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        if not isinstance(graph, Graph):
            raise ArgumentError(f"expected a graph from hybrid.trace or hybrid.onnx.load, got {type(graph).__name__}")
        if graph.interface.string_ports:
            raise UnsupportedError(f"a module takes and gives tensors, but {graph.interface.string_ports} are strings")
        self.__schedules = Schedules(graph.marked or graph)
        self.__parts: dict[str, Module] = {}
        named = {name for member in graph.members for name in member.names}
        states = {name: value for name, value in initial_state(graph).items() if name not in {*named, RANDOM_KEY}}
        for member in (*graph.members, *(Member(value, (name,), "buffer") for name, value in states.items())):
            self.__adopt(member)
        for node in graph.nodes:
            self.__part(node.origin.module)

    def __part(self, path: str) -> Module:
        """Names go straight into the tables, since another framework's may be ones that `Module` keeps for itself."""
        if path and path not in self.__parts:
            above, _, name = path.rpartition(".")
            self.__part(above)._modules[name] = self.__parts[path] = Part()
        return self.__parts[path] if path else self

    def __adopt(self, member: Member) -> None:
        tensor = _own_copy(member.read())
        if member.role in ("parameter", "frozen"):
            tensor = Parameter(tensor, requires_grad=member.role == "parameter")
        for path, _, name in (each.rpartition(".") for each in member.names):
            owner = self.__part(path)
            (owner._parameters if isinstance(tensor, Parameter) else owner._buffers)[name] = tensor
            if member.role == "transient":
                owner._non_persistent_buffers_set.add(name)

    def forward(self, /, *inputs: Any, **named: Any) -> Any:
        """Takes the graph's inputs by position or by name, and gives its outputs, as its program would."""
        graph, nests, replaced = self.__schedules.source_graph, self.__schedules.port_nests, self.__replaced()
        if nests and (ports := nests.flattened(inputs, named)) is not None:
            inputs, named = (), ports
        given = list(map(as_tensor, _in_order(graph, inputs, named)))
        device = given[0].device if given else devices.CPU

        def constant(node: Node) -> Tensor:
            if isinstance(node.weight, Member) and node.weight.names:
                return self.__member(node.weight.names, node.type, replaced)
            tensor = dispatch.from_array(node.weight.read())
            return tensor if device == devices.CPU or not tensor.ndim else devices.moved(tensor, device)

        kept = {
            name: generator.next_key(None) if name == RANDOM_KEY else self.__member([name], node.type, replaced)
            for name, node in zip(initial_state(graph), graph.parameters[len(given) :], strict=True)
        }
        targets, written = [*given, *kept.values()], {state.input for state in graph.states}
        starts = [x.clone() if number in written else x for number, x in enumerate(targets)]  # the tape may save them
        results = Replay(self.__schedules, constant, replaced).outputs(starts)
        for state in graph.states:
            if targets[state.input] is not kept.get(RANDOM_KEY):
                targets[state.input].detach().copy_(results[state.output].detach())
        outputs = {name: _unshared(graph.results[n], results[n]) for name, n in self.__schedules.output_ports.items()}
        if nests:
            return nests.nested(outputs)
        return tuple(outputs.values()) if len(outputs) > 1 else next(iter(outputs.values()))

    def __replaced(self) -> dict[str, Module]:
        """The modules that have taken the place of the original's, by path."""
        replaced: dict[str, Module] = {}
        pending: list[tuple[str, Module]] = [("", self)]
        for prefix, owner in pending:
            for name, child in owner._modules.items():
                if child is not None and child is self.__parts.get(prefix + name):
                    pending.append((f"{prefix}{name}.", self.__parts[prefix + name]))
                elif prefix + name in self.__parts and child is not None:
                    replaced[prefix + name] = child
                elif prefix or type(self) is GraphModule:  # a subclass may have modules of its own
                    raise ArgumentError(
                        f"the graph has no module {prefix + name!r}, so it would never be called; "
                        "to add a module, put both in a Sequential or in a module of your own"
                    )
        if len(pending) + sum(any(is_below(x, path) for path in replaced) for x in self.__parts) <= len(self.__parts):
            raise ArgumentError("one of the graph's modules is gone; to skip it, assign nn.Identity() in its place")
        return replaced

    def __member(self, names: Sequence[str], type: TensorType, replaced: Mapping[str, Module]) -> Tensor:
        """A weight is tied to those of its names that are still the graph's."""
        found: list[Any] = []
        for path, _, name in (each.rpartition(".") for each in names):
            if not any(is_below(path, each) for each in replaced):
                owner = self.__part(path)
                found.append(owner._parameters.get(name, owner._buffers.get(name)))
        if not found or found[0] is None:
            raise ArgumentError(f"the graph reads {names[0]!r}, which the module no longer has")
        if isinstance(found[0], Parameter) and any(each is not found[0] for each in found):
            raise ArgumentError(f"the graph has one weight for {list(names)}; to untie them, replace a whole module")
        if found[0]._type != type:
            raise ShapeError(
                f"the graph needs {names[0]!r} as {type}, got {found[0]._type}; for other sizes, replace its module"
            )
        return found[0]  # type: ignore[no-any-return]

    def extra_repr(self) -> str:
        return ", ".join(map(repr, given_inputs(self.__schedules.source_graph)))


def _own_copy(array: Array) -> Tensor:
    copy = aligned_empty(array.shape, array.dtype)
    copy[...] = array
    with outside_trace():
        return devices.moved(dispatch.from_array(copy), devices.CPU)


def _unshared(node: Node, result: Tensor) -> Tensor:
    """As a program's, a result shares no memory with an input or a weight."""
    while node.kind == "view" or node.op == "detach":
        node = node.inputs[0]
    return result.clone() if node.op in ("input", "constant") else result


def _in_order(graph: Graph, inputs: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
    ports = given_inputs(graph)
    rest = [port.name for port in ports[len(inputs) :]]
    if len(inputs) > len(ports) or set(rest) != set(named):
        got = [f"{len(inputs)} by position", *map(repr, named)]
        raise ArgumentError(f"expected the inputs ({', '.join(map(repr, ports))}), got {', '.join(got)}")
    return [*inputs, *(named[name] for name in rest)]
