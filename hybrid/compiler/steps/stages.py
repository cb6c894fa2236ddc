"""A step that calls Python in its middle, as for an all-reduce: a program before each call, and a last one."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from hybrid.ir.base.dtypes import Array
from hybrid.ir.base.errors import UnsupportedError
from hybrid.ir.graph.builder import Builder
from hybrid.ir.graph.nodes import Graph, Node, ancestors
from hybrid.ir.plan.steps import Plan, Step
from hybrid.runtime.base.backend import Executable, Options
from hybrid.runtime.base.profile import Profile
from hybrid.runtime.pipeline import compile_graph


class HostCall(NamedTuple):
    function: Callable[[Array], Array]
    operand: Node
    result: Node  # an input of the graph, whose value the function gives


class _Stage(NamedTuple):
    program: Executable
    takes: list[Node]
    gives: list[Node]


class Staged(Executable):
    """Only the last stage updates state, so every stage sees the old weights, and a failed call leaves them alone."""

    def __init__(self, graph: Graph, calls: Sequence[HostCall], options: Options) -> None:
        if options.device != "cpu":
            raise UnsupportedError("a compiled step on the GPU cannot exchange tensors; do that between two steps")
        self._graph, self._calls = graph, calls
        targets = [*([call.operand] for call in calls), list(graph.results)]
        needs = _handed_over(targets)
        self._stages = []
        for number, results in enumerate(targets):
            takes = [*graph.parameters, *(node for node, _ in needs[number])]
            later = (node for each in needs for node, maker in each if maker == number)
            gives = results if number == len(calls) else list(dict.fromkeys([*results, *later]))
            part = replace(_part(takes, gives), states=graph.states if number == len(calls) else ())
            program = compile_graph(part, options)
            self._stages.append(_Stage(program, takes, gives))
        plans = [stage.program.plan for stage in self._stages]
        self.options = program.options
        self.plan = Plan(graph.parameters, plans[-1].outputs, tuple(step for each in plans for step in each.schedule))

    def _walk(self, inputs: Sequence[Any]) -> Iterator[tuple[Executable, list[Any]]]:
        """Each stage's program and inputs. It runs all but the last, and the calls between them."""
        values = dict(zip(self._graph.parameters, inputs, strict=True))
        for stage, call in zip(self._stages, [*self._calls, None], strict=True):
            given = [values[node] for node in stage.takes]
            yield stage.program, given
            if call:
                values.update(zip(stage.gives, stage.program.run(given), strict=True))
                values[call.result] = call.function(values[call.operand])

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        *_, (last, given) = self._walk(inputs)
        return last.run(given)

    def profile(self, inputs: Sequence[Any]) -> Profile:
        profiles = [program.profile(given) for program, given in self._walk(inputs)]
        return replace(profiles[0], kernels=tuple(kernel for each in profiles for kernel in each.kernels))

    def accept(self, port: Any, value: Any) -> Any:
        return self._stages[0].program.accept(port, value)

    def code(self, step: Step) -> dict[str, list[str]]:
        return next(x.program for x in self._stages if step in x.program.plan.steps).code(step)

    def memory(self, dims: Any) -> Any:
        return self._stages[-1].program.memory(dims)

    def run_plan(self, plan: Plan, inputs: Any, dims: Any) -> Any:
        raise UnsupportedError("a step that exchanges tensors cannot be rerun")

    def source(self, language: str, steps: Sequence[Step]) -> str:
        own = ((x.program, [step for step in x.program.plan.steps if step in steps]) for x in self._stages)
        return "\n".join(program.source(language, chosen) for program, chosen in own if chosen)


def _handed_over(targets: Sequence[Sequence[Node]]) -> list[list[tuple[Node, int]]]:
    """For each stage, the values that it needs from earlier ones, and from which. Views cost less to make again."""
    makers: dict[Node, int] = {}
    needs = []
    for number, results in enumerate(targets):
        nodes = ancestors(results, stop=makers.__contains__)
        needs.append([(node, makers[node]) for node in nodes if node in makers])
        makers = dict.fromkeys((node for node in nodes if node.kind not in ("source", "view")), number) | makers
    return needs


def _part(takes: Sequence[Node], gives: Sequence[Node]) -> Graph:
    with Builder().active() as builder:
        copies = {node: builder.parameter(f"value{number}", node.type) for number, node in enumerate(takes)}
        for node in ancestors(gives, stop=set(takes).__contains__):
            if node not in copies:
                builder.origin = node.origin
                copies[node] = builder.add(node.op, tuple(copies[x] for x in node.inputs), node.attrs, node.type)
    return builder.finish([copies[node] for node in gives])
