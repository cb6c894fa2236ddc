"""Making tensors, random ones included."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from hybrid.core import dispatch
from hybrid.ir.base import sizes
from hybrid.ir.base.dtypes import DType, bool_, float64, int64
from hybrid.ir.base.sizes import Size, Sym
from hybrid.nn import functional as F
from hybrid.ops import creation, sampling
from hybrid.ops.pointwise import where
from hybrid.ops.promotion import converted
from hybrid.ops.shapes import expand
from hybrid.pytorch.operators.registry import Examples, operator, operators
from hybrid.pytorch.sizes import NUMBERS, as_operand, simplified
from hybrid.pytorch.values import dtype_of, shape_of
from hybrid.tensors import Tensor


def _filled(names: str, shape_at: int | None, value: Any) -> None:
    """`value` is a number, or a function of the arguments. The first argument is the model, or one gives the shape."""

    @operator(names, examples=True)
    def fill(*args: Any, examples: Examples, dtype: DType | None = None) -> Tensor:
        number, dtype = as_operand(value(*args) if callable(value) else value), dtype_of(examples.result.dtype)
        scalar = converted(number, dtype) if isinstance(number, Tensor) else dispatch.scalar_tensor(number, dtype)
        return expand(scalar, shape_of(args[0]) if shape_at is None else args[shape_at])


# What PyTorch leaves undefined is 0.
_filled("zeros.default empty.memory_format empty_strided empty_permuted", 0, 0)
_filled("zeros_like empty_like zero", None, 0)
_filled("new_zeros new_empty new_empty_strided", 1, 0)
_filled("ones.default", 0, 1)
_filled("ones_like", None, 1)
_filled("new_ones", 1, 1)
_filled("full.default", 0, lambda shape, value: value)
_filled("full_like fill", None, lambda x, value: value)
_filled("new_full", 1, lambda x, shape, value: value)


@operator("scalar_tensor", examples=True)
def _scalar_tensor(value: Any, examples: Examples, dtype: DType | None = None) -> Tensor:
    return dispatch.scalar_tensor(as_operand(value), dtype_of(examples.result.dtype))


@operator("arange.start arange.start_step")
def _arange(start: Any, end: Any, step: Any = 1, dtype: DType | None = None) -> Tensor:
    if dtype is int64:  # for narrower types, PyTorch counts with the fractions
        start, end, step = (x if isinstance(x, int | Sym) else NUMBERS["trunc"](x) for x in (start, end, step))
    start, end, step = (int(x) if isinstance(x, float) and x.is_integer() else x for x in (start, end, step))
    if all(isinstance(each, int | Sym) for each in (start, end, step)):
        backward = isinstance(step, int) and step < 0
        count = sizes.ceildiv(start - end, -step) if backward else sizes.ceildiv(end - start, step)
        values = dispatch.apply("iota", length=simplified(sizes.maximum(count, 0)))
        return values if (start, step) == (0, 1) else values * step + start
    count = NUMBERS["ceil"](NUMBERS["truediv"](NUMBERS["sub"](end, start), step))
    if dtype and not dtype.is_floating_point:  # PyTorch counts in that type
        start, step = NUMBERS["trunc"](start), NUMBERS["trunc"](step)
    return converted(dispatch.apply("iota", length=sizes.maximum(count, 0)), float64).mul(step).add(start)


@operator("linspace.default")
def _linspace(start: Any, end: Any, steps: Size, dtype: DType | None = None) -> Tensor:
    places = converted(dispatch.apply("iota", length=steps), float64)
    start, end = (dispatch.scalar_tensor(each, float64) for each in (start, end))
    if dtype and dtype.is_integer:
        start, end = start.trunc(), end.trunc()
    step = (end - start) / sizes.maximum(steps - 1, 1)
    return where(places * 2 < steps, start + step * places, end - step * (-places + (steps - 1)))


@operator("native_dropout")
def _native_dropout(x: Tensor, p: float, training: bool | None) -> Sequence[Tensor]:
    if training is False:
        return x, creation.ones(shape_of(x), dtype=bool_)
    kept = sampling.rand(shape_of(x)) >= p
    return x * (converted(kept, x.dtype) * (1 / (1 - p) if p < 1 else 0)), kept


@operator("feature_dropout")
def _feature_dropout(x: Tensor, p: float, training: bool) -> Tensor:
    return x * F.dropout(x.new_ones(*shape_of(x)[:2], *[1] * (x.ndim - 2)), p) if training else x


def _drawn(draw: Any) -> Any:
    return lambda x, dtype=None: draw(shape_of(x), dtype=dtype or x.dtype)


operators(
    {
        "arange.default": lambda end, dtype=None: _arange(0, end, 1, dtype),
        "prims.iota": lambda count, start, step, **_: dispatch.apply("iota", length=count) * step + start,
        "eye": creation.eye,
        "rand.default": sampling.rand,
        "randn.default": sampling.randn,
        "randperm.default": sampling.randperm,
        "randint.default randint.low": sampling.randint,
        "rand_like.default": _drawn(sampling.rand),
        "randn_like.default": _drawn(sampling.randn),
        "uniform": lambda x, low, high: _drawn(sampling.rand)(x) * (high - low) + low,
        "normal_functional": lambda x, mean, std: _drawn(sampling.randn)(x) * std + mean,
        "exponential": lambda x, rate: (-_drawn(sampling.rand)(x)).log1p() / -rate,
        "bernoulli.default": sampling.bernoulli,
        "bernoulli.p": lambda x, p: sampling.rand(shape_of(x)) < p,
        "multinomial": sampling.multinomial,
        "dropout": F.dropout,
    }
)
