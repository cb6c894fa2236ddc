"""From a model's nodes to a graph: each operator's function runs under a trace."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hybrid.core import casting, dispatch, tape
from hybrid.core.generator import new_key, seeded_key
from hybrid.ir.base.errors import Error, FormatError, OutOfRangeError, ShapeError, UnsupportedError
from hybrid.ir.graph.nodes import Graph, Origin
from hybrid.ir.graph.ports import RANDOM_KEY
from hybrid.ir.graph.state import NEW, keeping
from hybrid.onnx import standard
from hybrid.onnx.edges import Edges, Given
from hybrid.onnx.initializers import Initializer, initializers, members_in
from hybrid.onnx.known import ImportTrace, import_trace, resolved
from hybrid.onnx.limits import MAX_NESTING, MAX_NODES
from hybrid.onnx.model import Block, Call, Function, Model, Reference
from hybrid.onnx.operators import OPERATORS
from hybrid.onnx.operators.strings import on_strings
from hybrid.onnx.ordering import needed_calls
from hybrid.onnx.values import Narrow, Strings, Subgraph, Value, strings
from hybrid.onnx.weights import TensorProto
from hybrid.tensors import Tensor

_MAX_RETRIES = 8


def import_model(model: Model, inputs: Mapping[str, Given]) -> Graph:
    """The graph of a model that has passed the survey. An input given as an array becomes a constant.

    If it fails after it has guessed the side of an If, it tries again with the other side of the last such guess.
    """
    reversed_guesses: list[Origin] = []
    errors = []
    while True:
        importer = _Importer(model, ImportTrace(reversed_guesses))
        try:
            return _imported(importer, inputs)
        except (FormatError, ShapeError, OutOfRangeError) as error:
            errors.append(error)
            untried = [each for each in importer.trace.guesses if each not in reversed_guesses]
            if not untried or len(errors) > _MAX_RETRIES:
                raise errors[0] from errors[0].__cause__
            reversed_guesses.append(untried[-1])


def _imported(importer: _Importer, inputs: Mapping[str, Given]) -> Graph:
    model = importer.model
    builder, edges = importer.trace.builder, Edges(model)
    with importer.trace.active(), tape.recording(False), casting.using(None), np.errstate(all="ignore"):
        importer.trace.origin = Origin()
        values: dict[str, Value | TensorProto | Initializer] = dict(model.graph.weights)
        named = initializers(model.graph)
        values |= named
        values |= {name: edges.input(name, given) for name, given in inputs.items()}
        results = importer.run(model.graph, _Scope(ChainMap(values), model.opset, {}, Origin(), 0))
        ports = edges.outputs(results)
        key = {} if importer.trace.key is None else {NEW + RANDOM_KEY: dispatch.value_of(importer.trace.key)}
    graph = builder.finish([*ports.values(), *key.values()], [*ports, *key])
    if key:
        seeds = tuple(importer.trace.seeds)
        graph = keeping(graph, [seeded_key(hash(seeds)) if seeds else new_key()])
    interface = edges.interface(list(importer.trace.strings))
    return replace(graph, interface=interface, members=members_in(graph, named.values()))


@dataclass(frozen=True)
class _Scope:
    """The values in sight. In a function, `arguments` are its call's attributes.

    The nodes in one of the standard's functions are not the model's own, so they take the origin `caller`.
    """

    values: ChainMap[str, Value | TensorProto | Initializer]
    opset: int
    arguments: Mapping[str, Any]
    caller: Origin
    depth: int

    def __getitem__(self, name: str) -> Value:
        if name and name not in self.values:
            raise FormatError(f"nothing defines the value {name!r}")
        return _loaded(self.values[name]) if name else None


def _loaded(value: Value | TensorProto | Initializer) -> Value:
    if isinstance(value, Initializer):
        return dispatch.from_node(import_trace().emit("constant", (), {"value": value.member}))
    if not isinstance(value, TensorProto):
        return value
    if (texts := value.texts) is not None:
        return strings(texts)
    if value.value.encoding:
        return Narrow(dispatch.from_node(import_trace().emit("constant", (), {"value": value.value})))
    return dispatch.from_array(value.value.read())


class _Importer:
    def __init__(self, model: Model, trace: ImportTrace) -> None:
        self.model, self.trace = model, trace
        self._calls_made = 0

    def run(self, block: Block, scope: _Scope) -> list[Value]:
        if scope.depth > MAX_NESTING:
            raise UnsupportedError(f"functions and subgraphs are nested deeper than the limit of {MAX_NESTING}")
        for call in needed_calls(block):
            self._calls_made += 1
            if max(self._calls_made, self.trace.builder.size) > MAX_NODES:
                raise UnsupportedError(f"with its loops unrolled, the model is past the limit of {MAX_NODES:,} nodes")
            try:
                scope.values.update(self._results(call, scope))
            except Error as error:
                error.args = (f"node {call.name!r} ({call.operator}): {error}",)
                raise
            except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
                # The operators' functions take a node as it comes, so a wrong count or kind of operands ends here.
                raise FormatError(f"node {call.name!r} ({call.operator}) is malformed: {error}") from error
        return [scope[each.name] for each in block.outputs]

    def _results(self, call: Call, scope: _Scope) -> dict[str, Value]:
        origin = self.trace.origin = scope.caller if any(scope.caller) else Origin(call.name, call.module)
        inputs, attributes = [scope[name] for name in call.inputs], self._attributes(call, scope)
        if call.operator in self.model.functions:
            results = self._inlined(self.model.functions[call.operator], inputs, attributes, scope)
        elif Strings in map(type, inputs):
            results = on_strings(call.operator, inputs, attributes, opset=scope.opset, outputs=len(call.outputs))
        elif call.operator in OPERATORS:
            results = OPERATORS[call.operator](inputs, attributes, opset=scope.opset, outputs=len(call.outputs))
        elif call.operator in standard.FUNCTIONS:
            types = [value._type if isinstance(value, Tensor) else None for value in inputs]
            function = standard.definition(call, attributes, types, scope.opset)
            results = self._inlined(function, inputs, attributes, replace(scope, caller=origin))
        else:
            raise UnsupportedError("the operator is not supported")
        if any(call.outputs[len(results) :]):
            raise FormatError(f"it gives {len(results)} outputs, not {len(call.outputs)}")
        self.trace.origin = origin
        pairs = zip(call.outputs, results, strict=False)
        return {name: resolved(value) if isinstance(value, Tensor) else value for name, value in pairs if name}

    def _attributes(self, call: Call, scope: _Scope) -> dict[str, Any]:
        attributes = {}
        for name, value in call.attributes.items():
            if isinstance(value, Reference):
                if value.name in scope.arguments:
                    attributes[name] = scope.arguments[value.name]
            elif isinstance(value, Block):
                attributes[name] = self._subgraph(value, scope)
            else:
                attributes[name] = _loaded(value)
        return attributes

    def _subgraph(self, block: Block, scope: _Scope) -> Subgraph:
        def run(*inputs: Value) -> list[Value]:
            if len(inputs) != len(block.inputs):
                raise FormatError(f"its subgraph takes {len(block.inputs)} inputs, not {len(inputs)}")
            given = {each.name: value for each, value in zip(block.inputs, inputs, strict=True)}
            values, origin = scope.values.new_child({**block.weights, **given}), self.trace.origin
            results = self.run(block, replace(scope, values=values, depth=scope.depth + 1))
            self.trace.origin = origin
            return results

        return run

    def _inlined(
        self, function: Function, inputs: Sequence[Value], attributes: Mapping[str, Any], scope: _Scope
    ) -> list[Value]:
        names = [each.name for each in function.body.inputs]
        if len(inputs) > len(names):
            raise FormatError(f"it takes {len(names)} inputs, not {len(inputs)}")
        values: dict[str, Value | TensorProto | Initializer] = {
            **dict.fromkeys(names),
            **dict(zip(names, inputs, strict=False)),
        }
        arguments = {**{name: _loaded(value) for name, value in function.defaults.items()}, **attributes}
        inside = _Scope(ChainMap(values), function.opset or scope.opset, arguments, scope.caller, scope.depth + 1)
        return self.run(function.body, inside)
