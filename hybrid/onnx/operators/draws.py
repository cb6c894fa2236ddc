"""Random operators. They draw from the program's key, so the numbers are not those of any other runtime."""

from __future__ import annotations

from collections.abc import Sequence

from hybrid.core.dispatch import checked, scalar_tensor
from hybrid.ir.base.dtypes import DType, bool_, float32, int32, int64
from hybrid.ir.base.errors import ShapeError
from hybrid.ir.base.sizes import Shape
from hybrid.onnx.element_types import CODES, dtype_of
from hybrid.onnx.known import fixed_size, import_trace, integers_of, shape_of, small_constant
from hybrid.onnx.limits import check_shape
from hybrid.onnx.operators.registry import one_of, operator
from hybrid.ops import sampling
from hybrid.ops.pointwise import where
from hybrid.ops.promotion import converted
from hybrid.ops.shapes import expand, view
from hybrid.tensors import Tensor


def _note(seed: float | None) -> None:
    if seed is not None:
        import_trace().seeds[seed] = None


def _type(dtype: int | None, like: Tensor) -> DType:
    return like.dtype if dtype is None else dtype_of(dtype)


def _normal(shape: Shape, dtype: DType, *, mean: float = 0.0, scale: float = 1.0, seed: float | None = None) -> Tensor:
    _note(seed)
    check_shape(shape, "its result")
    return sampling.randn(shape, dtype=dtype) * scale + mean


def _uniform(shape: Shape, dtype: DType, *, high: float = 1.0, low: float = 0.0, seed: float | None = None) -> Tensor:
    _note(seed)
    check_shape(shape, "its result")
    return sampling.rand(shape, dtype=dtype) * (high - low) + low


@operator("RandomNormal", options_of=_normal)
def random_normal(*, shape: Sequence[int], dtype: int = 1, **options: float) -> Tensor:
    return _normal(integers_of(shape), dtype_of(dtype), **options)


@operator("RandomNormalLike", options_of=_normal)
def random_normal_like(x: Tensor, *, dtype: int | None = None, **options: float) -> Tensor:
    return _normal(shape_of(x), _type(dtype, x), **options)


@operator("RandomUniform", options_of=_uniform)
def random_uniform(*, shape: Sequence[int], dtype: int = 1, **options: float) -> Tensor:
    return _uniform(integers_of(shape), dtype_of(dtype), **options)


@operator("RandomUniformLike", options_of=_uniform)
def random_uniform_like(x: Tensor, *, dtype: int | None = None, **options: float) -> Tensor:
    return _uniform(shape_of(x), _type(dtype, x), **options)


@operator("Bernoulli")
def bernoulli(chance: Tensor, *, dtype: int | None = None, seed: float | None = None) -> Tensor:
    _note(seed)
    flags = sampling.bernoulli(converted(chance, float32) if chance.dtype.is_half else chance)
    return converted(flags, _type(dtype, chance))


@operator("Multinomial", widened=True, limits="a fixed number of classes")
def multinomial(logits: Tensor, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None) -> Tensor:
    _note(seed)
    one_of("dtype", dtype, CODES[int32], CODES[int64])
    if logits.ndim != 2:
        raise ShapeError(f"expected a matrix with a row for each sample, got shape {list(shape_of(logits))}")
    fixed_size(shape_of(logits)[1], "the number of classes")
    return converted(sampling.multinomial(logits.softmax(1), sample_size, replacement=True), dtype_of(dtype))


@operator("Dropout", widened=True)
def dropout(
    x: Tensor,
    ratio: Tensor | float = 0.5,
    training_mode: Tensor | None = None,
    *,
    seed: int | None = None,
    opset: int,
) -> tuple[Tensor, Tensor]:
    """Before opset 12, `ratio` was an attribute, and there was no training mode."""
    rate = view(converted(ratio, x.dtype), ()) if isinstance(ratio, Tensor) else None
    if training_mode is None or _is_zero(training_mode) or (rate is not None and _is_zero(rate)):
        return x, expand(scalar_tensor(1, bool_ if opset >= 10 else x.dtype), shape_of(x))
    rate = where(view(training_mode, ()), 0.5 if rate is None else rate, scalar_tensor(0, x.dtype))
    rate = checked(rate, (rate >= 0) & (rate < 1), "Dropout: expected a ratio from 0 to below 1")
    kept = _uniform(shape_of(x), x.dtype, seed=seed) >= rate
    return where(kept, x / (1 - rate), 0), kept


def _is_zero(x: Tensor) -> bool:
    return (known := small_constant(x)) is not None and not known.any()
