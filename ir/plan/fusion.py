"""From a graph of primitives to a plan: each computation joins a kernel that feeds it, if it can."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from hybrid.ir.base.sizes import Shape, Size, dim
from hybrid.ir.base.types import TensorType, replaced
from hybrid.ir.graph.nodes import Graph, Node
from hybrid.ir.kernel.indexing import NotLocal, is_literal
from hybrid.ir.plan.groups import Group, Job, build, lower
from hybrid.ir.plan.placement import Placement
from hybrid.ir.plan.steps import Loop, Plan, Step

_MAX_GROUP_OPS = 96
_MAX_GROUP_JOBS = 24


def fuse(graph: Graph, max_buffers: int = 32) -> Plan:
    """Plans a graph that `rewrites.lower` has prepared. No kernel uses more than `max_buffers` buffers."""
    outputs: list[Node] = []
    copies = []
    seen: set[Node] = set()
    for node in graph.results:
        borrowed = node.op in ("input", "constant", "recur") or node in seen
        outputs.append(Node("output", (), {}, node.type, node.origin) if borrowed else node)
        copies += [(node, outputs[-1], (0,) * len(node.shape))] * borrowed
        seen.add(node)
    fuser = _Fuser(graph.nodes, graph.parameters, outputs, copies, max_buffers)
    return Plan(graph.parameters, tuple(outputs), fuser.schedule(), graph.conditions)


class _Fuser:
    def __init__(
        self,
        nodes: Sequence[Node],
        given: Collection[Node],
        outputs: Sequence[Node],
        copies: Sequence[tuple[Node, Node, Shape]],
        max_buffers: int,
        histories: dict[Node, Node] | None = None,
    ) -> None:
        """Computes the outputs, then each of `copies`: a node, the buffer that it goes into, and where."""
        self.placement = Placement(nodes, given, [node for node in outputs if node.op != "output"], max_buffers)
        self.outputs, self.max_buffers = set(outputs), max_buffers
        self.positions = {node: position for position, node in enumerate(nodes)}
        self.histories = {} if histories is None else histories  # the buffer that holds each loop's states
        jobs = [job for node in nodes if node in self.placement.roots for job in self._jobs_of(node)]
        jobs += [self._copy(*each) for each in copies]
        self.consumers: defaultdict[Node, set[Job]] = defaultdict(set)
        for job in jobs:
            for node in job.loads:
                self.consumers[node].add(job)
        self.groups: dict[Group, None] = {}
        self.writers: defaultdict[Node, dict[Group, None]] = defaultdict(dict)
        self.refusals: dict[Node, str] = {}
        self.clock = itertools.count()
        for job in jobs:
            self._assign(job)

    def _copy(self, node: Node, target: Node, starts: Shape) -> Job:
        if node in self.placement:
            return Job(node, target, frozenset(() if is_literal(node) else [node]), 1, starts)
        return Job(node, target, *self.placement.loads_of(node), starts)

    def _jobs_of(self, node: Node) -> Iterator[Job]:
        origin: Shape = (0,) * len(node.shape)
        if node.op == "concat":  # each part is written straight into its place, if it can by the kernel that makes it
            axis, start = node.attrs["axis"], origin[0]
            for part in node.inputs:
                yield self._copy(part, node, replaced(origin, axis, start))
                start += part.shape[axis]
        elif node.op == "scatter":
            yield self._copy(node.inputs[0], node, origin)
            loads = frozenset([node]).union(*(self._copy(each, node, origin).loads for each in node.inputs[1:]))
            yield Job(node, node, loads, 1)
        elif node.op == "recur":
            # The first state goes after all the others, so that the buffer starts with the node's own elements.
            steps = node.shape[0]
            states = TensorType(node.dtype, (steps + 1, *node.shape[1:]))
            history = Node("history", (), {}, states, node.origin, node.lineage)
            self.histories[node] = history
            yield self._copy(node.inputs[0], node, replaced(origin, 0, steps))
            yield Job(node, node, frozenset([node, *(each for each in node.inputs[1:] if not is_literal(each))]), 1)
        else:
            yield Job(node, node, *self.placement.loads_of(node))

    def _assign(self, job: Job) -> None:
        sources = self._sources([job])
        home = next((group for group in sources if self._try_join(group, job, sources)), None)
        if home is None:
            home = Group([job], next(self.clock))
            self.groups[home] = None
        for node in job.loads:
            if home not in self.writers.get(node, (home,)):
                joined = f"its reader joined the {home.jobs[0].node.label} that gives its other operand"
                self.refusals.setdefault(node, joined)
        self.writers[job.target][home] = None
        for source in self._sources([job]):
            if source is not home:
                source.readers.add(home)
        for node in job.loads - {job.target}:
            # A group that is read keeps its time, so later readers of many parts need only wait for the last.
            if len(parts := self.writers.get(node, ())) > 1 and home not in parts:
                self.writers[node] = {max(parts, key=lambda group: group.time): None}

    def _sources(self, jobs: Sequence[Job]) -> list[Group]:
        """The groups that write what the jobs load, latest first."""
        found = {group for job in jobs for node in job.loads for group in self.writers.get(node, ())}
        return sorted(found, key=lambda group: -group.time)

    def _try_join(self, group: Group, job: Job, sources: Sequence[Group]) -> bool:
        refusal = self._refusal(group, [*group.jobs, job], sources)
        if refusal is not None:
            self.refusals.update({node: refusal for node in job.loads if group in self.writers.get(node, ())})
            return False
        group.jobs.append(job)
        if not group.readers:
            group.time = next(self.clock)
            for other in sources:
                if other is not group and other.is_plain and not other.readers:
                    self._try_absorb(group, other)
        return True

    def _try_absorb(self, group: Group, other: Group) -> None:
        """Takes in a map or reduction that feeds the group's newest job, and nothing else so far."""
        merged = [*group.jobs[:-1], *other.jobs, group.jobs[-1]]
        if merged[0].anchors or self._refusal(group, merged, [group]) is not None:
            return
        group.jobs = merged
        del self.groups[other]
        for job in other.jobs:
            del self.writers[job.target][other]
            self.writers[job.target][group] = None
        for source in self._sources(other.jobs):
            source.readers.discard(other)
            if source is not group:
                source.readers.add(group)

    def _refusal(self, group: Group, jobs: Sequence[Job], sources: Sequence[Group]) -> str | None:
        """Why `jobs`, the group's own and new ones, cannot be one kernel."""
        reader = jobs[-1].node
        if jobs[-1].anchors or (reader.op == "recur" and jobs[-1].starts is None):
            return f"its reader ({reader.label}) needs all of it first, and so starts a kernel of its own"
        if jobs[0].starts is None and jobs[0].node.op in ("recur", "scatter"):
            return f"a {jobs[0].node.op} writes it in several steps"
        if group.readers and group is not sources[0]:
            return f"its reader ({reader.label}) also needs the result of a later kernel"
        local = {job.node for job in jobs if job.starts is None}
        loads = frozenset().union(*(job.loads for job in jobs)) - local
        if any(job.target in loads and job.target not in self.placement.given for job in jobs):
            return f"its reader ({reader.label}) needs a tensor that is put together from parts"
        if len(jobs) > _MAX_GROUP_JOBS or sum(job.cost for job in jobs) > _MAX_GROUP_OPS:
            return f"with its reader ({reader.label}), its kernel would have too many operations"
        # A constant that is also an anchor's operand takes a second slot.
        twice = jobs[0].anchors and any(n.op == "constant" for job in jobs[1:] for n in job.loads & jobs[0].loads)
        if len(loads) + len(self._written(jobs)) + twice > self.max_buffers:
            return f"with its reader ({reader.label}), its kernel would use more than {self.max_buffers} buffers"
        try:
            lower(self._retargeted(jobs), self.placement)
        except NotLocal:
            return f"its reader ({reader.label}) {_loop_mismatch(jobs[0], jobs[-1])}"
        return None

    def _written(self, jobs: Sequence[Job]) -> list[Job]:
        return [
            job
            for job in jobs
            if job.starts is not None or job.target in self.outputs or not self.consumers[job.target].issubset(jobs)
        ]

    def _retargeted(self, jobs: Sequence[Job]) -> list[Job]:
        return [job._replace(target=self.histories.get(job.target, job.target)) for job in jobs]

    def schedule(self) -> tuple[Step | Loop, ...]:
        steps: list[Step | Loop] = []
        for group in sorted(self.groups, key=lambda group: group.time):
            first = group.jobs[0]
            if first.node.op == "recur" and first.starts is None:
                steps.append(self._loop(first.node))
                continue
            # A scatter is its own consumer, and works in place.
            written = group.jobs if first.anchors and first.node.op == "scatter" else self._written(group.jobs)
            kernel, reader = build(self._retargeted(group.jobs), self.placement, self._retargeted(written))
            buffers = tuple(self.histories.get(node, node) for node, _ in reader.slots)
            reasons = {job.target: self._reason(job) for job in written}
            nodes = tuple(sorted(reader.computed, key=self.positions.__getitem__))
            steps.append(Step(kernel, buffers, nodes, reasons))
        return tuple(steps)

    def _reason(self, job: Job) -> str:
        if job.target in self.outputs:
            return "it is an output"
        if job.target.op == "history":
            return "it is the state of a loop, which the next turn reads"
        return self.refusals.get(job.target, "it is put together from parts")

    def _loop(self, node: Node) -> Loop:
        """Each turn reads the state before it from the history, and adds its own."""
        body, history, steps = node.attrs["body"], self.histories[node], node.shape[0]
        counter = f"#turn{len(self.histories)}_{next(self.clock)}"
        turn = dim(counter)
        state, item = _entry(history, (turn + steps) % (steps + 1)), _entry(node.inputs[1], turn)
        copies = dict(zip(body.parameters, (state[-1], item[-1], *node.inputs[2:]), strict=True))
        for each in body.nodes[len(copies) :]:
            copies[each] = replace(each, inputs=tuple(copies[x] for x in each.inputs))
        nodes = [*state, *item, *(copies[each] for each in body.nodes[len(body.parameters) :])]
        result = (copies[body.results[0]], history, replaced((0,) * len(node.shape), 0, turn))
        inner = _Fuser(nodes, [history, *node.inputs[1:]], [], [result], self.max_buffers, self.histories)
        return Loop(counter, steps, inner.schedule())


def _loop_mismatch(first: Job, reader: Job) -> str:
    """How a reader fails to fit the loops of the kernel that `first` began."""
    if reader.reduces and first.anchors:
        return f"reduces over many elements, but the {first.node.label} finishes them a few at a time"
    if reader.reduces:
        return "reduces over other elements than one pass of its kernel's loops covers"
    if reader.node.type.numel != first.node.type.numel:
        return "has another number of elements, so the two cannot share their loops"
    return "visits its elements in another order"


def _entry(sequence: Node, position: Size) -> list[Node]:
    """The two views that pick one entry along the first axis."""
    shape, rank = sequence.shape[1:], len(sequence.shape)
    attrs = {"starts": replaced((0,) * rank, 0, position), "steps": (1,) * rank, "shape": (1, *shape)}
    picked = Node("slice", (sequence,), attrs, TensorType(sequence.dtype, (1, *shape)))
    return [picked, Node("reshape", (picked,), {"shape": shape}, TensorType(sequence.dtype, shape))]
