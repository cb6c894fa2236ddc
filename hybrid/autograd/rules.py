"""The gradient of each primitive, written with tensor operations so that backward can be traced.

An entry has one rule for each operand, or one for all. A rule takes the result's gradient and the call, which has the
tensors that `tape.READS` lists, the operation's attributes, the operands' `types`, and this operand's `position`.
A matmul also knows which operands are `transposed` views, and a concatenation where each part `starts`.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from hybrid.autograd.sums import unbroadcast, zeros
from hybrid.core import dispatch, fused, parts, replay
from hybrid.core.capture import active_trace
from hybrid.core.dispatch import apply, scalar_tensor
from hybrid.core.storage import Storage
from hybrid.core.tape import OperationRecord, Part, Patch, Saved, freed, grad_mode
from hybrid.ir.base.dtypes import int32
from hybrid.ir.base.errors import AutogradError
from hybrid.ir.base.sizes import product
from hybrid.ir.base.types import TensorType, inverse_order
from hybrid.ir.ops.primitives import OPERATIONS
from hybrid.ops import padding, spatial
from hybrid.ops.indexing import positions
from hybrid.ops.pointwise import where

if TYPE_CHECKING:
    from hybrid.tensors import Tensor

_THIN_CHANNELS = 8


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


def _window_rows(x: Tensor, kernel: Sequence[Any], strides: Any, dilations: Any) -> Tensor:
    """[positions, taps * channels]. The CPU's `transform_filter_gradient` looks for just these steps."""
    taps = range(2, 2 * len(kernel) + 1, 2)
    for tap, length, stride, dilation in zip(taps, kernel, strides, dilations, strict=True):
        x = apply("window", x, axis=tap - 1, length=length, stride=stride, dilation=dilation)
    x = x.permute(0, *(tap - 1 for tap in taps), *taps, -1)
    return x.view(product(x._type.shape[: len(kernel) + 1]), product(x._type.shape[len(kernel) + 1 :]))


def _conv_weight(
    g: Tensor, a: Tensor, types: Sequence[TensorType], strides: Any, pads: Any, dilations: Any, groups: int
) -> Tensor:
    *kernel, group_channels, channels = types[1].shape
    padded, rank = padding.pad(a, [(0, 0), *pads, (0, 0)]), len(kernel)
    if groups == 1 and group_channels not in range(_THIN_CHANNELS):
        return (g.flatten(0, -2).mT @ _window_rows(padded, kernel, strides, dilations)).T.reshape(types[1].shape)
    patches = spatial.patches(padded, 1, kernel, strides, dilations)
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


