"""From an exported program to a graph: its weights become constants, and those that it changes become state."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, InputSpec, OutputKind

from hybrid.compiler.dynamic_axes import stand_ins
from hybrid.compiler.input_writes import refuse_lost_writes
from hybrid.core import dispatch, tape
from hybrid.core.generator import new_key
from hybrid.core.stops import noting_stops
from hybrid.core.torch_tensors import as_array
from hybrid.ir.base.errors import ArgumentError, ShapeError, TraceError, UnsupportedError
from hybrid.ir.base.pages import paged_copy
from hybrid.ir.base.sizes import Shape, Sym, maximum
from hybrid.ir.base.text import without_folders
from hybrid.ir.base.types import require_at_least, require_equal
from hybrid.ir.graph.interface import Interface
from hybrid.ir.graph.members import Member, Role
from hybrid.ir.graph.nodes import Graph, Origin
from hybrid.ir.graph.ports import RANDOM_KEY
from hybrid.ir.graph.state import NEW, OLD, keeping
from hybrid.ir.graph.stops import set_marks_aside
from hybrid.ops.promotion import promoted
from hybrid.pytorch import interpreter, sizes
from hybrid.pytorch.decomposing import runnable
from hybrid.pytorch.edge import Edge, edge_of, examples_in, hinted, is_port
from hybrid.pytorch.guards import require_guard
from hybrid.pytorch.import_trace import ImportTrace
from hybrid.pytorch.small_sizes import Excluded
from hybrid.pytorch.stops import marked
from hybrid.pytorch.values import Complex, constant, dtype_of
from hybrid.tensors import Tensor

_CHANGES = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)
_WEIGHTS = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)


def graph_of(
    program: ExportedProgram,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    dynamic: Any,
    input_names: Sequence[str] | None,
    output_names: Sequence[str] | None,
) -> Graph:
    """Its dynamic axes stay dynamic. `dynamic` names some of them, and fixes the others at the examples' sizes."""
    edge = edge_of(program, args, kwargs, dynamic, input_names).renamed(output_names)
    with prepared(program) as ready:
        return imported(ready, edge, program._guards_code)


@contextmanager
def prepared(program: ExportedProgram) -> Iterator[ExportedProgram]:
    """One that the interpreter can run. It may be the program itself, which is as it was after the block."""
    with marked(program.graph_module):
        yield runnable(program)


def imported(program: ExportedProgram, edge: Edge, guards: Sequence[str], excluded: Sequence[Excluded] = ()) -> Graph:
    """The graph of a program that is `prepared`."""
    interpreter.require_supported(program.graph_module, root=edge.root.rstrip("."))
    specs, examples, trace = program.graph_signature, examples_in(program), ImportTrace()
    if strangers := {
        each.kind.name for each in specs.input_specs if each.kind not in (*_WEIGHTS, InputKind.USER_INPUT)
    }:
        raise UnsupportedError(f"inputs of the kinds {sorted(strangers)} are not supported")
    ports = [each.arg.name for each in specs.input_specs if each.kind is InputKind.USER_INPUT]
    ports = [name for name in ports if is_port(examples[name])]
    with trace.active(), tape.recording(False), np.errstate(all="ignore"), noting_stops(trace) as stops:
        trace.origin = Origin()
        parameters = [trace.builder.parameter(*pair) for pair in edge.inputs.items()]
        inputs, symbols = dict(zip(ports, stand_ins(parameters), strict=True)), sizes.Symbols()
        values = examples | {
            port: _entered(name, inputs[port], examples[port], symbols)
            for name, port in zip(edge.inputs, ports, strict=True)
        }
        _require_ranges(program, symbols)
        shapes = dict(zip(edge.sources, (x._type.shape for x in inputs.values()), strict=True))
        for guard in guards:
            require_guard(guard, shapes)
        for each in excluded:
            _exclude(each, list(shapes.values()))
        weights = _Weights(program, trace, edge.root)
        arguments = [weights.values.get(each.arg.name, values[each.arg.name]) for each in specs.input_specs]
        results = interpreter.run(program.graph_module, arguments, symbols=symbols, root=edge.root.rstrip("."))
        returned = list(zip(specs.output_specs, results, strict=True))
        outputs = [
            _as_node(x)
            for spec, x in returned
            if spec.kind is OutputKind.USER_OUTPUT and not isinstance(spec.arg, ConstantArgument)
        ]
        changed = {spec.target: _as_node(x) for spec, x in returned if spec.kind in _CHANGES}
        state = {NEW + target.removeprefix(edge.root): changed[target] for target in weights.initial}
        written = {spec.target: _as_node(x) for spec, x in returned if spec.kind is OutputKind.USER_INPUT_MUTATION}
        ends = [written.get(port, start) for port, start in zip(ports, parameters, strict=True)]
        refuse_lost_writes(parameters, ends, [*outputs, *state.values()])
        state |= {} if trace.key is None else {NEW + RANDOM_KEY: dispatch.value_of(trace.key)}
    if not outputs:
        raise TraceError("the model returns no tensor")
    graph = trace.builder.finish([*outputs, *state.values()], [*edge.outputs, *state])
    graph = keeping(graph, [*weights.initial.values(), *([] if trace.key is None else [new_key()])])
    graph = replace(graph, interface=Interface(edge.nests.as_metadata()), members=tuple(weights.members))
    return set_marks_aside(stops.with_refusals(graph))


