"""The primitives: one record each, shared by eager mode, tracing, folding and the interpreter."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from hybrid.ir.base.dtypes import bool_
from hybrid.ir.base.types import TensorType, type_of
from hybrid.ir.ops import control, forests, packing, paged, panels
from hybrid.ir.ops import numpy_ops as impl
from hybrid.ir.ops import type_rules as rules
from hybrid.ir.ops.type_rules import ANY, BITS, FLOATS, INTEGERS, NUMBERS, pointwise

Kind = Literal[
    "source", "pointwise", "view", "assemble", "reduce", "contraction", "indexed", "sequential", "control", "composite"
]


class Operation(NamedTuple):
    """`infer` takes the operands' types and `run` their arrays; both take attributes by keyword.

    `attributes` gives the kind of each that a traced graph has: a method of the reader in `ir/formats`, `kind[]`, an
    optional `kind?`, or `one|other`. Files outlive releases, so a change to those or to the meaning raises `version`,
    and the reader translates the old one. An operation without a version is never stored.
    """

    kind: Kind
    infer: Callable[..., TensorType]
    run: Callable[..., Any]
    attributes: Mapping[str, str] = {}
    version: int | None = 1

    def taking(self, **attributes: str) -> Operation:
        return self._replace(attributes=attributes)


def _pointwise(arity: int, kinds: tuple[str, ...], run: Callable[..., Any]) -> Operation:
    return Operation("pointwise", pointwise(arity, kinds), run)


PRIMITIVES: dict[str, Operation] = {
    "constant": Operation("source", lambda value: type_of(value), lambda value: np.asarray(value)).taking(
        value="weight"
    ),
    "size": Operation("source", rules.size, lambda value: np.int64(value)).taking(value="size"),
    "iota": Operation("source", rules.iota, lambda length: np.arange(length, dtype=np.int64)).taking(length="size"),
    "exp": _pointwise(1, FLOATS, np.exp),
    "log": _pointwise(1, FLOATS, np.log),
    "tanh": _pointwise(1, FLOATS, np.tanh),
    "erf": _pointwise(1, FLOATS, impl.erf),
    "sqrt": _pointwise(1, FLOATS, np.sqrt),
    "sin": _pointwise(1, FLOATS, np.sin),
    "cos": _pointwise(1, FLOATS, np.cos),
    "atan": _pointwise(1, FLOATS, np.arctan),
    "floor": _pointwise(1, FLOATS, np.floor),
    "round": _pointwise(1, FLOATS, np.rint),  # halves go to the even neighbour
    "neg": _pointwise(1, NUMBERS, np.negative),
    "abs": _pointwise(1, NUMBERS, np.abs),
    "add": _pointwise(2, NUMBERS, np.add),
    "sub": _pointwise(2, NUMBERS, np.subtract),
    "mul": _pointwise(2, NUMBERS, np.multiply),
    "div": _pointwise(2, NUMBERS, impl.div),
    "fmod": _pointwise(2, NUMBERS, np.fmod),  # has the sign of the dividend
    "pow": _pointwise(2, NUMBERS, impl.power),
    "maximum": _pointwise(2, ANY, np.maximum),
    "minimum": _pointwise(2, ANY, np.minimum),
    "not": _pointwise(1, BITS, np.invert),
    "and": _pointwise(2, BITS, np.bitwise_and),
    "or": _pointwise(2, BITS, np.bitwise_or),
    "xor": _pointwise(2, BITS, np.bitwise_xor),
    "shl": _pointwise(2, INTEGERS, np.left_shift),
    "shr": _pointwise(2, INTEGERS, np.right_shift),
    "eq": Operation("pointwise", pointwise(2, ANY, bool_), np.equal),
    "lt": Operation("pointwise", pointwise(2, ANY, bool_), np.less),
    "le": Operation("pointwise", pointwise(2, ANY, bool_), np.less_equal),
    "where": Operation("pointwise", rules.where, np.where),
    "copy": _pointwise(1, ANY, lambda x: x.copy()),
    # With flush, which only the CPU's rewrites set, denormals may become 0, as in hardware.
    "cast": Operation("pointwise", rules.cast, lambda x, dtype, flush=False: x.astype(dtype.numpy)).taking(
        dtype="dtype"
    ),
    "bitcast": Operation("pointwise", rules.bitcast, lambda x, dtype: x.view(dtype.numpy).copy()).taking(dtype="dtype"),
    # The index itself, or an IndexError unless 0 <= index < limit.
    "bounded": Operation("pointwise", rules.bounded, lambda index, limit: impl.bounded(index, limit).copy()).taking(
        limit="size"
    ),
    "reshape": Operation("view", rules.reshape, lambda x, shape: x.reshape(shape)).taking(shape="size[]"),
    "permute": Operation("view", rules.permute, lambda x, order: x.transpose(order)).taking(order="count[]"),
    "broadcast": Operation("view", rules.broadcast, impl.broadcast).taking(shape="size[]"),
    "slice": Operation("view", rules.slice_, impl.slice_).taking(starts="size[]", steps="integer[]", shape="size[]"),
    # One axis becomes two: the sliding windows along it, and the positions inside a window.
    "window": Operation("view", rules.window, impl.window).taking(
        axis="count", length="count", stride="count", dilation="count"
    ),
    # The first operand with a slice of it replaced by the second: padding, and writes through views.
    "place": Operation("assemble", rules.place, impl.place).taking(starts="size[]", steps="integer[]"),
    "concat": Operation("assemble", rules.concat, lambda *parts, axis: np.concatenate(parts, axis)).taking(
        axis="count"
    ),
    # Reduced axes stay, with size 1.
    "sum": Operation("reduce", rules.reduction(NUMBERS), impl.reducing("sum")).taking(axes="count[]"),
    "prod": Operation("reduce", rules.reduction(NUMBERS), lambda x, axes: x.prod(axes, x.dtype, keepdims=True)).taking(
        axes="count[]"
    ),
    "max": Operation("reduce", rules.reduction(ANY), impl.reducing("max")).taking(axes="count[]"),
    "min": Operation("reduce", rules.reduction(ANY), impl.reducing("min")).taking(axes="count[]"),
    "matmul": Operation("contraction", rules.matmul, impl.matmul),
    # Channels last: [batch, *spatial, channels] with a weight of [*kernel, channels / groups, outputs].
    "conv": Operation("contraction", rules.conv, impl.conv).taking(
        strides="count[]", pads="pair[]", dilations="count[]", groups="count"
    ),
    # softmax(scores) @ values. Rewrites make it; with zero_nan_rows, weights that are NaN count as 0.
    "attend": Operation("contraction", rules.attend, impl.attend, version=None),
    # The composite `forest`, over a table that the CPU's rewrites have checked and laid out.
    "walk": Operation("sequential", forests.walk_type, forests.walk, version=None),
    # Packed rows as float32. Only the GPU's text models have it, and the kernels that read it decode it.
    "unpack": Operation("indexed", packing.unpack_type, packing.unpack, version=None),
    "take": Operation("indexed", rules.take, impl.take).taking(axis="count"),
    # The inverse of take. Updates apply in order, so with "set" the last of equal indices wins.
    "scatter": Operation("indexed", rules.scatter, impl.scatter).taking(
        axis="count", combine="set|add|mul|maximum|minimum"
    ),
    "cumsum": Operation("sequential", rules.cumsum, impl.cumsum).taking(axis="count"),
    "argsort": Operation("sequential", rules.argsort, impl.argsort).taking(axis="count", descending="flag"),
}

# `control` describes these. The interpreter runs all but the last itself, since they give no array.
CONTROL: dict[str, Operation] = {
    "if": Operation("control", control.if_, NotImplemented).taking(
        then="region", otherwise="region", shapes="size[][]", dims="name[]"
    ),
    "while": Operation("control", control.while_, NotImplemented).taking(
        body="region", carried="count", count="size?", counter="name", turns="name?", dims="name[]"
    ),
    "size_of": Operation("control", control.size_of, NotImplemented).taking(dims="name[]"),
    "host": Operation("control", control.host, NotImplemented, version=None),
    "result": Operation("control", control.result, lambda values, index: values[index]).taking(index="count"),
}

# Only the CPU runs these, each by a schedule of its own.
ROUTINES: dict[str, Operation] = {
    # The gradient of a 3x3 convolution's weights, as [parts to be summed, channels, taps, outputs]. Rewrites make it.
    "filter_gradient": Operation("sequential", rules.filter_gradient, impl.filter_gradient, version=None),
    # What a decoder needs on packed weights and a paged cache.
    "slice_rows": Operation("sequential", panels.slices_type, NotImplemented, version=None),
    "panel_product": Operation("contraction", panels.product_type, NotImplemented, version=None),
    "panel_lookup": Operation("sequential", panels.lookup_type, NotImplemented, version=None),
    "remember": Operation("sequential", paged.remember_type, NotImplemented, version=None),
    "recall": Operation("sequential", paged.recall_type, NotImplemented, version=None),
    "join_parts": Operation("sequential", paged.join_type, NotImplemented, version=None),
}

# Primitives and composites by name; `composites` adds its own.
OPERATIONS = PRIMITIVES | CONTROL | ROUTINES

# The pointwise operations that take many times as long as an addition.
SLOW_OPS = frozenset({"exp", "log", "tanh", "erf", "sin", "cos", "atan", "pow", "fmod", "sqrt", "div"})

# The pointwise operation that each reduction folds with.
REDUCTIONS = {"sum": "add", "prod": "mul", "max": "maximum", "min": "minimum"}