_RULES: dict[str, Any] = {
    "exp": lambda g, c: g * c.out,
    "log": lambda g, c: g / c.a,
    "tanh": lambda g, c: g * (1 - c.out * c.out),
    "erf": lambda g, c: g * (2 / math.sqrt(math.pi)) * (-c.a * c.a).exp(),
    "sqrt": lambda g, c: g / (2 * c.out),
    "sin": lambda g, c: g * c.a.cos(),
    "cos": lambda g, c: -g * c.a.sin(),
    "atan": lambda g, c: g / (1 + c.a * c.a),
    "floor": lambda g, c: zeros(c.types[0]),
    "round": lambda g, c: zeros(c.types[0]),
    "neg": lambda g, c: -g,
    "abs": lambda g, c: g * c.a.sign(),
    "add": lambda g, c: g,
    "sub": (lambda g, c: g, lambda g, c: -g),
    "mul": (lambda g, c: g * c.b, lambda g, c: g * c.a),
    "div": (lambda g, c: g / c.b, lambda g, c: -g * (c.a / c.b / c.b)),
    "fmod": (lambda g, c: g, lambda g, c: -g * (c.a / c.b).trunc()),
    "pow": (
        lambda g, c: where(c.b == 0, 0, g * c.b * c.a ** (c.b - 1)),
        lambda g, c: where((c.a == 0) & (c.b >= 0), 0, g * c.out * c.a.log()),
    ),
    "maximum": lambda g, c: _preferred(g, ~(c.b < c.a if c.position else c.a < c.b), c.a == c.b),
    "minimum": lambda g, c: _preferred(g, ~(c.b > c.a if c.position else c.a > c.b), c.a == c.b),
    "where": (None, lambda g, c: where(c.a, g, 0), lambda g, c: where(c.a, 0, g)),
    "copy": lambda g, c: g,
    "cast": lambda g, c: g.to(c.types[0].dtype),
    "reshape": lambda g, c: apply("reshape", g, shape=c.types[0].shape),
    "permute": lambda g, c: apply("permute", g, order=inverse_order(c.order)),
    "broadcast": lambda g, c: g,
    "slice": lambda g, c: Patch(g, c.types[0], c.starts, c.steps),
    "window": lambda g, c: _unwindow(g, c.types, c.axis, c.stride, c.dilation),
    "place": (
        lambda g, c: apply("place", g, zeros(c.types[1]), starts=c.starts, steps=c.steps),
        lambda g, c: apply("slice", g, starts=c.starts, steps=c.steps, shape=c.types[1].shape),
    ),
    "concat": lambda g, c: g.narrow(c.axis, c.starts[c.position], c.types[c.position].shape[c.axis]),
    "sum": lambda g, c: apply("broadcast", g, shape=c.types[0].shape),
    "prod": lambda g, c: _prod(g, c.a, c.axes),
    "max": lambda g, c: _extreme(g, c.a, c.out, c.axes),
    "min": lambda g, c: _extreme(g, c.a, c.out, c.axes),
    "matmul": (
        lambda g, c: _product(g, c.b.mT, c.transposed[0]),
        lambda g, c: _matmul_right(g, c.a, c.types, c.transposed),
    ),
    "conv": (
        lambda g, c: _conv_input(g, c.b, c.types, c.strides, c.pads, c.dilations, c.groups),
        lambda g, c: _conv_weight(g, c.a, c.types, c.strides, c.pads, c.dilations, c.groups),
    ),
    "take": (lambda g, c: apply("scatter", zeros(c.types[0]), c.b, g, axis=c.axis, combine="add"), None),
    "scatter": (
        lambda g, c: _scatter_base(g, c.b, c.types, c.axis, c.combine),
        None,
        lambda g, c: _scatter_updates(g, c.b, c.axis, c.combine),
    ),
    "cumsum": lambda g, c: g.flip(c.axis).cumsum(c.axis).flip(c.axis),
    # Composites whose own rule is cheaper, or steadier, than the tape of their body.
    "relu": lambda g, c: where(c.out <= 0, 0, g),
    "sigmoid": lambda g, c: g * c.out * (1 - c.out),
    "softmax": lambda g, c: c.out * (g - (g * c.out).sum(c.axis, keepdim=True)),
    "log_softmax": lambda g, c: g - c.out.exp() * g.sum(c.axis, keepdim=True),
    "gelu": lambda g, c: _gelu(g, c.a, c.approximate),
    "standardize": lambda g, c: _standardize(g, c.a, c.b if len(c.types) > 1 else None, c.axes, c.eps),
    "pooled_max": lambda g, c: _first_extreme(g, c.a, c.axes),
    "overlap_add": lambda g, c: _rewindow(g, c.types, c.axis, c.stride, c.dilation),
}


# Rules of several steps, which give new tensors or the gradient itself.
_REPLAYED = frozenset(
    {"add", "sub", "mul", "div", "pow", "where", "maximum", "minimum", "tanh", "sqrt", "abs", "max", "min", "matmul"}
    | {"relu", "sigmoid", "softmax", "log_softmax", "gelu", "standardize"}
)


