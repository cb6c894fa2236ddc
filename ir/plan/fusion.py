"""From a graph of primitives to a plan: each computation joins a kernel that feeds it, if it can."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

from hybrid.ir.base.sizes import OWN_DIM_PREFIX, Shape
from hybrid.ir.base.types import replaced
from hybrid.ir.graph.nodes import Graph, Node
from hybrid.ir.kernel.indexing import NotLocal, is_literal
from hybrid.ir.plan.buffers import without_copies
from hybrid.ir.plan.control import Control, Row, feed_of, stored_operands
from hybrid.ir.plan.groups import Group, Job, build, nest_of
from hybrid.ir.plan.patches import patches, read_before_patching
from hybrid.ir.plan.placement import Placement
from hybrid.ir.plan.steps import Check, Entry, Plan, Step

_MAX_GROUP_OPS = 96
_MAX_GROUP_JOBS = 24


def fuse(graph: Graph, max_buffers: int = 32, share: bool = False) -> Plan:
    """Plans a graph that `lower` has prepared.

    No kernel uses more than `max_buffers` buffers, and only with `share` may one read and write the same buffer.
    """
    tests = (f"{OWN_DIM_PREFIX}?{number}" for number in itertools.count())  # no graph can define these names

    def plan(region: Graph, rows: Sequence[Row]) -> Plan:
        fuser = _Fuser(
            region, rows, max_buffers, "an output" if region is graph else "a result of a branch or of a loop's body"
        )
        schedule: list[Entry] = []
        for group in fuser.in_order():
            if not (first := group.jobs[0]).controls:
                schedule.append(fuser.step(group))
                continue
            node = first.node
            schedule += Control(node, fuser.feeds.get(node), fuser.picked[node], plan, share).entries(next(tests))
            if conditions := region.conditions_after.get(node):
                schedule.append(Check(conditions))
        kept = {*region.parameters, *fuser.outputs}
        return Plan(region.parameters, fuser.outputs, without_copies(schedule, kept), region.conditions_after[None])

    return plan(graph, ())


class _Fuser:
    def __init__(self, graph: Graph, rows: Sequence[Row], max_buffers: int, role: str) -> None:
        """Computes the graph's results, whose `role` is the reason to store them, and writes the rows."""
        self.max_buffers, self.role = max_buffers, role
        self.picked: defaultdict[Node, dict[int, Node]] = defaultdict(dict)  # the results that are read
        self.feeds: dict[Node, Node] = {}
        nodes: list[Node] = []
        stored = set(graph.results)
        for node in graph.nodes:
            if node.op == "result":
                self.picked[node.inputs[0]][node.attrs["index"]] = node
            elif node.kind == "control":
                stored.update(stored_operands(node))
                if feed := feed_of(node):
                    self.feeds[node] = feed
                    nodes.append(feed)
            nodes.append(node)
        self.patches = patches([graph.results[state.output] for state in graph.states])
        stored.update(self.feeds.values(), self.patches, read_before_patching(self.patches, nodes))
        self.placement = Placement(nodes, stored, max_buffers)
        self.positions = {node: position for position, node in enumerate(nodes)}
        jobs = [job for node in nodes if node in self.placement.roots for job in self._jobs_of(node)]
        outputs: dict[Node, None] = {}
        for node in graph.results:
            output = node
            if node.op in ("input", "constant") or node in outputs or (node.inputs and node.inputs[0].op == "host"):
                output = Node("output", (), {}, node.type, node.origin)
                jobs.append(self._copy(node, output, (0,) * len(node.shape)))
            outputs[output] = None
        jobs += [self._copy(value, stack, (position, *(0,) * len(value.shape))) for value, stack, position in rows]
        self.outputs, self.stacks = tuple(outputs), {row.stack for row in rows}
        self.replaced = {self.outputs[state.output]: graph.parameters[state.input] for state in graph.states}
        self.is_output = outputs.__contains__
        self.barrier = -1  # when a dimension was last defined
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
        elif node in self.patches:
            yield self._copy(node.inputs[0], node, origin)
            patch = self._copy(node.inputs[1], node, node.attrs["starts"])
            yield patch._replace(loads=patch.loads | {node})
        elif node.kind == "control":
            read = (*stored_operands(node), *filter(None, [self.feeds.get(node)]))
            yield Job(node, node, frozenset(read), 1)
        else:
            yield Job(node, node, *self.placement.loads_of(node))

    def _assign(self, job: Job) -> None:
        sources = self._sources([job])
        home = next((group for group in sources if self._try_join(group, job, sources)), None)
        if home is None:
            home = Group([job], next(self.clock))
            self.groups[home] = None
        else:
            home = self._tried_merging_back(home)
        for node in job.loads:
            if home not in self.writers.get(node, (home,)):
                joined = f"its reader joined the {home.jobs[0].node.label} that gives its other operand"
                self.refusals.setdefault(node, joined)
        for target in self.picked[job.node].values() if job.controls else [job.target]:
            self.writers[target][home] = None
        if job.controls and job.node.defines:
            self.barrier = home.time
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

    def _tried_merging_back(self, group: Group) -> Group:
        """A reduction that nothing reads yet moves into the last one that feeds it, as a loss's gradient can."""
        sources = [each for each in self._sources(group.jobs) if each is not group]
        pair = (*sources[:1], group)
        if group.readers or not sources or not all(x.is_plain and any(job.reduces for job in x.jobs) for x in pair):
            return group
        merged = [*sources[0].jobs, *group.jobs]
        if sources[0].time < self.barrier or self._refusal(sources[0], merged, sources) is not None:
            return group
        self._merge(sources[0], group, merged)
        return sources[0]

    def _try_absorb(self, group: Group, other: Group) -> None:
        """Takes in a map or reduction that feeds the group's newest job, and nothing else so far."""
        merged = [*group.jobs[:-1], *other.jobs, group.jobs[-1]]
        if not merged[0].anchors and self._refusal(group, merged, [group]) is None:
            self._merge(group, other, merged)

    def _merge(self, group: Group, other: Group, jobs: list[Job]) -> None:
        group.jobs = jobs
        del self.groups[other]
        for job in other.jobs:
            self.writers[job.target].pop(other, None)
            self.writers[job.target][group] = None
        for source in self._sources(other.jobs):
            source.readers.discard(other)
            if source is not group:
                source.readers.add(group)

    def _refusal(self, group: Group, jobs: Sequence[Job], sources: Sequence[Group]) -> str | None:
        """Why `jobs`, the group's own and new ones, cannot be one kernel."""
        reader = jobs[-1].node
        if jobs[-1].anchors or jobs[-1].controls:
            return f"its reader ({reader.label}) needs all of it first, and so starts a kernel of its own"
        if jobs[0].controls or (jobs[0].anchors and jobs[0].node.op == "scatter"):
            return f"the {jobs[0].node.op} that gives it takes several steps"
        if group.readers and group.time < self.barrier:
            return f"its reader ({reader.label}) comes after a size that is read from data"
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
            nest_of(jobs, self.placement)
        except NotLocal:
            return f"its reader ({reader.label}) {_loop_mismatch(jobs[0], jobs[-1])}"
        return None

    def _written(self, jobs: Sequence[Job]) -> list[Job]:
        return [
            job
            for job in jobs
            if job.starts is not None or self.is_output(job.target) or not self.consumers[job.target].issubset(jobs)
        ]

    def in_order(self) -> list[Group]:
        """An update that no kernel reads runs as soon as the old value may go, while its operands are in the cache."""
        places: dict[Group, tuple[int, int]] = {}
        last_read: dict[Node, int] = {}
        last_control = -1
        for group in sorted(self.groups, key=lambda group: group.time):
            after, old = group.time, [self.replaced[job.target] for job in group.jobs if job.target in self.replaced]
            if group.jobs[0].controls:
                last_control = after
            elif old and not group.readers:
                sources = (places[each][0] for each in self._sources(group.jobs) if each is not group)
                after = max(last_control, *sources, *(last_read.get(each, -1) for each in old))
            places[group] = after, group.time
            for node in (node for job in group.jobs for node in job.loads):
                last_read[node] = max(last_read.get(node, -1), after)
        return sorted(places, key=places.__getitem__)

    def step(self, group: Group) -> Step:
        """The launch of a group that is no control flow."""
        first = group.jobs[0]
        # A scatter is its own consumer, and works in place.
        written = group.jobs if first.anchors and first.node.op == "scatter" else self._written(group.jobs)
        kernel, reader = build(group.jobs, self.placement, written)
        nodes = tuple(sorted(reader.computed, key=self.positions.__getitem__))
        return Step(
            kernel, tuple(node for node, _ in reader.slots), nodes, {x.target: self._reason(x) for x in written}
        )

    def _reason(self, job: Job) -> str:
        if self.is_output(job.target):
            return f"it is {self.role}"
        if job.target in self.stacks:
            return "a loop stacks it"
        return self.refusals.get(job.target, "it is put together from parts")


def _loop_mismatch(first: Job, reader: Job) -> str:
    """How a reader fails to fit the loops of the kernel that `first` began."""
    if reader.reduces and first.anchors:
        return f"reduces over many elements, but the {first.node.label} finishes them a few at a time"
    if reader.reduces:
        return "reduces over other elements than one pass of its kernel's loops covers"
    if reader.node.type.numel != first.node.type.numel:
        return "has another number of elements, so the two cannot share their loops"
    return "visits its elements in another order"
