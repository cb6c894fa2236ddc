"""The loops of a kernel, as the operation that anchors it needs them."""

from __future__ import annotations

from typing import NamedTuple

from hybrid.ir.base.dtypes import float32, uint8
from hybrid.ir.base.sizes import Atom, Shape, Size, of_atom, product, stride_of, unflatten, var
from hybrid.ir.base.types import replaced
from hybrid.ir.graph.nodes import Node
from hybrid.ir.kernel import expressions as ex
from hybrid.ir.kernel import kernels as k
from hybrid.ir.kernel.expressions import Expr, Guard
from hybrid.ir.kernel.indexing import Reader, broadcast_index, is_literal
from hybrid.ir.ops.primitives import REDUCTIONS, ROUTINES


class Anchored(NamedTuple):
    """An anchor, and at each of its points the index and the value of the anchoring node."""

    anchor: k.Anchor
    position: Shape
    value: Expr


def loops_over(shape: Shape, prefix: str) -> tuple[tuple[Atom, ...], Shape]:
    """A variable for each axis longer than 1, and the index that they make."""
    variables = {axis: var(f"{prefix}{axis}", size) for axis, size in enumerate(shape) if size != 1}
    return tuple(variables.values()), tuple(of_atom(variables[a]) if a in variables else 0 for a in range(len(shape)))


def _loop(name: str, size: Size) -> tuple[Atom, Size]:
    variable = var(name, size)
    return variable, 0 if size == 1 else of_atom(variable)


def _depth_loop(a: Node, b: Node) -> tuple[Atom, Size]:
    """Of `a @ b`. Its extent is fixed if either operand has it so."""
    return _loop("k", b.shape[-2] if isinstance(b.shape[-2], int) else a.shape[-1])


def is_depthwise(node: Node) -> bool:
    return node.op == "conv" and node.inputs[1].shape[-2] == 1 and node.attrs["groups"] > 1


def reduced(fold: str, term: Expr, inner: tuple[Atom, ...], guard: Guard = ()) -> Expr:
    """Padding with the fold's identity becomes a guard, which back ends turn into loop bounds."""
    while term.op == "where" and term.args[0].op == "inside":
        region, value, fill = term.args
        if fill.op != "const" or fill.tag != ex.fold_identity(fold, term.dtype):
            break
        term, guard = value, (*guard, *region.guard)
    if not inner:
        nothing = ex.const(ex.fold_identity(fold, term.dtype), term.dtype)
        return Expr("where", term.dtype, [ex.inside(guard), term, nothing]) if guard else term
    return Expr("reduce", term.dtype, [term], guard, (fold, inner))


def reduce_at(reader: Reader, node: Node, index: Shape, inner: tuple[Atom, ...]) -> Expr:
    """A reduction, given the index of its operand."""
    reader.computed[node] = None
    return reduced(REDUCTIONS[node.op], reader.read(node.inputs[0], index), inner)


def _matmul(reader: Reader, node: Node) -> Anchored:
    a, b = node.inputs
    column, n = _loop("n", node.shape[-1])
    depth, d = _depth_loop(a, b)
    batch: tuple[Atom, ...] = ()
    if product(b.shape[:-2]) == 1:  # one matrix on the right: the whole batch is rows
        row, m = _loop("m", product(node.shape[:-1]))
        index = unflatten(m, node.shape[:-1])
        outer, m = index[:-1], index[-1]
    else:
        row, m = _loop("m", node.shape[-2])
        batch, outer = loops_over(node.shape[:-2], "b")
    left = _left(reader, a, (*broadcast_index(a.shape[:-2], outer), m, d))
    right = _right(reader, b, (*broadcast_index(b.shape[:-2], outer), d, n))
    promises = {name: node.attrs[name] for name in ("coarse", "small_quads") if name in node.attrs}
    anchor = k.Contraction(batch, (row,), column, (), depth, left, right, **promises)
    return Anchored(anchor, (*outer, m, n), _product(node))


