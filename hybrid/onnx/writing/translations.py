"""Each primitive in ONNX's operators, for graphs that `portable` has rewritten."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from hybrid.ir.base.dtypes import DType, bfloat16, bool_, float32, int32, int64, uint64
from hybrid.ir.base.sizes import Shape, Size, maximum
from hybrid.ir.base.types import replaced
from hybrid.ir.graph.nodes import Node
from hybrid.ir.passes.patterns import literal
from hybrid.onnx.element_types import CODES
from hybrid.onnx.writing.writer import Name, Writer

# From the writer, the node and the names of its operands, to the name of its value.
Translation: TypeAlias = Callable[..., Name]

_BITCAST_OPSET = 26
_REDUCE = {"sum": "ReduceSum", "prod": "ReduceProd", "max": "ReduceMax", "min": "ReduceMin"}
_COMBINE = {"set": "none", "add": "add", "mul": "mul", "maximum": "max", "minimum": "min"}


def _plain(operator: str, *attributes: str) -> Translation:
    return lambda w, node, *inputs: w.op(operator, *inputs, **{name: node.attrs[name] for name in attributes})


def _logical(operator: str) -> Translation:
    return lambda w, node, *inputs: w.op(operator if node.dtype is bool_ else f"Bitwise{operator}", *inputs)


def _where(w: Writer, dtype: DType, condition: Name, a: Name, b: Name) -> Name:
    if dtype is uint64:  # runtimes have no Where for it
        return w.cast(w.op("Where", condition, w.cast(a, int64), w.cast(b, int64)), dtype)
    return w.op("Where", condition, a, b)


def _div(w: Writer, node: Node, a: Name, b: Name) -> Name:
    """In a runtime, an integer divisor of 0 or -1 may stop the process."""
    dtype = node.dtype
    if dtype.is_floating_point or literal(node.inputs[1]) not in (None, 0, -1):
        return w.op("Div", a, b)
    risky = w.op("Equal", b, w.scalar(0, dtype))
    if dtype.kind == "int":
        risky = w.op("Or", risky, w.op("Equal", b, w.scalar(-1, dtype)))
    return _where(w, dtype, risky, w.op("Mul", a, b), w.op("Div", a, _where(w, dtype, risky, w.scalar(1, dtype), b)))


def _minimum(w: Writer, node: Node, a: Name, b: Name) -> Name:
    """Runtimes fuse a Clip into the layer before it."""
    inner = node.inputs[0]
    if inner.op == "maximum" and node.dtype is float32:
        bounds = (inner.inputs[1], node.inputs[1])
        if all(not each.shape and (value := literal(each)) is not None and value == value for each in bounds):
            return w.op("Clip", w[inner.inputs[0]], w[bounds[0]], b)
    return w.op("Min", a, b)


def _shift(w: Writer, node: Node, x: Name, amount: Name) -> Name:
    """BitShift takes unsigned integers, and says nothing of shifting past their width."""
    dtype, left, bits = node.dtype, node.op == "shl", 8 * node.dtype.itemsize
    sign = w.scalar(0, dtype)
    if not left and dtype.kind == "int":
        sign = w.op("Neg", w.cast(w.op("Less", x, sign), dtype))
    limited = w.op("BitwiseAnd", amount, w.scalar(bits - 1, dtype))
    operands = (w.cast(each, uint64) for each in (w.op("BitwiseXor", x, sign), limited))
    shifted = w.cast(w.op("BitShift", *operands, direction="LEFT" if left else "RIGHT"), dtype)
    return w.op("BitwiseXor", _where(w, dtype, w.op("Equal", limited, amount), shifted, w.scalar(0, dtype)), sign)


def _bitcast(w: Writer, node: Node, x: Name) -> Name:
    if node.dtype.is_integer and node.inputs[0].dtype.is_integer:
        return w.cast(x, node.dtype)
    w.shared.opset = _BITCAST_OPSET
    return w.op("BitCast", x, to=CODES[node.dtype])


def _bounded(w: Writer, node: Node, index: Name) -> Name:
    limit = node.attrs["limit"]
    return w.op("Gather", w.count_to(limit), _from_the_start(w, node.inputs[0], limit))


def _from_the_start(w: Writer, index: Node, limit: Size) -> Name:
    """ONNX counts a negative index from the end. It refuses one past the end, so a negative one goes there."""
    source = index
    while source.kind == "view":
        source = source.inputs[0]
    if source.op in ("bounded", "iota", "argsort") or (source.op == "constant" and (source.weight.read() >= 0).all()):
        return w[index]
    return w.op("Where", w.op("Less", w[index], w.size(0)), w.size(limit), w[index])


def _take(w: Writer, node: Node, x: Name, index: Name) -> Name:
    axis = node.attrs["axis"]
    return w.op("Gather", x, _from_the_start(w, node.inputs[1], node.inputs[0].shape[axis]), axis=axis)


def _broadcast(w: Writer, node: Node, x: Name) -> Name:
    if node.dtype is bfloat16:  # runtimes have no Expand for it
        return w.cast(w.op("Expand", w.cast(x, float32), w.sizes(node.shape)), bfloat16)
    return w.op("Expand", x, w.sizes(node.shape))


def _sliced(w: Writer, x: Name, source: Shape, starts: Shape, steps: Sequence[int], shape: Shape) -> Name:
    axes = [axis for axis, size in enumerate(source) if (starts[axis], steps[axis], shape[axis]) != (0, 1, size)]
    firsts = [maximum(starts[axis], 0) for axis in axes]
    # Going backwards, the end counts from the back, since -1 cannot mean "before the first".
    ends = [
        first + shape[axis] * steps[axis] - (source[axis] if steps[axis] < 0 else 0)
        for first, axis in zip(firsts, axes, strict=True)
    ]
    by = w.sizes([steps[axis] for axis in axes])
    return w.op("Slice", x, w.sizes(firsts), w.sizes(ends), w.sizes(axes), by) if axes else x


def _window(w: Writer, node: Node, x: Name) -> Name:
    axis, attrs = node.attrs["axis"], node.attrs
    starts = w.op("Unsqueeze", w.op("Mul", w.count_to(node.shape[axis]), w.size(attrs["stride"])), w.sizes([1]))
    taps = w.sizes(range(0, attrs["length"] * attrs["dilation"], attrs["dilation"]))
    return w.op("Gather", x, w.op("Add", starts, taps), axis=axis)


def _margins(node: Node) -> Shape | None:
    """ONNX's pads, if this `place` puts a tensor on a canvas of one value."""
    canvas, x = node.inputs
    if canvas.op != "broadcast" or canvas.inputs[0].shape or set(node.attrs["steps"]) != {1}:
        return None
    starts = node.attrs["starts"]
    return (*starts, *(full - start - size for full, start, size in zip(canvas.shape, starts, x.shape, strict=True)))


