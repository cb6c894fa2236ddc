"""A write through a view of a view is traced as a patch of a slice, which then goes back into its base."""

from __future__ import annotations

from hybrid.ir.graph.builder import emit
from hybrid.ir.graph.nodes import Node
from hybrid.ir.passes.patterns import ANY, X, op, rule

_SAVING = 64  # a scatter goes element by element, so it must have far fewer than the slice that it spares


def _under_reshape(node: Node) -> Node:
    return node.inputs[0] if node.op == "reshape" else node


@rule(op.place(X, ANY.named("part")))
def patch_the_base(node: Node, x: Node, part: Node) -> Node | None:
    """`cache[layer][:, at] = key` then touches only the key's elements, and not the whole layer."""
    if (patch := _under_reshape(part)).op not in ("scatter", "place"):
        return None
    region, values = _under_reshape(patch.inputs[0]), patch.inputs[-1]
    if (region.op, region.inputs, region.attrs) != ("slice", (x,), {**node.attrs, "shape": part.shape}):
        return None
    spared, count = part.type.numel, values.type.numel
    if not (isinstance(spared, int) and isinstance(count, int) and spared >= _SAVING * count):
        return None
    offsets = emit("slice", emit("reshape", emit("iota", length=x.type.numel), shape=x.shape), **region.attrs)
    offsets = emit("reshape", offsets, shape=patch.shape)
    if patch.op == "scatter":
        offsets = emit("take", offsets, patch.inputs[1], axis=patch.attrs["axis"])
    else:
        offsets = emit("slice", offsets, **patch.attrs, shape=values.shape)
    flat = emit("reshape", x, shape=(x.type.numel,))
    patched = emit("scatter", flat, offsets, values, axis=0, combine=patch.attrs.get("combine", "set"))
    return emit("reshape", patched, shape=x.shape)
