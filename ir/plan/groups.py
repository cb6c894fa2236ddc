"""A group: computations that share one loop nest, and so become one kernel."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from hybrid.ir.base.sizes import Shape, Size, flatten, product, substitute
from hybrid.ir.graph.nodes import Node
from hybrid.ir.kernel import kernels as k
from hybrid.ir.kernel.anchors import ANCHORS, Anchored, anchor_of, loops_over, reduce_at
from hybrid.ir.kernel.expressions import Expr
from hybrid.ir.kernel.indexing import NotLocal, Reader, reshaped_index
from hybrid.ir.kernel.loop_nests import refine


class Job(NamedTuple):
    """Computes `node`. With `starts` it is instead copied to that place in the larger buffer `target`."""

    node: Node
    target: Node
    loads: frozenset[Node]
    cost: int
    starts: Shape | None = None

    @property
    def anchors(self) -> bool:
        return self.starts is None and self.node.op in ANCHORS

    @property
    def controls(self) -> bool:
        return self.starts is None and self.node.kind == "control"

    @property
    def reduces(self) -> bool:
        return self.starts is None and self.node.kind == "reduce"

    def offset(self, index: Shape) -> Size:
        if self.starts is not None:
            index = tuple(
                a + b for a, b in zip(self.starts, (0,) * (len(self.starts) - len(index)) + index, strict=True)
            )
        return flatten(index, self.target.shape)


@dataclass(eq=False)
class Group:
    jobs: list[Job]
    time: int = 0  # groups run in the order of their times
    readers: set[Group] = field(default_factory=set)

    @property
    def is_plain(self) -> bool:
        return not any(job.anchors or job.controls for job in self.jobs)


class Nest(NamedTuple):
    anchor: k.Anchor
    points: list[tuple[Size, Expr]]  # each job's offset in its target, and its value
    reader: Reader


def nest_of(jobs: Sequence[Job], stored: Container[Node]) -> Nest:
    """The jobs as one loop nest. Raises `NotLocal` if one needs what another computes at some other point."""
    reader = Reader(stored)
    nest = _AnchoredNest(reader, jobs[0].node) if jobs[0].anchors else _PlainNest(reader, jobs)
    points = []
    for job in jobs:
        index, value = nest.visit(job)
        points.append((job.offset(index), value))
        if job.starts is None:
            reader.local[job.node] = points[-1]
    return Nest(nest.anchor, points, reader)


def _value(reader: Reader, job: Job, index: Shape) -> Expr:
    return reader.compute(job.node, index) if job.starts is None else reader.read(job.node, index)


class _PlainNest:
    """Loops over a map's result, or over a reduction's operand. Each job runs per element or per row."""

    def __init__(self, reader: Reader, jobs: Sequence[Job]) -> None:
        reduction = next((job.node for job in jobs if job.reduces), None)
        self.reader = reader
        self.shape = reduction.inputs[0].shape if reduction else jobs[0].node.shape
        self.row_shape = reduction.shape if reduction else self.shape
        variables, self.index = loops_over(self.shape, "i")
        axes, self.row_index = loops_over(self.row_shape, "i")
        self.anchor: k.Anchor = k.Loops(axes, tuple(each for each in variables if each not in axes))

    def visit(self, job: Job) -> tuple[Shape, Expr]:
        node = job.node
        if job.reduces:
            assert isinstance(self.anchor, k.Loops)
            source = self._index(node.inputs[0], self.shape, self.index)
            index = tuple(0 if size == 1 else at for size, at in zip(node.shape, source, strict=True))
            same_rows = node.type.numel == product(self.row_shape)
            if not same_rows or flatten(index, node.shape) != flatten(self.row_index, self.row_shape):
                raise NotLocal(node)
            return index, reduce_at(self.reader, node, source, self.anchor.inner)
        per_row = node.type.numel == product(self.row_shape)
        index = self._index(node, *((self.row_shape, self.row_index) if per_row else (self.shape, self.index)))
        return index, _value(self.reader, job, index)

    @staticmethod
    def _index(node: Node, shape: Shape, index: Shape) -> Shape:
        if node.type.numel != product(shape):
            raise NotLocal(node)
        return reshaped_index(index, shape, node.shape)


class _AnchoredNest:
    """The anchor's own loops. Later jobs are its epilogue, and may also reorder what they store."""

    def __init__(self, reader: Reader, node: Node) -> None:
        self.reader, self.node = reader, node
        self.anchored: Anchored = anchor_of(reader, node)
        self.anchor = self.anchored.anchor
        self.positions: dict[Node, Shape | None] = {node: self.anchored.position}

    def visit(self, job: Job) -> tuple[Shape, Expr]:
        if job.node is self.node and job.starts is None:
            return self.anchored.position, self.anchored.value
        index = self._follow(job.node, own=job.starts is None)
        if job.reduces or index is None or not self._stores_in_order(job.offset(index)):
            raise NotLocal(job.node)
        self.positions[job.node] = index
        return index, _value(self.reader, job, index)

    def _follow(self, node: Node, own: bool = False) -> Shape | None:
        """Where the anchor's point lands in a node that has one element for each of the anchor's."""
        if node in self.positions:
            return self.positions[node]
        self.positions[node] = None
        if (own or node not in self.reader.stored) and (node.kind == "pointwise" or node.op in ("reshape", "permute")):
            for operand in node.inputs:
                if operand.type.numel == node.type.numel and (index := self._follow(operand)) is not None:
                    if node.op == "permute":
                        self.positions[node] = tuple(index[axis] for axis in node.attrs["order"])
                    else:
                        self.positions[node] = reshaped_index(index, operand.shape, node.shape)
                    break
        return self.positions[node]

    def _stores_in_order(self, offset: Size) -> bool:
        """A store that would scatter neighbouring columns is better left to a kernel of its own."""
        match self.anchor:
            case k.Routine() if self.node.kind != "contraction":
                return False
            case (
                k.Contraction(column=last)
                | k.Attention(column=last)
                | k.Routine(column=last)
                | k.Loops(axes=(*_, last))
            ):
                return k.extent(last) == 1 or substitute(offset, {last: 1}) - substitute(offset, {last: 0}) == 1
        return not isinstance(self.anchor, k.Scatter)


def build(jobs: Sequence[Job], stored: Container[Node], written: Iterable[Job]) -> tuple[k.Kernel, Reader]:
    """The kernel of a group, which stores the results of the `written` jobs."""
    anchor, points, reader = nest_of(jobs, stored)
    kept = set(written)
    stores = tuple(
        k.Store(reader.slot(job.target), *point) for job, point in zip(jobs, points, strict=True) if job in kept
    )
    targets = {store.slot for store in stores}
    buffers = tuple(
        k.Buffer(node.dtype, node.type.numel, node.op == "constant", slot in targets)
        for (node, _), slot in reader.slots.items()
    )
    return refine(k.Kernel(anchor, stores, buffers)), reader
