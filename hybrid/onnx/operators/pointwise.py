"""Arithmetic, comparisons, activations and casts."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce

from hybrid.core.dispatch import apply, value_of
from hybrid.ir.base.dtypes import DType, bool_, float64, int64
from hybrid.onnx.element_types import dtype_of
from hybrid.onnx.half_precision import explicitly_converted, rounded, unrounded
from hybrid.onnx.known import Source, import_trace, small_constant
from hybrid.onnx.operators.registry import chosen, one_of, operator
from hybrid.onnx.values import Value
from hybrid.ops import activations, transcendental, trigonometry
from hybrid.ops import pointwise as ops
from hybrid.ops.elementary import copysign
from hybrid.ops.promotion import converted
from hybrid.tensors import Tensor

_FLOAT32_MAX = 3.4028234663852886e38


def _unary(primitive: str) -> Callable[[Tensor], Tensor]:
    return lambda x: apply(primitive, x)


def _binary(primitive: str) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda a, b: apply(primitive, a, b)


def _folded(primitive: str) -> Callable[..., Tensor]:
    return lambda *operands: reduce(_binary(primitive), operands)


for _name in ("Abs", "Atan", "Cos", "Exp", "Neg", "Not", "Relu", "Sigmoid", "Sin", "Sqrt", "Tanh"):
    operator(_name)(_unary(_name.lower()))
for _name in ("Add", "And", "Div", "Mul", "Or", "Sub", "Xor"):
    operator(_name)(_binary(_name.lower()))
for _name in ("And", "Or", "Xor"):
    operator(f"Bitwise{_name}")(_binary(_name.lower()))

operator("BitwiseNot")(_unary("not"))
operator("Equal")(_binary("eq"))
operator("Less")(_binary("lt"))
operator("LessOrEqual")(_binary("le"))
operator("Greater")(lambda a, b: apply("lt", b, a))
operator("GreaterOrEqual")(lambda a, b: apply("le", b, a))
operator("Where")(lambda condition, a, b: apply("where", condition, a, b))
operator("Max")(_folded("maximum"))
operator("Min")(_folded("minimum"))
operator("Sum", widened=True)(_folded("add"))
operator("Mean", widened=True)(lambda *operands: _folded("add")(*operands) / len(operands))
operator("Erf")(lambda x: converted(transcendental.erf(x), x.dtype))
operator("Floor")(ops.floor)
operator("Ceil")(ops.ceil)
operator("Round")(ops.round)
operator("Reciprocal")(ops.reciprocal)
operator("IsNaN")(ops.isnan)
operator("Sign")(lambda x: ops.where(ops.isnan(x), x, ops.sign(x)))
operator("Log1p", widened=True)(lambda x: ops.where(x == 0, x, transcendental.log1p(x)))
operator("Expm1", widened=True)(transcendental.expm1)
operator("Tan", widened=True)(transcendental.tan)
operator("Softsign", widened=True)(activations.softsign)
operator("PRelu")(activations.leaky_relu)
for _name in ("Asin", "Acos", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh"):
    operator(_name, widened=True)(getattr(trigonometry, _name.lower()))


@operator("Pow")
def power(base: Tensor, exponent: Tensor) -> Tensor:
    x, known = unrounded(base), small_constant(exponent)
    if known is not None and known.size == 1 and known.ndim <= base.ndim and known.item() in (2, 3):
        return converted(x * x if known.item() == 2 else x * x * x, base.dtype)
    common = float64 if base.dtype.is_integer and not exponent.dtype.is_integer else x.dtype
    result = apply("pow", converted(x, common), converted(unrounded(exponent), common))
    is_exact = known is not None and (abs(known.astype(float)) <= 1 << 24).all()
    if exponent.dtype.is_integer and not common.is_integer and not is_exact:  # a large odd one becomes an even float
        result = ops.where((exponent & 1) == 1, copysign(result, x), result)
    return converted(result, base.dtype)


@operator("Mod")
def mod(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    if fmod:
        return apply("fmod", a, b)
    rest = ops.remainder(a, b)
    return ops.where(rest == 0, ops.where(b < 0, -rest.abs(), rest.abs()), rest) if a.dtype.kind == "float" else rest


@operator("BitShift")
def bit_shift(x: Tensor, amount: Tensor, *, direction: str) -> Tensor:
    return apply(chosen("direction", direction, {"LEFT": "shl", "RIGHT": "shr"}), x, amount)


@operator("IsInf")
def is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    x = rounded(x)
    return ((x == -math.inf) & bool(detect_negative)) | ((x == math.inf) & bool(detect_positive))


@operator("Clip")
def clip(x: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None, *, opset: int) -> Tensor:
    if opset < 11:
        min, max = -_FLOAT32_MAX if min is None else min, _FLOAT32_MAX if max is None else max
    x = x if min is None else ops.maximum(x, min)
    return x if max is None else ops.minimum(x, max)


@operator("LeakyRelu", widened=True)
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return activations.leaky_relu(x, alpha)


@operator("Shrink", widened=True)
def shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    """The standard's function body would make integers of the attributes first."""
    if x.dtype.is_floating_point:
        return activations.shrink(x, lambd, bias)
    real, whole = converted(x, float64), converted(x, int64)

    def shifted(by: float) -> Tensor:
        """Rounded towards zero, in integers, which stay exact where floats would not."""
        return whole + ops.where(real < -by, math.ceil(by), math.floor(by))

    return converted(ops.where(real < -lambd, shifted(bias), ops.where(real > lambd, shifted(-bias), 0)), x.dtype)


@operator("ThresholdedRelu", widened=True)
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return activations.threshold(x, alpha, 0)


@operator("Elu", widened=True)
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return activations.elu(x, alpha)


@operator("Selu", widened=True)
def selu(x: Tensor, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Tensor:
    return activations.selu(x, alpha, gamma)


@operator("Celu", widened=True)
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return activations.celu(x, alpha)


@operator("HardSigmoid", widened=True)
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return activations.hardsigmoid(x, alpha, beta)


@operator("Softplus", widened=True)
def softplus(x: Tensor) -> Tensor:
    return -activations.logsigmoid(-x)


operator("Mish", widened=True)(activations.mish)
operator("HardSwish", widened=True)(activations.hardswish)


@operator("Swish", widened=True)
def swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return x * (x if alpha == 1 else x * alpha).sigmoid()


@operator("Gelu")
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    one_of("approximate", approximate, "none", "tanh")
    return activations.gelu(x, approximate)


def _cast(x: Tensor, dtype: DType) -> Tensor:
    """ONNX Runtime folds the cast of a constant before it looks at precision, so that one always rounds."""
    y = explicitly_converted(x, dtype)
    return apply("copy", y) if dtype.is_half and import_trace().source(value_of(x)) is Source.CONSTANTS else y


@operator("Cast")
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    """`saturate` and `round_mode` concern only the 8-bit floats."""
    return _cast(x, dtype_of(to))


@operator("CastLike")
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return _cast(x, like.dtype)


@operator("BitCast")
def bit_cast(x: Tensor, *, to: int) -> Tensor:
    dtype = dtype_of(to)
    if bool_ in (x.dtype, dtype) and x.dtype.itemsize == dtype.itemsize:
        return converted(x, dtype)
    return apply("bitcast", x, dtype=dtype)


@operator("Identity", any_values=True)
def identity(x: Value) -> Value:
    return x