def _as_node(result: Any) -> Any:
    if isinstance(result, Complex):
        raise UnsupportedError("a program cannot return complex numbers; torch.view_as_real gives their parts")
    return dispatch.value_of(promoted(sizes.as_operand(result))[0])


def _entered(name: str, x: Tensor, example: Any, symbols: sizes.Symbols) -> Any:
    """Gives PyTorch's symbols their values, and has each call check those that several axes share."""
    if isinstance(example, torch.SymInt):
        symbols[example.node.expr] = sizes.read_integer(x, natural=True)
        return symbols[example.node.expr]
    if (x.dtype, x.ndim) != (dtype_of(example.dtype), example.ndim):
        raise ArgumentError(f"input {name!r}: the program was exported for {hinted(example)}, got {x._type}")
    for axis, (size, exported) in enumerate(zip(x._type.shape, example.shape, strict=True)):
        theirs = sizes.matched(sizes.expression_of(exported), size, symbols)
        if isinstance(size, Sym) and sizes.is_fixed(exported):
            raise ShapeError(f"dynamic: axis {axis} of {name!r} cannot be {size}, as the model fixes it at {theirs}")
        require_equal(size, theirs, f"axis {axis} of input {name!r} must have the size {theirs}".__str__)
    return x


def _exclude(excluded: Excluded, shapes: Sequence[Shape]) -> None:
    pairs = [(shapes[number][axis], n) for (number, axis), n in excluded.sizes.items()]
    message = (
        f"the model takes another branch for {' and '.join(f'{size} = {n}' for size, n in pairs)}, at "
        f"{without_folders(excluded.line)}; compile that case by itself, with a fixed size"
    )
    require_at_least(sum(maximum(size - n, n - size) for size, n in pairs), 1, message.__str__)


def _require_ranges(program: ExportedProgram, symbols: sizes.Symbols) -> None:
    """As in PyTorch, a size of at least 2 stands for 0 and 1 too."""
    for symbol, bounds in program.range_constraints.items():
        if (size := symbols.get(symbol)) is not None:
            message = f"the model was exported for {size}"
            if bounds.lower.is_Integer and bounds.lower > 2:
                require_at_least(size, int(bounds.lower), (f"{message} from {bounds.lower}").__str__)
            if bounds.upper.is_Integer:
                require_at_least(int(bounds.upper), size, (f"{message} up to {bounds.upper}").__str__)


class _Weights:
    """Tied weights are one constant, with all their names."""

    def __init__(self, program: ExportedProgram, trace: ImportTrace, root: str) -> None:
        self.values: dict[str, Any] = {}  # by the names of the program's inputs
        self.initial: dict[str, Any] = {}  # of the state
        self.members: list[Member] = []
        changed = {each.target for each in program.graph_signature.output_specs if each.kind in _CHANGES}
        stored: dict[Any, Any] = {**program.state_dict, **program.constants}
        tied: dict[object, list[InputSpec]] = {}
        for spec in (each for each in program.graph_signature.input_specs if each.kind in _WEIGHTS):
            x = stored[spec.target]
            tied.setdefault((x.data_ptr() or spec.target, x.shape, x.stride(), x.dtype, spec.kind), []).append(spec)
        for specs in tied.values():
            x, targets = stored[specs[0].target], [str(each.target) for each in specs]
            target = next((each for each in targets if each in changed), None)
            if x.is_complex() or (specs[0].kind is InputKind.CONSTANT_TENSOR and not target):
                value = constant(x)
            else:
                names = tuple(each.removeprefix(root) for each in targets)
                self.members.append(member := Member(paged_copy(as_array(x)), names, _role(specs[0], x)))
                if target:
                    self.initial[target] = member.read()
                    value = dispatch.from_node(trace.builder.parameter(OLD + target.removeprefix(root), member.type))
                else:
                    value = dispatch.from_node(trace.emit("constant", (), {"value": member}))
            self.values |= {each.arg.name: value for each in specs}
        if lost := sorted(map(str, changed - self.initial.keys())):
            raise UnsupportedError(f"{lost} are complex or share their memory, so they cannot be state")


def _role(spec: InputSpec, tensor: torch.Tensor) -> Role:
    if spec.kind is InputKind.PARAMETER:
        return "parameter" if tensor.requires_grad else "frozen"
    return "buffer" if spec.persistent else "transient"
