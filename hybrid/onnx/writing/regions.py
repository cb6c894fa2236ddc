"""Whole graphs in ONNX's operators: branches as If, loops as Loop, and the dimensions that they define."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import cast

import onnx
from onnx import helper

from hybrid.ir.base.dtypes import bool_, int64
from hybrid.ir.base.sizes import as_atom
from hybrid.ir.base.types import Condition, Several, TensorType
from hybrid.ir.graph.nodes import Graph, Node
from hybrid.ir.ops.control import holds_in_all_turns, types_of
from hybrid.onnx.writing.translations import TRANSLATIONS
from hybrid.onnx.writing.writer import Name, Writer, value_info

_NUMBER, _FLAG = TensorType(int64, ()), TensorType(bool_, ())


def translate(writer: Writer, graph: Graph, inputs: Sequence[Name]) -> list[Name]:
    writer.values.update(zip(graph.parameters, inputs, strict=True))
    for node in graph.nodes[len(inputs) :]:
        writer.label = "".join(f"/{part}" for part in node.origin.module.split(".") if part)
        if node.op == "result":
            writer.values[node] = writer.results[node.inputs[0]][node.attrs["index"]]
        elif node.op in _CONTROL:
            writer.results[node] = _CONTROL[node.op](writer, node)
        else:
            writer.values[node] = TRANSLATIONS[node.op](writer, node, *(writer[operand] for operand in node.inputs))
    return [writer[node] for node in graph.results]


def _define(w: Writer, dims: Collection[str], types: Sequence[TensorType], tensors: Sequence[Name]) -> None:
    """From here on, these dimensions come from the tensors' shapes."""
    for each, tensor in zip(types, tensors, strict=False):
        for axis, size in enumerate(each.shape):
            if (atom := as_atom(size)) and atom.kind == "dim" and atom.args[0] in dims:
                w.shared.dims[atom.args[0]] = (tensor, axis)


def _subgraph(
    inner: Writer, inputs: Mapping[Name, TensorType], results: Sequence[Name], types: Sequence[TensorType]
) -> onnx.GraphProto:
    """Each output needs a node of its own."""
    outputs = [inner.node("Identity", [result], inner.names(1), {})[0] for result in results]
    declared = [value_info(name, *each) for name, each in inputs.items()]
    given = [value_info(name, *each) for name, each in zip(outputs, types, strict=True)]
    return helper.make_graph(inner.needed_nodes(outputs)[0], f"region_{outputs[0]}", declared, given)


def _if(w: Writer, node: Node) -> list[Name]:
    types, branches = cast(Several, node.type).parts, {}
    for name, (_, graph, operands) in zip(("then_branch", "else_branch"), node.regions, strict=True):
        inner = Writer(w.shared)
        results = inner.checked(translate(inner, graph, [w[operand] for operand in operands]), graph.conditions)
        branches[name] = _subgraph(inner, {}, results, types_of(graph.results))
    outputs = w.node("If", [w[node.inputs[0]]], w.names(len(types)), branches)
    _define(w, node.attrs["dims"], types, outputs)
    return outputs


def _while(w: Writer, node: Node) -> list[Name]:
    """The Loop carries one value more than the node: how many turns there have been."""
    attrs, types, inner = node.attrs, cast(Several, node.type).parts, Writer(w.shared)
    body, carried, count, operands = attrs["body"], attrs["carried"], attrs["count"], [w[x] for x in node.inputs]
    limits = ["" if count is None else w.size(count), operands[0] if attrs["turns"] else ""]
    turn, going, turns, *states = names = w.names(3 + carried)
    w.shared.dims[attrs["counter"]] = (turn, None)
    _define(w, attrs["dims"], types, states)
    checks: dict[Condition, str] = {
        each: text for each, text in body.conditions.items() if not holds_in_all_turns(each, attrs["counter"], count)
    }
    results = inner.checked(translate(inner, body, [*states, *operands[carried:]]), checks)
    step = _subgraph(
        inner,
        dict(zip(names, [_NUMBER, _FLAG, _NUMBER, *types[:carried]], strict=True)),
        [results[0] if attrs["turns"] else going, inner.op("Add", turns, inner.size(1)), *results],
        [_FLAG, _NUMBER, *types_of(body.results)],
    )
    turns, *outputs = w.node("Loop", [*limits, w.size(0), *operands[:carried]], w.names(1 + len(types)), {"body": step})
    _define(w, attrs["dims"], types[:carried], outputs)
    if attrs["turns"]:
        w.shared.dims[attrs["turns"]] = (turns, None)
    # After no turn at all, a runtime cannot know the rows' sizes.
    stacks = zip(outputs[carried:], types[carried:], strict=True)
    return [*outputs[:carried], *(w.op("Reshape", x, w.sizes(each.shape), allowzero=1) for x, each in stacks)]


def _size_of(w: Writer, node: Node) -> list[Name]:
    """A negative size is an index out of range."""
    value = w[node.inputs[0]]
    one = w.op("Gather", w.sizes([1]), w.op("Abs", w.op("Min", value, w.size(0))))
    w.shared.dims[node.defines[0]] = (w.op("Mul", value, one), None)
    return []


_CONTROL = {"if": _if, "while": _while, "size_of": _size_of}
