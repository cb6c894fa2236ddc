"""Rules around matmul and convolution: batch-norm folding, padding, and inputs with few channels."""

from __future__ import annotations

import numpy as np

from hybrid.ir.base.dtypes import Array
from hybrid.ir.graph.builder import constant, emit, scalar
from hybrid.ir.graph.nodes import Node
from hybrid.ir.passes.patterns import ANY, CONSTANT, X, op, rule

_THIN_CHANNELS = 8


_LAYER = op("matmul", "conv")(ANY, CONSTANT).once().named("layer")
_BIASED = op("add", "sub")(_LAYER, CONSTANT.named("bias")).once().named("biased")


def _per_column(node: Node, layer: Node) -> Array | None:
    """The values of a constant, if they are finite and vary only along the layer's last axis."""
    if not node.dtype.is_floating_point or len(node.shape) > len(layer.shape):
        return None
    value = node.weight.read()
    fits = value.size == 1 or value.size == value.shape[-1] == layer.shape[-1]
    return value.reshape(-1) if fits and np.isfinite(value).all() else None


def _added(node: Node, columns: Array) -> Array:
    return columns if node.op == "add" else -columns


@rule((_LAYER | _BIASED) * CONSTANT.named("scale"))
def fold_scale(
    node: Node, layer: Node, scale: Node, biased: Node | None = None, bias: Node | None = None
) -> Node | None:
    """`(x @ w + b) * s` becomes `x @ (w * s) + b * s`. With `fold_shift`, that removes a batch norm."""
    factors, terms = _per_column(scale, layer), None if bias is None else _per_column(bias, layer)
    if factors is None or factors.size == 1 or (bias and terms is None):  # one factor costs less than new weights
        return None
    x, weights = layer.inputs
    with np.errstate(all="ignore"):
        if not np.isfinite(np.abs(factors).max(initial=0) * weights.weight.peak()):
            return None
        scaled = emit(layer.op, x, emit("mul", weights, constant(factors)), **layer.attrs)
        if biased is None or terms is None:
            return scaled
        return emit("add", scaled, constant(_added(biased, terms) * factors))


@rule(op("add", "sub")(_BIASED, CONSTANT.named("shift")))
def fold_shift(node: Node, biased: Node, layer: Node, bias: Node, shift: Node) -> Node | None:
    first, second = _per_column(bias, layer), _per_column(shift, layer)
    if first is None or second is None or second.size == 1:  # one number may be there to round: `x + 2**23 - 2**23`
        return None
    return emit("add", layer, constant(_added(biased, first) + _added(node, second)))


def _is_thin(conv: Node) -> bool:
    x, weight = conv.inputs
    channels, attrs = x.shape[-1], conv.attrs
    thin = isinstance(channels, int) and channels <= _THIN_CHANNELS
    return thin and attrs["groups"] == 1 and attrs["dilations"][-1] == 1 and weight.shape[-3] != 1


@rule(op.conv(op.place(op.broadcast(0), X).named("padded"), ANY.named("weight")))
def fold_padding(node: Node, padded: Node, x: Node, weight: Node) -> Node | None:
    """Zeros that were padded on explicitly become the convolution's own padding."""
    if node.attrs.get("fill"):
        return None
    if set(padded.attrs["steps"]) != {1} or (x.shape[0], x.shape[-1]) != (padded.shape[0], padded.shape[-1]):
        return None
    margins = zip(node.attrs["pads"], padded.attrs["starts"][1:-1], x.shape[1:-1], padded.shape[1:-1], strict=True)
    pads = tuple((before + start, after + full - start - size) for (before, after), start, size, full in margins)
    return emit("conv", x, weight, **{**node.attrs, "pads": pads})


@rule(op.conv(X, ANY.named("weight")).such_that(_is_thin))
def widen_thin_convolution(node: Node, x: Node, weight: Node) -> Node:
    """With few channels, as in an image, a whole row of the kernel counts as one tap with many channels.

    The row's pixels are neighbours in memory, so this needs only a padded copy of the input.
    """
    attrs, rank = node.attrs, len(x.shape)
    (before, after), length, channels = attrs["pads"][-1], weight.shape[-3], x.shape[-1]
    assert isinstance(length * channels, int)
    padded_shape = (*x.shape[:-2], x.shape[-2] + before + after, channels)
    canvas = emit("broadcast", scalar(attrs.get("fill", 0), x.dtype), shape=padded_shape)
    padded = emit("place", canvas, x, starts=(*(0,) * (rank - 2), before, 0), steps=(1,) * rank)
    lines = emit("reshape", padded, shape=(*x.shape[:-2], padded_shape[-2] * channels))
    rows = emit(
        "window", lines, axis=rank - 2, length=length * channels, stride=attrs["strides"][-1] * channels, dilation=1
    )
    merged = emit("reshape", weight, shape=(*weight.shape[:-3], 1, length * channels, weight.shape[-1]))
    rest = {"strides": (*attrs["strides"][:-1], 1), "pads": (*attrs["pads"][:-1], (0, 0))}
    return emit("conv", rows, merged, **{**attrs, **rest})