def _left(reader: Reader, node: Node, index: Shape, guard: Guard = ()) -> Expr:
    """Tiles read this operand through addresses, so even a constant of one element is loaded."""
    value = reader.read(node, index, guard)
    if value.op == "const" and is_literal(node):
        return Expr("load", node.dtype, (), (0, *guard), reader.slot(node))
    return value


def _right(reader: Reader, node: Node, index: Shape) -> Expr:
    reader.role = "right"
    value = reader.read(node, index)
    reader.role = ""
    return value


def _product(node: Node) -> Expr:
    return Expr("product", node.dtype)


def _under_taps(node: Node, outputs: Shape, taps: Shape) -> tuple[Shape, Guard]:
    """The input position that a convolution reads, and the guard that it is no padding."""
    attrs = node.attrs
    steps = zip(outputs, attrs["strides"], taps, attrs["dilations"], attrs["pads"], strict=True)
    position = tuple(at * stride + tap * dilation - pad[0] for at, stride, tap, dilation, pad in steps)
    guard: list[Size] = []
    for at, size, (before, after) in zip(position, node.inputs[0].shape[1:-1], attrs["pads"], strict=True):
        guard += [room for room, padding in ((at, before), (size - 1 - at, after)) if padding != 0]
    return position, ex.unproved(guard)


