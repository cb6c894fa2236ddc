"""The entries of a plan for a branch, a loop, a size from data or a call of Python."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias, cast

from hybrid.ir.base.dtypes import int64
from hybrid.ir.base.sizes import Size, dim
from hybrid.ir.base.types import Condition, Several, TensorType
from hybrid.ir.graph.nodes import Graph, Lineage, Node, Region, State, ancestors
from hybrid.ir.ops.control import SIZE_LIMIT, Binding, binding, holds_in_all_turns, types_of
from hybrid.ir.plan.buffers import copy_step, renamed, without_copies, write_back
from hybrid.ir.plan.steps import Assign, Branch, Check, Entry, HostCall, Loop, Plan, ReadSize, Schedule


class Row(NamedTuple):
    """A value that goes into a stack, at a position along its first axis."""

    value: Node
    stack: Node
    position: Size


Planner: TypeAlias = Callable[[Graph, Sequence[Row]], Plan]


def feed_of(node: Node) -> Node | None:
    """A new node for the temporary from which the plan reads what the operation goes by."""
    if node.op == "size_of":
        return _added(node, "bounded", node.inputs[0], limit=SIZE_LIMIT)
    if node.op == "host":
        return _added(node, "copy", node.inputs[0])
    return _flag(node, node.inputs[0]) if node.op == "if" or node.attrs["turns"] else None


def _flag(owner: Node, test: Node) -> Node:
    return _added(owner, "cast", test, dtype=int64)


def _added(owner: Node, op: str, operand: Node, **attrs: Any) -> Node:
    result = TensorType(attrs.get("dtype", operand.dtype), operand.shape)
    return Node(op, (operand,), attrs, result, owner.origin, Lineage(owner.sources, None, ()))


def stored_operands(node: Node) -> tuple[Node, ...]:
    """The operands that must be in memory. The others are read through the feed."""
    return tuple(operand for region in node.regions for operand in region.operands)


class Control:
    """Plans one node. `picked` has those of its results that something reads, by position."""

    def __init__(self, node: Node, feed: Node | None, picked: Mapping[int, Node], plan: Planner, share: bool) -> None:
        self.node, self.feed, self.picked, self.plan, self.share = node, cast(Node, feed), picked, plan, share
        self.types = cast(Several, node.type).parts
        self.buffers = [
            picked.get(index) or Node("result", (node,), {"index": index}, each, node.origin, node.lineage)
            for index, each in enumerate(self.types)
        ]

    def entries(self, test: str) -> list[Entry]:
        """`test` is a new name, for the dimension that says which way to go."""
        node = self.node
        if node.op == "size_of":
            return [ReadSize(node.defines[0], self.feed)]
        if node.op == "host":
            return [HostCall(node.attrs["function"], self.feed, self.buffers[0])]
        if node.op == "if":
            return [ReadSize(test, self.feed), Branch(dim(test), *map(self._branch, node.regions))]
        return self._loop(test)

    def _bind(self, bound: Binding) -> list[Entry]:
        conditions = {each: f"{text} (at {self.node.origin})" for each, text in bound.conditions.items()}
        return [*_checked(conditions), *([Assign(bound.sizes)] if bound.sizes else [])]

    def _branch(self, region: Region) -> Schedule:
        graph = region.graph
        leaving = binding(self.types, types_of(graph.results), self.node.attrs["dims"])
        plan = self.plan(_giving(graph, [graph.results[index] for index in self.picked]), ())
        schedule = [
            *self._bind(binding(types_of(graph.parameters), types_of(region.operands))),
            *_checked(plan.conditions),
            *renamed(plan.schedule, dict(zip(plan.inputs, region.operands, strict=True))),
            *self._bind(leaving),
            *map(copy_step, plan.outputs, self.picked.values()),
        ]
        return without_copies(schedule, region.operands)

    def _loop(self, test: str) -> list[Entry]:
        """The carried values live in the results' buffers, and each turn writes its rows into the stacks."""
        node, attrs = self.node, self.node.attrs
        body, carried, turns, turn = attrs["body"], attrs["carried"], attrs["turns"], dim(attrs["counter"])
        homes, captured = self.buffers[:carried], node.inputs[carried:]
        leaving = binding(self.types[:carried], types_of(body.results[:carried]), attrs["dims"])
        rows = [Row(body.results[index], stack, turn) for index, stack in self.picked.items() if index >= carried]
        flags = [_flag(node, body.results[0])] if turns else []
        graph = _giving(body, [*body.results[:carried], *flags], [row.value for row in rows])
        # A value whose sizes change gets its room from the dimensions, so it can move only once those are set.
        steady = [index for index in range(carried) if body.results[index].type == self.types[index]]
        resized = [index for index in range(carried) if index not in steady]
        plan = self.plan(replace(graph, states=tuple(State(index, index) for index in steady)), rows)
        moves = [copy_step(plan.outputs[index], homes[index]) for index in resized]
        reads = [ReadSize(test, plan.outputs[-1])] if turns else []
        plan = write_back(plan, {index: index for index in steady}, self.share, atomic=False)
        turning = attrs["counter"], attrs["count"]
        each_turn = (
            *([Assign({turns: turn + 1})] if turns else []),
            *_checked({each: text for each, text in plan.conditions.items() if not holds_in_all_turns(each, *turning)}),
            *renamed(plan.schedule, dict(zip(plan.inputs, (*homes, *captured), strict=True))),
            *self._bind(leaving),
            *moves,
            *reads,
        )
        first_test: list[Entry] = [Assign({turns: 0}), ReadSize(test, self.feed)] if turns else []
        return [
            *self._bind(binding(types_of(body.parameters), types_of(node.inputs), attrs["dims"])),
            *map(copy_step, node.inputs, homes),
            *first_test,
            Loop(attrs["counter"], attrs["count"], each_turn, dim(test) if turns else 1),
        ]


def _checked(conditions: Mapping[Condition, str]) -> list[Entry]:
    return [Check(conditions)] if conditions else []


def _giving(graph: Graph, results: Sequence[Node], also: Sequence[Node] = ()) -> Graph:
    """The region with other results, and only the nodes that those, `also` or a dimension needs."""
    needed = dict.fromkeys(ancestors([*results, *also, *graph.defined.values()]))
    nodes = dict.fromkeys([*graph.parameters, *(node for node in graph.nodes if node in needed), *needed])
    return replace(graph, results=tuple(results), output_names=tuple(map(str, range(len(results)))), nodes=tuple(nodes))