def propagate(entry: OperationRecord, gradient: Tensor, wanted: Sequence[bool]) -> list[Part | None]:
    """The gradient of each wanted operand."""
    if entry.saved is None:
        raise freed(entry.name)
    if not (active_trace.get() or grad_mode.get()) and (quick := _quickly(entry, entry.saved, gradient, wanted)):
        return quick
    saved = {
        name: each.restore(entry.name, entry if name == "out" else entry.parents[name == "b"])
        for name, each in entry.saved.items()
    }
    return _by_rules(entry.name, {**entry.attrs, "types": entry.types, **saved}, gradient, wanted)


def _quickly(
    entry: OperationRecord, saved: dict[str, Saved], gradient: Tensor, wanted: Sequence[bool]
) -> list[Part | None] | None:
    """The same gradients with less work in Python, for host tensors off the tape."""
    if entry.name == "reshape":
        return [apply("reshape", gradient, shape=entry.types[0].shape)]
    if entry.name == "add" and entry.types[0] == entry.types[1]:
        return [gradient if needed else None for needed in wanted]
    if entry.name == "concat" and dispatch.on_host(gradient):
        pieces = parts.cut(gradient, entry.attrs["axis"], entry.attrs["starts"], entry.types)
        return [piece if needed else None for piece, needed in zip(pieces, wanted, strict=True)]
    if entry.name not in _REPLAYED or fused.pays_off(8 * replay.SMALL - 1):
        return None
    rules = _replay_of(entry.name, gradient._type, entry.types, tuple(saved), tuple(wanted), **entry.attrs)
    if rules is None:
        return None
    tensors, placeless = [gradient], gradient._storage.placeless
    for each in saved.values():
        each.check(entry.name)
        tensors.append(each.alias)
        placeless = placeless and each.alias._storage.placeless
    if (arrays := rules(tensors)) is None:
        return None
    given = dispatch.value_of(gradient)
    results: list[Part | None] = [None] * len(wanted)
    for position, array in zip(itertools.compress(itertools.count(), wanted), arrays, strict=True):
        type = entry.types[position]
        results[position] = gradient if array is given else dispatch.over(Storage(array, type, None, placeless), type)
    return results


@lru_cache(maxsize=1024)
def _replay_of(
    op: str,
    result: TensorType,
    types: tuple[TensorType, ...],
    saved: Sequence[str],
    wanted: Sequence[bool],
    **attrs: Any,
) -> replay.Replay | None:
    def gradients(gradient: Tensor, *tensors: Tensor) -> list[Any]:
        call = {**attrs, "types": types, **dict(zip(saved, tensors, strict=True))}
        return list(itertools.compress(_by_rules(op, call, gradient, wanted), wanted))

    return replay.Replay(gradients) if replay.are_small([result, *types]) else None


def _by_rules(op: str, call: dict[str, Any], gradient: Tensor, wanted: Sequence[bool]) -> list[Part | None]:
    gradients: list[Part | None] = [None] * len(wanted)
    trace, rules = active_trace.get(), _RULES.get(op)
    for position in itertools.compress(itertools.count(), wanted):
        rule = rules[position] if isinstance(rules, tuple) else rules
        if rule is None:
            raise AutogradError(f"{op} has no gradient for operand {position}")
        call["position"] = position
        part: Tensor | Patch
        if trace and not grad_mode.get() and OPERATIONS[op].kind in ("composite", "contraction"):
            (part,) = trace.pure_call(_by_position, [rule, gradient, tuple(call), *call.values()])
        else:
            part = rule(gradient, SimpleNamespace(**call))
        gradients[position] = part if isinstance(part, Patch) else unbroadcast(part, call["types"][position])
    return gradients


def _by_position(rule: Callable[..., Tensor], gradient: Tensor, names: Sequence[str], *values: Any) -> tuple[Tensor]:
    return (rule(gradient, SimpleNamespace(**dict(zip(names, values, strict=True)))),)
