"""A node as a function from an index to an expression: views become arithmetic on the index."""

from __future__ import annotations

from collections.abc import Callable, Container
from itertools import pairwise

from hybrid.ir.base.dtypes import int64
from hybrid.ir.base.sizes import Shape, Size, flatten, nonnegative, unflatten
from hybrid.ir.base.types import inverse_order, replaced
from hybrid.ir.graph.nodes import Node
from hybrid.ir.kernel import expressions as ex
from hybrid.ir.kernel.expressions import Expr, Guard
from hybrid.ir.kernel.unpacking import unpacked


class NotLocal(Exception):
    """A value that the kernel itself computes is needed at some other point of its loops."""


def broadcast_index(operand: Shape, index: Shape) -> Shape:
    return tuple(0 if size == 1 else at for size, at in zip(operand, index[len(index) - len(operand) :], strict=True))


def is_literal(node: Node) -> bool:
    return node.op == "constant" and node.type.numel == 1


class Reader:
    """Builds the expressions of one kernel. Nodes in `stored` are loaded, and all others computed in place."""

    def __init__(self, stored: Container[Node]) -> None:
        self.stored = stored
        self.slots: dict[tuple[Node, str], int] = {}
        self.role = ""  # constants that are read in different roles get different slots
        self.local: dict[Node, tuple[Size, Expr]] = {}  # what this kernel computes: its offset and value
        self.computed: dict[Node, None] = {}
        self.on_matmul: Callable[[Node, Shape], Expr] | None = None
        self._read: dict[tuple[Node, Shape, Guard, str], Expr] = {}

    def slot(self, buffer: Node) -> int:
        return self.slots.setdefault((buffer, self.role if buffer.op == "constant" else ""), len(self.slots))

    def read(self, node: Node, index: Shape, guard: Guard = ()) -> Expr:
        """The node's element at `index`, which is inside its shape wherever the guard holds."""
        key = (node, index, guard, self.role)
        if key not in self._read:
            if is_literal(node):
                value = ex.const(node.attrs["value"].item(), node.dtype)
            elif 0 in node.shape:  # only a loop without turns, or a failing guard, gets here
                value = ex.const(0, node.dtype)
            elif node in self.local:
                offset, value = self.local[node]
                if flatten(index, node.shape) != offset:
                    raise NotLocal(node)
            elif node in self.stored:
                value = Expr("load", node.dtype, (), (flatten(index, node.shape), *guard), self.slot(node))
            else:
                value = self.compute(node, index, guard)
            self._read[key] = value
        return self._read[key]

    def compute(self, node: Node, index: Shape, guard: Guard = ()) -> Expr:
        """Like `read`, but from the node's operands even if it is stored."""
        self.computed[node] = None
        attrs = node.attrs
        if node.kind == "view":
            return self.read(node.inputs[0], _source_index(node, index), guard)
        match node.op:
            case "size":
                return ex.index(attrs["value"])
            case "iota":
                return ex.index(index[0])
            case "matmul" if self.on_matmul:
                return self.on_matmul(node, index)
            case "place":
                return self._place(node, index, guard)
            case "concat":
                return self._concat(node, index, guard)
            case "unpack":
                *outer, row, element = index
                return unpacked(lambda word: self.read(node.inputs[0], (*outer, word, row), guard), element, **attrs)
            case "take":
                source, picks = node.inputs
                axis, end = attrs["axis"], attrs["axis"] + len(picks.shape)
                position = self.position(picks, index[axis:end], source.shape[axis], guard)
                value = self.read(source, (*index[:axis], position, *index[end:]), (*guard, position))
                if value.op == "const":  # the value needs no position, but the index must still be checked
                    return Expr("where", node.dtype, [ex.inside((position,)), value, value])
                return value
        args = [self.read(operand, broadcast_index(operand.shape, index), guard) for operand in node.inputs]
        if node.op == "copy":
            return args[0]
        if node.op in ("add", "sub", "lt", "le") and (simpler := _on_positions(node.op, *args)):
            return simpler
        sizes = (attrs["limit"], *guard) if node.op == "bounded" else ()
        return Expr(node.op, node.dtype, args, sizes, "flush" if attrs.get("flush") else None)

    def position(self, picks: Node, index: Shape, limit: Size, guard: Guard = ()) -> Size:
        """An index that comes from a tensor: checked against `limit`, and negative if it fails."""
        return ex.looked_up(Expr("bounded", int64, [self.read(picks, index, guard)], (limit, *guard)))

    def _either(self, region: Guard, part: Node, index: Shape, guard: Guard, otherwise: Callable[[], Expr]) -> Expr:
        region = ex.unproved(region)
        if any(nonnegative(-size - 1) for size in region):
            return otherwise()
        value = self.read(part, index, (*guard, *region))
        return Expr("where", part.dtype, [ex.inside(region), value, otherwise()]) if region else value

    def _place(self, node: Node, index: Shape, guard: Guard) -> Expr:
        base, part = node.inputs
        region: list[Size] = []
        inner: list[Size] = []
        for at, start, step, count in zip(index, node.attrs["starts"], node.attrs["steps"], part.shape, strict=True):
            distance = at - start if step > 0 else start - at
            inner.append(distance // abs(step))
            region += [distance, count - 1 - inner[-1], -(distance % abs(step))]
        return self._either(tuple(region), part, tuple(inner), guard, lambda: self.read(base, index, guard))

    def _concat(self, node: Node, index: Shape, guard: Guard, first: int = 0) -> Expr:
        axis, part = node.attrs["axis"], node.inputs[first]
        if first == len(node.inputs) - 1:
            return self.read(part, index, guard)
        beyond = index[axis] - part.shape[axis]

        def rest() -> Expr:
            return self._concat(node, replaced(index, axis, beyond), (*guard, *ex.unproved([beyond])), first + 1)

        return self._either((-beyond - 1,), part, index, guard, rest)


def _on_positions(op: str, a: Expr, b: Expr) -> Expr | None:
    """Sums and comparisons of positions stay sizes, so that a schedule can see a causal mask for what it is."""
    small = [x for x in (a, b) if x.op == "index" or (x.op == "const" and x.dtype is int64 and abs(x.tag) < 1 << 32)]
    if len(small) < 2:
        return None
    left, right = (x.sizes[0] if x.op == "index" else x.tag for x in small)
    if op in ("add", "sub"):
        return ex.index(left + right if op == "add" else left - right)
    return ex.inside((right - left - (op == "lt"),))


def _source_index(view: Node, index: Shape) -> Shape:
    attrs, source = view.attrs, view.inputs[0].shape
    match view.op:
        case "reshape":
            return reshaped_index(index, view.shape, source)
        case "permute":
            return tuple(index[axis] for axis in inverse_order(attrs["order"]))
        case "broadcast":
            return broadcast_index(source, index)
        case "slice":
            return tuple(s + at * step for at, s, step in zip(index, attrs["starts"], attrs["steps"], strict=True))
    axis = attrs["axis"]
    return (*index[:axis], index[axis] * attrs["stride"] + index[axis + 1] * attrs["dilation"], *index[axis + 2 :])


def matching_runs(a: Shape, b: Shape) -> list[tuple[range, range]]:
    """Splits the axes of two shapes of one element count into the shortest runs with equal counts."""
    ends: dict[Size, int] = {}
    count: Size = 1
    for axis, size in enumerate(b):
        count *= size
        ends[count] = axis + 1
    cuts, count = [(0, 0)], 1
    for axis, size in enumerate(a):
        count *= size
        if count != 0 and cuts[-1][1] < ends.get(count, 0) < len(b) and axis + 1 < len(a):
            cuts.append((axis + 1, ends[count]))
    cuts.append((len(a), len(b)))
    return [(range(i, k), range(j, m)) for (i, j), (k, m) in pairwise(cuts)]


def reshaped_index(index: Shape, shape: Shape, new_shape: Shape) -> Shape:
    """The same element's index in another shape. Going run by run keeps unrelated axes out of each other's way."""
    result: list[Size] = []
    for old, new in matching_runs(shape, new_shape):
        offset = flatten(index[old.start : old.stop], shape[old.start : old.stop])
        result += unflatten(offset, new_shape[new.start : new.stop])
    return tuple(result)