def _conv(reader: Reader, node: Node) -> Anchored:
    x, weight = node.inputs
    taps, tap = loops_over(weight.shape[:-2], "t")
    groups = node.attrs["groups"]
    per_group = node.shape[-1] // groups
    if is_depthwise(node) and (x.dtype, node.dtype) != (uint8, float32):
        axes, (image, *outputs, channel) = loops_over(node.shape, "i")
        position, guard = _under_taps(node, tuple(outputs), tap)
        pair = [
            reader.read(x, (image, *position, channel // per_group), guard),
            reader.read(weight, (*tap, 0, channel)),
        ]
        pair = [each if each.dtype is node.dtype else Expr("cast", node.dtype, [each]) for each in pair]
        value = reduced("add", Expr("mul", node.dtype, pair), taps, guard)
        return Anchored(k.Loops(axes, taps), (image, *outputs, channel), value)
    rows, (image, *outputs) = loops_over(node.shape[:-1], "m")
    batch, (group,) = loops_over((groups,), "b")
    column, n = _loop("n", per_group)
    depth, d = _loop("k", weight.shape[-2])
    position, guard = _under_taps(node, tuple(outputs), tap)
    left = _left(reader, x, (image, *position, group * weight.shape[-2] + d), guard)
    right = _right(reader, weight, (*tap, d, group * per_group + n))
    of_bytes = {name: node.attrs[name] for name in ("fill", "small_sums") if name in node.attrs}
    anchor = k.Contraction(batch, rows, column, taps, depth, left, right, **of_bytes)
    return Anchored(anchor, (image, *outputs, group * per_group + n), _product(node))


def _attention(reader: Reader, node: Node) -> Anchored:
    scores, values = node.inputs
    batch, outer = loops_over(node.shape[:-2], "b")
    row, m = _loop("m", node.shape[-2])
    position, p = _loop("p", scores.shape[-1])
    column, n = _loop("n", node.shape[-1])
    operands: list[tuple[Atom, Expr, Expr]] = []

    def inner_matmul(matmul: Node, index: Shape) -> Expr:
        a, b = matmul.inputs
        depth, d = _depth_loop(a, b)
        query = reader.read(a, (*broadcast_index(a.shape[:-2], index[:-2]), index[-2], d))
        key = reader.read(b, (*broadcast_index(b.shape[:-2], index[:-2]), d, index[-1]))
        operands.append((depth, query, key))
        return _product(matmul)

    reader.on_matmul = inner_matmul
    score = reader.read(scores, (*broadcast_index(scores.shape[:-2], outer), m, p))
    value = reader.read(values, (*broadcast_index(values.shape[:-2], outer), p, n))
    ((depth, query, key),) = operands
    anchor = k.Attention(batch, row, position, depth, column, query, key, score, value, **node.attrs)
    return Anchored(anchor, (*outer, m, n), _product(node))


def _along_axis(reader: Reader, node: Node) -> Anchored:
    axis = node.attrs["axis"]
    axes, index = loops_over(replaced(node.shape, axis, 1), "i")
    along, at = _loop("j", node.inputs[0].shape[axis])
    value = reader.read(node.inputs[0], replaced(index, axis, at))
    anchor: k.Anchor = k.Scan(axes, along, value)
    if node.op == "argsort":
        anchor = k.Sort(axes, along, value, node.attrs["descending"], node.attrs.get("keep"))
    return Anchored(anchor, replaced(index, axis, 0 if node.shape[axis] == 1 else at), _product(node))


def _scatter(reader: Reader, node: Node) -> Anchored:
    _, picks, updates = node.inputs
    axis = node.attrs["axis"]
    axes, index = loops_over(replaced(node.shape, axis, 1), "i")
    ordered, pick = loops_over(picks.shape, "j")
    position = reader.position(picks, pick, node.shape[axis])
    anchor = k.Scatter(axes, ordered, node.attrs["combine"], ex.inside((position,)))
    return Anchored(anchor, replaced(index, axis, position), reader.read(updates, replaced(index, axis, *pick)))


def _forest(reader: Reader, node: Node) -> Anchored:
    keys, table, values = node.inputs
    (row, m), (group, g), (output, n) = (_loop(name, size) for name, size in zip("mbn", node.shape, strict=True))
    column, c = _loop("k", keys.shape[1])
    key, slots = reader.read(keys, (m, c)), (reader.slot(table), reader.slot(values))
    trees, fold, steps = node.attrs["trees"], REDUCTIONS[node.attrs["fold"]], node.attrs["steps"]
    return Anchored(k.Forest(row, column, group, output, key, *slots, trees, fold, steps), (m, g, n), _product(node))


def whole(operand: Node) -> Node:
    """The node whose buffer a routine reads for an operand."""
    return whole(operand.inputs[0]) if operand.op == "reshape" else operand


def _routine(reader: Reader, node: Node) -> Anchored:
    (row, m), (column, n) = _loop("m", node.shape[0]), _loop("n", product(node.shape[1:]))
    slots, shapes = tuple(reader.slot(whole(x)) for x in node.inputs), tuple(x.shape for x in node.inputs)
    terms = node.attrs["depth"] if node.kind == "contraction" else node.attrs.get("terms")
    flops = node.type.numel * (1 if terms is None else 2 * terms)
    anchor = k.Routine(node.op, slots, shapes, tuple(sorted(node.attrs.items())), row, column, flops)
    return Anchored(anchor, (m, *unflatten(n, node.shape[1:])), _product(node))


ANCHORS = {
    **dict.fromkeys(ROUTINES, _routine),
    "matmul": _matmul,
    "conv": _conv,
    "attend": _attention,
    "cumsum": _along_axis,
    "argsort": _along_axis,
    "scatter": _scatter,
    "walk": _forest,
}


def anchor_of(reader: Reader, node: Node) -> Anchored:
    reader.computed[node] = None
    return ANCHORS[node.op](reader, node)


def needs_own_copy(node: Node, reader: Reader) -> bool:
    """Whether a matmul's or convolution's first operand is too irregular a view to be read in place."""
    anchor = anchor_of(reader, node).anchor
    if isinstance(anchor, k.Loops):
        return False
    assert isinstance(anchor, k.Contraction)
    if anchor.left.op != "load":
        return True
    spacing = stride_of(anchor.left.offset, anchor.depth)
    needs_neighbours = node.op == "conv" or "dtype" in node.attrs
    return spacing is None or (needs_neighbours and spacing != 1 and k.extent(anchor.depth) != 1)
