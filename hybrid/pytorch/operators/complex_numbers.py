"""Complex numbers, as pairs of tensors, and Fourier transforms, as matrix products."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from hybrid.core import dispatch
from hybrid.ir.base import sizes
from hybrid.ir.base.dtypes import DType, float64
from hybrid.ir.base.errors import UnsupportedError
from hybrid.ir.base.sizes import Size
from hybrid.ops import creation, indexing, shapes
from hybrid.ops.einsum import einsum
from hybrid.ops.elementary import atan2, hypot
from hybrid.ops.pointwise import where
from hybrid.ops.products import matmul
from hybrid.ops.promotion import converted
from hybrid.pytorch.operators.registry import ON_COMPLEX, OPERATORS, Examples, operator, operators
from hybrid.pytorch.values import Complex, dtype_of, shape_of
from hybrid.tensors import Tensor

MAX_LENGTH = 1 << 13  # of a transform, whose matrices grow with the square of it


def _parts(x: Any) -> tuple[Any, Any]:
    return (x.real, x.imag) if isinstance(x, Complex | complex) else (x, 0)


def _paired(real: Tensor, imag: Any) -> Complex:
    imag = imag if isinstance(imag, Tensor) else dispatch.scalar_tensor(imag, real.dtype)
    return Complex(*shapes.broadcast_tensors(real, imag))


def _sum(x: Any, y: Any, alpha: Any = 1) -> Complex:
    if isinstance(alpha, complex):
        raise UnsupportedError("a complex alpha is not supported")
    (a, b), (c, d) = _parts(x), _parts(y)
    return _paired(a + c * alpha, b + d * alpha)


def _product(x: Any, y: Any) -> Complex:
    (a, b), (c, d) = _parts(x), _parts(y)
    return _paired(a * c - b * d, a * d + b * c)


def _quotient(x: Any, y: Any) -> Complex:
    c, d = _parts(y)
    if not isinstance(y, Complex | complex):
        return _paired(*_parts(x)).map(lambda part: part / c)
    length: Any = hypot(c, d) if isinstance(y, Complex) else abs(y) or math.nan  # whose square may be out of range
    return _product(x, Complex(c / length, -d / length)).map(lambda part: part / length)


def _polar(length: Tensor, angle: Tensor) -> Complex:
    return Complex(length * angle.cos(), length * angle.sin())


def _converted(x: Any, *targets: Any, dtype: Any = None, **_: Any) -> Any:
    """The interpreter gives the parts their type."""
    real, imag = _parts(x)
    return real if any(isinstance(each, DType | Tensor) for each in (*targets, dtype)) else _paired(real, imag)


def _joined(join: Callable[..., Tensor]) -> Callable[..., Complex]:
    def compute(tensors: Sequence[Any], dim: int) -> Complex:
        pairs = [_paired(*_parts(each)) for each in tensors]
        return Complex(join([each.real for each in pairs], dim), join([each.imag for each in pairs], dim))

    return compute


def _zeros(shape: Sequence[Size], examples: Examples) -> Tensor | Complex:
    part = creation.zeros(shape, dtype=dtype_of(examples.result.dtype.to_real()))
    return Complex(part, part) if examples.result.is_complex() else part


def _copied(x: Tensor | Complex, source: Any, *_: Any, **__: Any) -> Tensor | Complex:
    real, imag = _parts(source)
    real = real if isinstance(real, Tensor) else dispatch.scalar_tensor(real, _parts(x)[0].dtype)
    filled = _paired(real, imag).map(lambda part: shapes.expand(part, shape_of(x)))
    return filled if isinstance(x, Complex) else filled.real


def _scattered(name: str) -> Callable[..., Complex]:
    def compute(x: Complex, part: Complex, *place: Any) -> Complex:
        return Complex(*(OPERATORS[name](*pair, *place) for pair in zip(_parts(x), _parts(part), strict=True)))

    return compute


def _contracted(multiply: Callable[[Tensor, Tensor], Tensor], *operands: Any) -> Complex:
    if len(operands) != 2:
        raise UnsupportedError("of complex numbers, it takes just two operands")
    (a, b), (c, d) = (_parts(_paired(*_parts(each))) for each in operands)
    return Complex(multiply(a, c) - multiply(b, d), multiply(a, d) + multiply(b, c))


def _transformed(x: Complex, dim: int, length: Size, count: Size, normalization: int, forward: bool) -> Complex:
    """The first `count` terms of a transform of `length`, to which `x` is padded with zeros."""
    if isinstance(length, int) and length > MAX_LENGTH:
        raise UnsupportedError(f"a Fourier transform of length {length} is past the limit of {MAX_LENGTH}")
    shape = (shape_of(x)[dim], count)
    turns = converted((indexing.positions(shape, 0) * indexing.positions(shape, 1)).fmod(length), float64) / length
    scale = dispatch.scalar_tensor(length, float64) ** (-normalization / 2)
    waves = _polar(scale, turns * (-2 * math.pi if forward else 2 * math.pi)).map(lambda w: converted(w, x.real.dtype))
    x = x.map(lambda part: shapes.movedim(part, dim, -1))
    result = Complex(x.real @ waves.real - x.imag @ waves.imag, x.real @ waves.imag + x.imag @ waves.real)
    return result.map(lambda part: shapes.movedim(part, -1, dim))


@operator("_fft_c2c")
def _complex_to_complex(x: Complex, dims: Sequence[int], normalization: int, forward: bool) -> Complex:
    for dim in dims:
        x = _transformed(x, dim, shape_of(x)[dim], shape_of(x)[dim], normalization, forward)
    return x


@operator("_fft_r2c")
def _real_to_complex(x: Tensor, dims: Sequence[int], normalization: int, onesided: bool) -> Complex:
    length = shape_of(x)[dims[-1]]
    count = length // 2 + 1 if onesided else length
    result = _transformed(Complex(x, creation.zeros_like(x)), dims[-1], length, count, normalization, True)
    return _complex_to_complex(result, dims[:-1], normalization, True)


@operator("_fft_c2r")
def _complex_to_real(x: Complex, dims: Sequence[int], normalization: int, length: Size) -> Tensor:
    """A term stands for its mirror image too, unless it is its own."""
    axis = shapes.axis_of(dims[-1], x.real.ndim)
    count = sizes.minimum(shape_of(x)[axis], length // 2 + 1)
    x = _complex_to_complex(x.map(lambda part: part.narrow(axis, 0, count)), dims[:-1], normalization, False)
    term = indexing.positions(shape_of(x), axis)
    x = x.map(lambda part: where((term == 0) | (term * 2 == length), part, part * 2))
    return _transformed(x, axis, length, length, normalization, False).real


_OF_COMPLEX: dict[str, Callable[..., Any]] = {
    "view_as_real": lambda x: shapes.stack([x.real, x.imag], -1),
    "real": lambda x: _parts(x)[0],
    "imag": lambda x: x.imag,
    "_conj": lambda x: Complex(x.real, -x.imag),
    "angle": lambda x: atan2(_paired(*_parts(x)).imag, _parts(x)[0]),
    "_fft_c2c": _complex_to_complex,
    "_fft_c2r": _complex_to_real,
}
operators({"view_as_complex": lambda x: Complex(*x.unbind(-1)), "complex": _paired, "polar": _polar, **_OF_COMPLEX})
ON_COMPLEX.update(
    _OF_COMPLEX,
    add=_sum,
    sub=lambda x, y, alpha=1: _sum(x, y, -alpha),
    rsub=lambda x, y, alpha=1: _sum(y, x, -alpha),
    mul=_product,
    div=_quotient,
    reciprocal=lambda x: _quotient(1, x),
    abs=lambda x: hypot(x.real, x.imag),
    exp=lambda x: _polar(x.real.exp(), x.imag),
    cat=_joined(shapes.cat),
    stack=_joined(shapes.stack),
    zeros=lambda shape, examples, **_: _zeros(shape, examples),
    new_zeros=lambda x, shape, examples, **_: _zeros(shape, examples),
    zeros_like=lambda x, examples, **_: _zeros(shape_of(x), examples),
    copy=_copied,
    fill=_copied,
    slice_scatter=_scattered("slice_scatter"),
    select_scatter=_scattered("select_scatter"),
    einsum=lambda equation, operands, path=None: _contracted(partial(einsum, equation), *operands),
    **dict.fromkeys(("matmul", "mm", "bmm"), partial(_contracted, matmul)),
    sym_size=lambda x, dim: shape_of(x)[dim],
    _assert_tensor_metadata=lambda *_, **__: None,
    **dict.fromkeys(("_to_copy", "to", "type_as", "prims.convert_element_type"), _converted),
)
