"""The gradient of each primitive, written with tensor operations so that backward can be traced.

An entry has one rule for each operand, or one rule for all. Parameter names say what a rule needs,
and the tape saves only that: `g` is the result's gradient, `a` to `d` are the operands, `out` is the
result, `types` and `position` are the operands' types and this operand's number, `transposed` says which
operands are transposed views, a concatenation's `starts` say where its parts lie, and any other name is an
attribute. The tape undoes broadcasting.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from hybrid.core.dispatch import apply, scalar_tensor
from hybrid.core.tape import Patch, zeros
from hybrid.core.tensor import Tensor
from hybrid.ir.dtypes import int32
from hybrid.ir.errors import AutogradError
from hybrid.ir.types import TensorType, inverse_order
from hybrid.ops import spatial
from hybrid.ops.indexing import positions
from hybrid.ops.pointwise import where

_THIN_CHANNELS = 8


def _spread(g: Tensor, like: TensorType) -> Tensor:
    return apply("broadcast", g, shape=like.shape)


def _preferred(g: Tensor, wins: Tensor, ties: Tensor) -> Tensor:
    return where(ties, g / 2, where(wins, g, 0))


def _extreme(g: Tensor, a: Tensor, out: Tensor, axes: tuple[int, ...]) -> Tensor:
    """Equal extremes share the gradient."""
    chosen = (a == out).to(g.dtype)
    return chosen * (g / apply("sum", chosen, axes=axes))


def _first_extreme(g: Tensor, a: Tensor, axes: tuple[int, ...]) -> Tensor:
    shape, a = a._type.shape, a.detach()
    order = scalar_tensor(0, int32)
    for axis in axes:
        order = order * shape[axis] + positions(shape, axis).int()
    best = (a == apply("max", a, axes=axes)) | a.isnan()
    return where(order == apply("min", where(best, order, int32.limits[1]), axes=axes), g, 0)


def _standardize(g: Tensor, a: Tensor, b: Tensor | None, axes: tuple[int, ...], eps: float) -> Tensor:
    centred = a - a.mean(axes, True)
    scale = (centred.square().mean(axes, True) + (eps if b is None else b)).rsqrt().to(a.dtype)
    out = centred * scale
    return (g - g.mean(axes, True) - out * (g * out).mean(axes, True)) * scale


def _gelu(g: Tensor, a: Tensor, approximate: str) -> Tensor:
    if approximate == "tanh":
        scale = 2 * math.sqrt(2 / math.pi)
        gate = (a * (a * a * (0.044715 * scale) + scale)).sigmoid()
        return g * (gate + a * gate * (1 - gate) * (a * a * (3 * 0.044715 * scale) + scale))
    return g * ((a * math.sqrt(0.5)).erf() * 0.5 + 0.5 + a * (a * a * -0.5).exp() * (1 / math.sqrt(2 * math.pi)))


def _prod(g: Tensor, a: Tensor, axes: tuple[int, ...]) -> Tensor:
    """The product of the other elements, without dividing by a zero."""
    is_zero = a == 0
    nonzero = where(is_zero, 1, a)
    other_zeros = apply("sum", is_zero.long(), axes=axes) - is_zero.long()
    return where(other_zeros == 0, g * apply("prod", nonzero, axes=axes) / nonzero, 0)


def _concat(g: Tensor, types: Sequence[TensorType], position: int, axis: int, starts: list[int]) -> Tensor:
    return g.narrow(axis, starts[position], types[position].shape[axis])


def _product(left: Tensor, right: Tensor, transposed: bool) -> Tensor:
    """`left @ right`, laid out as the operand is whose gradient it is: a Linear's weight then needs no turning."""
    return (right.mT @ left.mT).mT if transposed else left @ right


def _matmul_right(g: Tensor, a: Tensor, types: Sequence[TensorType], transposed: Sequence[bool]) -> Tensor:
    if len(types[1].shape) == 2:  # one product over all rows, instead of a batch of them to be summed
        a, g = a.flatten(0, -2), g.flatten(0, -2)
    return _product(a.mT, g, transposed[1])


def _conv_input(
    g: Tensor, b: Tensor, types: Sequence[TensorType], strides: Any, pads: Any, dilations: Any, groups: int
) -> Tensor:
    if 0 in types[0].shape:
        return zeros(types[0])
    return spatial.spread_channels_last(g, b, types[0].shape[1:-1], strides, pads, dilations, groups)