def _place(w: Writer, node: Node, base: Name, x: Name) -> Name:
    if (margins := _margins(node)) is not None:
        return w.op("Pad", x, w.sizes(margins), w[node.inputs[0].inputs[0]])
    shape, part = node.shape, node.inputs[1].type
    whole, placed = (node.type.numel,), (part.numel,)
    offsets = w.reshaped(w.count_to(whole[0]), whole, shape)
    offsets = w.reshaped(_sliced(w, offsets, shape, **node.attrs, shape=part.shape), part.shape, placed)
    flat = w.op("ScatterElements", w.reshaped(base, shape, whole), offsets, w.reshaped(x, part.shape, placed))
    return w.reshaped(flat, whole, shape)


def _pooled(w: Writer, node: Node) -> Name | None:
    """MaxPool or AveragePool, if this reduces the windows that `ops.spatial.patches` makes of an image."""
    (x,), rank = node.inputs, len(node.attrs["axes"])
    if node.op not in ("max", "sum") or node.dtype is not float32 or not 1 <= rank <= 3:
        return None
    if node.attrs["axes"] != tuple(range(rank + 2, 2 * rank + 2)) or len(node.shape) != 2 * rank + 2:
        return None
    windows: list[Any] = []
    for axis in reversed(range(2, rank + 2)):
        last = len(x.shape) - 1
        if x.op == "permute" and x.attrs["order"] == (*range(axis + 1), *range(axis + 2, last + 1), axis + 1):
            x = x.inputs[0]
        elif axis + 1 != last:
            return None
        if x.op != "window" or x.attrs["axis"] != axis:
            return None
        windows, x = [x.attrs, *windows], x.inputs[0]
    names = {"kernel_shape": "length", "strides": "stride", "dilations": "dilation"}
    attributes = {name: [each[key] for each in windows] for name, key in names.items()}
    if x.op == "place" and (margins := _margins(x)) and not any((*margins[:2], *margins[rank + 2 : rank + 4])):
        pads = [*margins[2 : rank + 2], *margins[rank + 4 :]]
        small = all(
            isinstance(pad, int) and pad < k for pad, k in zip(pads, 2 * attributes["kernel_shape"], strict=True)
        )
        if small and literal(x.inputs[0].inputs[0]) == (-math.inf if node.op == "max" else 0):
            attributes["pads"], x = pads, x.inputs[1]
    if node.op == "max":
        nans = w.op("MaxPool", w.cast(w.op("IsNaN", w[x]), float32), **attributes)
        pooled = _with_nans(w, nans, w.op("MaxPool", w[x], **attributes), float32)
    else:
        count = w.scalar(math.prod(attributes["kernel_shape"]), float32)
        pooled = w.op("Mul", w.op("AveragePool", w[x], count_include_pad=1, **attributes), count)
    return w.reshaped(pooled, node.shape[: rank + 2], node.shape)


def _reduce(w: Writer, node: Node, x: Name) -> Name:
    if pooled := _pooled(w, node):
        return pooled
    axes = w.sizes(node.attrs["axes"])
    result = w.op(_REDUCE[node.op], x, axes)
    if node.op in ("sum", "prod") or not node.dtype.is_floating_point:
        return result
    return _with_nans(w, w.op("ReduceSum", _nans(w, x), axes), result, node.dtype)


