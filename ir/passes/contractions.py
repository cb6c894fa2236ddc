"""Rules around matmul and convolution: batch-norm folding, padding, and inputs with few channels."""

from __future__ import annotations

import numpy as np

from hybrid.ir.base.dtypes import Array
from hybrid.ir.graph.builder import constant, emit, scalar, used_once
from hybrid.ir.graph.nodes import Node
from hybrid.ir.passes.algebra import literal

_THIN_CHANNELS = 8


def _per_column(node: Node, like: Node) -> Array | None:
    """A finite constant that varies only along the last axis of `like`."""
    if node.op != "constant" or not node.dtype.is_floating_point or len(node.shape) > len(like.shape):
        return None
    value: Array = node.attrs["value"]
    fits = value.size == 1 or value.size == value.shape[-1] == like.shape[-1]
    return value.reshape(-1) if fits and np.isfinite(value).all() else None


def _has_fixed_weights(node: Node) -> bool:
    return node.op in ("matmul", "conv") and node.inputs[1].op == "constant" and used_once(node)


def _bias(node: Node) -> Array | None:
    """`bias` in `layer + bias`, if nothing else reads the sum or the layer."""
    if node.op in ("add", "sub") and used_once(node) and _has_fixed_weights(node.inputs[0]):
        bias = _per_column(node.inputs[1], node.inputs[0])
        return bias if bias is None or node.op == "add" else -bias
    return None


def fold_scale(node: Node) -> Node | None:
    """`(x @ w + b) * s` becomes `x @ (w * s) + b * s`. With `fold_shift`, that removes a batch norm."""
    if node.op != "mul":
        return None
    layer, scale = node.inputs[0], _per_column(node.inputs[1], node.inputs[0])
    if scale is None or scale.size == 1:  # one factor costs less than a second copy of the weights
        return None
    bias = _bias(layer)
    layer = layer if bias is None else layer.inputs[0]
    if not _has_fixed_weights(layer):
        return None
    with np.errstate(all="ignore"):
        weights, bias = layer.inputs[1].attrs["value"] * scale, None if bias is None else bias * scale
    if not np.isfinite(weights).all():
        return None
    scaled = emit(layer.op, layer.inputs[0], constant(weights), **layer.attrs)
    return scaled if bias is None else emit("add", scaled, constant(bias))


def fold_shift(node: Node) -> Node | None:
    if node.op not in ("add", "sub") or (bias := _bias(node.inputs[0])) is None:
        return None
    shift = _per_column(node.inputs[1], node.inputs[0])
    if shift is None or shift.size == 1:  # one number may be there for its rounding, as in `x + 2**23 - 2**23`
        return None
    return emit("add", node.inputs[0].inputs[0], constant(bias + shift if node.op == "add" else bias - shift))


def _is_thin(conv: Node) -> bool:
    x, weight = conv.inputs
    channels, attrs = x.shape[-1], conv.attrs
    thin = isinstance(channels, int) and channels <= _THIN_CHANNELS
    return thin and attrs["groups"] == 1 and attrs["dilations"][-1] == 1 and weight.shape[-3] != 1


def fold_padding(node: Node) -> Node | None:
    """Zeros that were padded on explicitly become the convolution's own padding."""
    if node.op != "conv" or (padded := node.inputs[0]).op != "place":
        return None
    canvas, x = padded.inputs
    zeros = canvas.op == "broadcast" and literal(canvas.inputs[0]) == 0
    if (
        not zeros
        or set(padded.attrs["steps"]) != {1}
        or (x.shape[0], x.shape[-1]) != (canvas.shape[0], canvas.shape[-1])
    ):
        return None
    margins = zip(node.attrs["pads"], padded.attrs["starts"][1:-1], x.shape[1:-1], canvas.shape[1:-1], strict=True)
    pads = tuple((before + start, after + full - start - size) for (before, after), start, size, full in margins)
    return emit("conv", x, node.inputs[1], **{**node.attrs, "pads": pads})


def widen_thin_convolution(node: Node) -> Node | None:
    """With few channels, as in an image, a whole row of the kernel counts as one tap with many channels.

    The row's pixels are neighbours in memory, so this needs only a padded copy of the input.
    """
    if node.op != "conv" or not _is_thin(node):
        return None
    x, weight = node.inputs
    attrs, rank = node.attrs, len(x.shape)
    (before, after), length, channels = attrs["pads"][-1], weight.shape[-3], x.shape[-1]
    assert isinstance(length * channels, int)
    padded_shape = (*x.shape[:-2], x.shape[-2] + before + after, channels)
    canvas = emit("broadcast", scalar(0, x.dtype), shape=padded_shape)
    padded = emit("place", canvas, x, starts=(*(0,) * (rank - 2), before, 0), steps=(1,) * rank)
    lines = emit("reshape", padded, shape=(*x.shape[:-2], padded_shape[-2] * channels))
    rows = emit(
        "window", lines, axis=rank - 2, length=length * channels, stride=attrs["strides"][-1] * channels, dilation=1
    )
    merged = emit("reshape", weight, shape=(*weight.shape[:-3], 1, length * channels, weight.shape[-1]))
    rest = {"strides": (*attrs["strides"][:-1], 1), "pads": (*attrs["pads"][:-1], (0, 0))}
    return emit("conv", rows, merged, **{**attrs, **rest})