def _conv_weight(
    g: Tensor, a: Tensor, types: Sequence[TensorType], strides: Any, pads: Any, dilations: Any, groups: int
) -> Tensor:
    *kernel, group_channels, channels = types[1].shape
    patches = spatial.patches(spatial.pad(a, [(0, 0), *pads, (0, 0)]), 1, kernel, strides, dilations)
    rank = len(kernel)
    if groups == channels and group_channels == 1:  # depthwise: no product of matrices, but a sum for each tap
        terms = patches.movedim(rank + 1, -1) * g.view(*g.shape[:-1], *[1] * rank, channels)
        return terms.sum(range(rank + 1)).view(types[1].shape)
    # As [batch, groups, positions, taps * group channels] and [batch, groups, positions, outputs of a group].
    patches = patches.flatten(1, rank).unflatten(2, (groups, group_channels))
    patches = patches.permute(0, 2, 1, *range(4, 4 + rank), 3).flatten(3)
    g = g.flatten(1, rank).unflatten(2, (groups, channels // groups)).transpose(1, 2)
    if group_channels in range(_THIN_CHANNELS):  # too few results to share among threads, so each image is a product
        return (patches.mT @ g).sum(0).transpose(0, 1).reshape(types[1].shape)
    # On the right of a compiled product, the patches are read where they lie.
    patches, g = (each.transpose(0, 1).flatten(1, 2) for each in (patches, g))
    return (g.mT @ patches).flatten(0, 1).T.reshape(types[1].shape)


def _scatter_base(g: Tensor, b: Tensor, types: Sequence[TensorType], axis: int, combine: str) -> Tensor:
    _require_linear(combine)
    return g if combine == "add" else apply("scatter", g, b, zeros(types[2]), axis=axis, combine="set")


def _scatter_updates(g: Tensor, b: Tensor, axis: int, combine: str) -> Tensor:
    _require_linear(combine)
    return apply("take", g, b, axis=axis)


def _require_linear(combine: str) -> None:
    if combine not in ("set", "add"):
        raise AutogradError(f"a scatter that combines by {combine} has no gradient")


def _unwindow(g: Tensor, types: Sequence[TensorType], axis: int, stride: int, dilation: int) -> Tensor:
    return apply("overlap_add", g, axis=axis, extent=types[0].shape[axis], stride=stride, dilation=dilation)


def _rewindow(g: Tensor, types: Sequence[TensorType], axis: int, stride: int, dilation: int) -> Tensor:
    count, length = types[0].shape[axis : axis + 2]
    return apply("window", g, axis=axis, length=length, stride=stride, dilation=dilation).narrow(axis, 0, count)


RULES: dict[str, Any] = {
    "exp": lambda g, out: g * out,
    "log": lambda g, a: g / a,
    "tanh": lambda g, out: g * (1 - out * out),
    "erf": lambda g, a: g * (2 / math.sqrt(math.pi)) * (-a * a).exp(),
    "sqrt": lambda g, out: g / (2 * out),
    "sin": lambda g, a: g * a.cos(),
    "cos": lambda g, a: -g * a.sin(),
    "atan": lambda g, a: g / (1 + a * a),
    "floor": lambda types: zeros(types[0]),
    "round": lambda types: zeros(types[0]),
    "neg": lambda g: -g,
    "abs": lambda g, a: g * a.sign(),
    "add": lambda g: g,
    "sub": (lambda g: g, lambda g: -g),
    "mul": (lambda g, b: g * b, lambda g, a: g * a),
    "div": (lambda g, b: g / b, lambda g, a, b: -g * (a / b / b)),
    "fmod": (lambda g: g, lambda g, a, b: -g * (a / b).trunc()),
    "pow": (
        lambda g, a, b: where(b == 0, 0, g * b * a ** (b - 1)),
        lambda g, a, b, out: where((a == 0) & (b >= 0), 0, g * out * a.log()),
    ),
    "maximum": (lambda g, a, b: _preferred(g, ~(a < b), a == b), lambda g, a, b: _preferred(g, ~(b < a), a == b)),
    "minimum": (lambda g, a, b: _preferred(g, ~(a > b), a == b), lambda g, a, b: _preferred(g, ~(b > a), a == b)),
    "where": (None, lambda g, a: where(a, g, 0), lambda g, a: where(a, 0, g)),
    "copy": lambda g: g,
    "cast": lambda g, types: g.to(types[0].dtype),
    "reshape": lambda g, types: apply("reshape", g, shape=types[0].shape),
    "permute": lambda g, order: apply("permute", g, order=inverse_order(order)),
    "broadcast": lambda g: g,
    "slice": lambda g, types, starts, steps: Patch(g, types[0], starts, steps),
    "window": _unwindow,
    "place": (
        lambda g, types, starts, steps: apply("place", g, zeros(types[1]), starts=starts, steps=steps),
        lambda g, types, starts, steps: apply("slice", g, starts=starts, steps=steps, shape=types[1].shape),
    ),
    "concat": _concat,
    "sum": lambda g, types: _spread(g, types[0]),
    "prod": _prod,
    "max": _extreme,
    "min": _extreme,
    "matmul": (lambda g, b, transposed: _product(g, b.mT, transposed[0]), _matmul_right),
    "conv": (_conv_input, _conv_weight),
    "take": (lambda g, b, types, axis: apply("scatter", zeros(types[0]), b, g, axis=axis, combine="add"), None),
    "scatter": (_scatter_base, None, _scatter_updates),
    "cumsum": lambda g, axis: g.flip(axis).cumsum(axis).flip(axis),
    # Composites whose own rule is cheaper, or steadier, than the tape of their body.
    "relu": lambda g, out: where(out <= 0, 0, g),
    "sigmoid": lambda g, out: g * out * (1 - out),
    "softmax": lambda g, out, axis: out * (g - (g * out).sum(axis, keepdim=True)),
    "log_softmax": lambda g, out, axis: g - out.exp() * g.sum(axis, keepdim=True),
    "gelu": _gelu,
    "standardize": _standardize,
    "pooled_max": _first_extreme,
    "overlap_add": _rewindow,
}