def _nans(w: Writer, x: Name) -> Name:
    return w.cast(w.op("IsNaN", x), int32)


def _with_nans(w: Writer, counts: Name, extreme: Name, dtype: DType) -> Name:
    """In looking for an extreme, runtimes may skip a NaN."""
    return w.op("Where", w.cast(counts, bool_), w.scalar(math.nan, dtype), extreme)


def _conv(w: Writer, node: Node, x: Name, weight: Name) -> Name:
    attrs, rank = node.attrs, len(node.attrs["strides"])
    y = w.op(
        "Conv",
        w.transposed(x, (0, rank + 1, *range(1, rank + 1))),
        w.transposed(weight, (rank + 1, rank, *range(rank))),
        dilations=attrs["dilations"],
        group=attrs["groups"],
        kernel_shape=node.inputs[1].shape[:rank],
        pads=[pair[side] for side in range(2) for pair in attrs["pads"]],
        strides=attrs["strides"],
    )
    return w.transposed(y, (0, *range(2, rank + 2), 1))


def _scatter(w: Writer, node: Node, base: Name, index: Name, updates: Name) -> Name:
    axis, (_, indices, given) = node.attrs["axis"], node.inputs
    count, index = indices.type.numel, _from_the_start(w, indices, node.shape[axis])
    shape = replaced(node.shape, axis, count)
    index = w.op("Expand", w.reshaped(index, indices.shape, replaced((1,) * len(shape), axis, count)), w.sizes(shape))
    updates = w.reshaped(updates, given.shape, shape)
    reduction = _COMBINE[node.attrs["combine"]]
    result = w.op("ScatterElements", base, index, updates, axis=axis, reduction=reduction)
    if reduction not in ("max", "min") or not node.dtype.is_floating_point:
        return result
    nans = w.op("ScatterElements", _nans(w, base), index, _nans(w, updates), axis=axis, reduction="add")
    return _with_nans(w, nans, result, node.dtype)


def _argsort(w: Writer, node: Node, x: Name) -> Name:
    """TopK keeps equal values in order, and says nothing of NaN; so NaN sorts as infinity, and then past it."""
    axis, dtype = node.attrs["axis"], node.inputs[0].dtype
    attributes = {"axis": axis, "largest": int(node.attrs["descending"])}

    def order_of(keys: Name) -> Name:
        return w.node("TopK", [keys, w.sizes([node.shape[axis]])], w.names(2), attributes)[1]

    if not dtype.is_floating_point:
        return order_of(x)
    order = order_of(w.op("Where", w.op("IsNaN", x), w.scalar(math.inf, dtype), x))
    return w.op("GatherElements", order, order_of(w.op("GatherElements", _nans(w, x), order, axis=axis)), axis=axis)


def _standardize(w: Writer, node: Node, x: Name) -> Name:
    first = node.attrs["axes"][0]
    ones = w.constant(np.ones(node.shape[first:], node.dtype.numpy))
    return w.op("LayerNormalization", x, ones, axis=first, epsilon=float(node.attrs["eps"]))


_SAME_NAME = "abs add atan cos erf exp floor log mul neg pow relu round sigmoid sin sqrt sub tanh where"

TRANSLATIONS: dict[str, Translation] = {
    **{op: _plain(op.title()) for op in _SAME_NAME.split()},
    **{op: _logical(op.title()) for op in ("not", "and", "or", "xor")},
    **dict.fromkeys(_REDUCE, _reduce),
    "constant": lambda w, node: w.constant(node.weight.read()),
    "size": lambda w, node: w.size(node.attrs["value"]),
    "iota": lambda w, node: w.count_to(node.attrs["length"]),
    "div": _div,
    "fmod": lambda w, node, a, b: w.op("Mod", a, b, fmod=1),
    "maximum": _plain("Max"),
    "minimum": _minimum,
    "shl": _shift,
    "shr": _shift,
    "eq": _plain("Equal"),
    "lt": _plain("Less"),
    "le": _plain("LessOrEqual"),
    "copy": lambda w, node, x: x,
    "cast": lambda w, node, x: w.cast(x, node.dtype),
    "bitcast": _bitcast,
    "bounded": _bounded,
    "reshape": lambda w, node, x: w.reshaped(x, node.inputs[0].shape, node.shape),
    "permute": lambda w, node, x: w.transposed(x, node.attrs["order"]),
    "broadcast": _broadcast,
    "slice": lambda w, node, x: _sliced(w, x, node.inputs[0].shape, **node.attrs),
    "window": _window,
    "place": _place,
    "concat": _plain("Concat", "axis"),
    "matmul": _plain("MatMul"),
    "conv": _conv,
    "take": _take,
    "scatter": _scatter,
    "cumsum": lambda w, node, x: w.op("CumSum", x, w.size(node.attrs["axis"])),
    "argsort": _argsort,
    "gelu": _plain("Gelu", "approximate"),
    "softmax": _plain("Softmax", "axis"),
    "log_softmax": _plain("LogSoftmax", "axis"),
    "standardize": _standardize,
}
