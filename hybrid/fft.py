"""Discrete Fourier transforms. They are products with small matrices, so they have gradients, and they compile.

`norm` says which direction divides by the length: the inverse ("backward", the default), the transform ("forward"), or
each by its square root ("ortho"). `n` and `s` crop the signal, or pad it with zeros.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from hybrid.complex_numbers.arithmetic import conj, matmul, mul
from hybrid.complex_numbers.pairs import ComplexTensor, as_complex, view_as_real
from hybrid.core import casting, dispatch
from hybrid.ir.base.dtypes import Array, float32, float64
from hybrid.ir.base.errors import ArgumentError, DTypeError, ShapeError
from hybrid.ops import creation, indexing, padding, shapes
from hybrid.ops.promotion import get_default_dtype

if TYPE_CHECKING:
    from hybrid.tensors import Tensor

__all__ = [
    "fft", "fft2", "fftfreq", "fftn", "fftshift", "hfft", "ifft", "ifft2", "ifftn", "ifftshift", "ihfft", "irfft",
    "irfft2", "irfftn", "rfft", "rfft2", "rfftfreq", "rfftn",
]  # fmt: skip

Signal: TypeAlias = "Tensor | ComplexTensor"
Ints: TypeAlias = Sequence[int] | None

_LARGEST_MATRIX = 128


@functools.lru_cache(maxsize=32)
def _roots(rows: int, columns: int, n: int) -> Array:
    """The nth root of unity, to the power of each row times each column."""
    roots: Array = np.exp(-2j * np.pi / n * (np.outer(np.arange(rows), np.arange(columns)) % n))
    for part in (roots.real, roots.imag):
        part[abs(part) < 1e-15] = 0
    return roots


def _constant(array: Array, like: Any) -> ComplexTensor:
    dtype = like.real.dtype
    return ComplexTensor(*(creation.tensor(x, dtype=dtype, device=like.device) for x in (array.real, array.imag)))


def _resized(x: Any, n: int) -> Any:
    if isinstance(x, ComplexTensor):
        return x.each(lambda part: _resized(part, n))
    return padding.pad(x, [*[(0, 0)] * (x.ndim - 1), (0, n - x._type.shape[-1])])


def _transformed(x: Any, n: int) -> Any:
    """Along the last axis. A long transform is split into two sets of short ones, as by Cooley and Tukey."""
    if n <= _LARGEST_MATRIX:
        return matmul(x, _constant(_roots(n, n, n), x))
    factors = [each for each in range(2, _LARGEST_MATRIX + 1) if n % each == 0]
    if not factors:
        return _by_convolution(x, n)
    rows = min(factors, key=lambda each: abs(each * each - n))
    columns: Any = mul(
        _transformed(x.unflatten(-1, (rows, n // rows)).mT, rows), _constant(_roots(n // rows, rows, n), x)
    )
    return _transformed(columns.mT, n // rows).mT.flatten(-2)


def _by_convolution(x: Any, n: int) -> Any:
    """Bluestein's way, for a length without small factors."""
    room, steps = 1 << (2 * n - 2).bit_length(), np.arange(n)
    chirp, response = np.exp(-1j * np.pi / n * (steps * steps % (2 * n))), np.zeros(room, complex)
    response[steps] = response[-steps] = chirp.conj()
    spectrum = mul(_transformed(_resized(mul(x, _constant(chirp, x)), room), room), _constant(np.fft.fft(response), x))
    return mul(conj(_transformed(conj(spectrum), room)[..., :n]), _constant(chirp / room, x))


def _floating(x: Any) -> Any:
    if isinstance(x, ComplexTensor):
        return x
    if not dispatch.is_tensor(x) or x.dtype.is_half:
        raise DTypeError(f"expected a tensor that is not of 16 bits, got {getattr(x, 'dtype', type(x).__name__)}")
    return x if x.dtype in (float32, float64) else x.to(get_default_dtype())


def _length(x: Any, n: int | None, dim: int) -> int:
    if (length := operator.index(x.shape[shapes.axis_of(dim, x.ndim)] if n is None else n)) < 1:
        raise ShapeError(f"expected a transform of 1 or more points, got {length}")
    return length


def _along(x: Any, n: int | None, dim: int, norm: str | None, inverse: bool) -> Any:
    if norm not in (None, "backward", "forward", "ortho"):
        raise ArgumentError(f"norm: expected 'backward', 'forward' or 'ortho', got {norm!r}")
    x = _floating(x)
    n, x = _length(x, n, dim), x.movedim(dim, -1)
    with casting.using(None):
        y = _transformed(_resized(conj(x) if inverse and isinstance(x, ComplexTensor) else x, n), n)
    scale = n**-0.5 if norm == "ortho" else 1 / n if inverse != (norm == "forward") else 1
    return ComplexTensor(y.real * scale, y.imag * (-scale if inverse else scale)).movedim(-1, dim)


def fft(input: Signal, n: int | None = None, dim: int = -1, norm: str | None = None) -> Any:
    """The transform along one axis.

    >>> hy.fft.fft(hy.tensor([1.0, 1.0])).real
    tensor([2., 0.])
    """
    return _along(input, n, dim, norm, inverse=False)


def ifft(input: Signal, n: int | None = None, dim: int = -1, norm: str | None = None) -> Any:
    """The inverse of `fft`."""
    return _along(input, n, dim, norm, inverse=True)


def _half(name: str, x: Tensor, n: int | None, dim: int, norm: str | None, inverse: bool) -> Any:
    if isinstance(x, ComplexTensor):
        raise DTypeError(f"{name}: expected a real tensor, got {x.dtype}")
    whole = _along(x, n, dim, norm, inverse)
    n, half = whole.shape[dim], whole.narrow(dim, 0, whole.shape[dim] // 2 + 1)
    is_real = indexing.positions(half.real._type.shape, shapes.axis_of(dim, x.ndim)) * 2 % n == 0
    return ComplexTensor(half.real, half.imag.masked_fill(is_real, 0))  # exactly, or their angles would be -pi or pi


def rfft(input: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> Any:
    """The transform of a real signal at its `n // 2 + 1` frequencies from 0 up. The others mirror those."""
    return _half("rfft", input, n, dim, norm, inverse=False)


def ihfft(input: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> Any:
    """The inverse of `hfft`."""
    return _half("ihfft", input, n, dim, norm, inverse=True)


def _of_mirrored(x: Any, n: int | None, dim: int, norm: str | None, inverse: bool) -> Tensor:
    z: Any = as_complex(_floating(x))
    n = _length(z, 2 * (_length(z, None, dim) - 1) if n is None else n, dim)
    counts = [1 if 2 * position in (0, n) else 2 for position in range(n // 2 + 1)]  # a mirror image doubles each
    z = mul(_resized(z.movedim(dim, -1), len(counts)), z.real.new_tensor(counts))
    return _along(z, n, -1, norm, inverse).real.movedim(-1, dim)  # type: ignore[no-any-return]


def irfft(input: Signal, n: int | None = None, dim: int = -1, norm: str | None = None) -> Tensor:
    """The inverse of `rfft`. A signal of odd length needs that length as `n`."""
    return _of_mirrored(input, n, dim, norm, inverse=True)


def hfft(input: Signal, n: int | None = None, dim: int = -1, norm: str | None = None) -> Tensor:
    """The transform, which is real, of a signal that is the given half and its conjugate mirror image."""
    return _of_mirrored(input, n, dim, norm, inverse=False)


def _axes(x: Any, s: Ints, dim: int | Ints) -> list[tuple[int | None, int]]:
    """The length and the axis of each transform. A length of -1 is the default one."""
    dims = range(-(x.ndim if s is None else len(s)), 0) if dim is None else [dim] if isinstance(dim, int) else dim
    axes = [shapes.axis_of(each, x.ndim) for each in dims]
    if not axes or len(set(axes)) != len(axes) or (s is not None and len(s) != len(axes)):
        raise ArgumentError(f"expected distinct dims, and a length for each if any, got dim={dim} and s={s}")
    return [(None if s is None or s[at] == -1 else s[at], axis) for at, axis in enumerate(axes)]


def _in_turn(transform: Callable[..., Any], x: Any, axes: Sequence[tuple[int | None, int]], norm: str | None) -> Any:
    return functools.reduce(lambda signal, axis: transform(signal, *axis, norm), axes, x)


def fftn(input: Signal, s: Ints = None, dim: int | Ints = None, norm: str | None = None) -> Any:
    """`fft` along each of several axes, by default all."""
    return _in_turn(fft, input, _axes(input, s, dim), norm)


def ifftn(input: Signal, s: Ints = None, dim: int | Ints = None, norm: str | None = None) -> Any:
    """The inverse of `fftn`."""
    return _in_turn(ifft, input, _axes(input, s, dim), norm)


def rfftn(input: Tensor, s: Ints = None, dim: int | Ints = None, norm: str | None = None) -> Any:
    """`rfft` along the last of several axes, and `fft` along the others."""
    *others, last = _axes(input, s, dim)
    return _in_turn(fft, rfft(input, *last, norm), others, norm)


def irfftn(input: Signal, s: Ints = None, dim: int | Ints = None, norm: str | None = None) -> Tensor:
    """The inverse of `rfftn`."""
    *others, last = _axes(input, s, dim)
    return irfft(_in_turn(ifft, input, others, norm), *last, norm)


def fft2(input: Signal, s: Ints = None, dim: Ints = (-2, -1), norm: str | None = None) -> Any:
    """`fftn` along the last two axes."""
    return fftn(input, s, dim, norm)


def ifft2(input: Signal, s: Ints = None, dim: Ints = (-2, -1), norm: str | None = None) -> Any:
    """The inverse of `fft2`."""
    return ifftn(input, s, dim, norm)


def rfft2(input: Tensor, s: Ints = None, dim: Ints = (-2, -1), norm: str | None = None) -> Any:
    """`rfftn` along the last two axes."""
    return rfftn(input, s, dim, norm)


def irfft2(input: Signal, s: Ints = None, dim: Ints = (-2, -1), norm: str | None = None) -> Tensor:
    """The inverse of `rfft2`."""
    return irfftn(input, s, dim, norm)


def fftfreq(n: int, d: float = 1.0, **options: Any) -> Tensor:
    """The frequency at each position of `fft`'s result, for samples that lie `d` apart."""
    return creation.tensor(np.fft.fftfreq(n, d).tolist(), **options)


def rfftfreq(n: int, d: float = 1.0, **options: Any) -> Tensor:
    """The frequency at each position of `rfft`'s result, for samples that lie `d` apart."""
    return creation.tensor(np.fft.rfftfreq(n, d).tolist(), **options)


def _shifted(x: Any, dim: int | Ints, sign: int) -> Any:
    axes = [axis for _, axis in _axes(x, None, dim)]
    return x.roll([sign * (x.shape[axis] // 2) for axis in axes], axes)


def fftshift(input: Signal, dim: int | Ints = None) -> Any:
    """Rolls the axes so that the frequency 0 is in the middle."""
    return _shifted(input, dim, 1)


def ifftshift(input: Signal, dim: int | Ints = None) -> Any:
    """The inverse of `fftshift`."""
    return _shifted(input, dim, -1)


def _framing(x: Any, n_fft: int, hop_length: int | None, win_length: int | None, window: Any) -> tuple[int, Tensor]:
    """The step from frame to frame, and the window in the middle of a frame of zeros."""
    hop, length = n_fft // 4 if hop_length is None else hop_length, n_fft if win_length is None else win_length
    if hop < 1 or not 0 < length <= n_fft:
        raise ArgumentError(f"expected hop_length >= 1 and win_length from 1 to {n_fft}, got {hop} and {length}")
    window = x.real.new_ones(length) if window is None else window
    shapes.require_shape("window", window, (length,))
    return hop, padding.pad(window, [((n_fft - length) // 2, (n_fft - length + 1) // 2)])


def stft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
) -> Any:
    """The transform of each frame of a real signal or a batch of them, as [..., frequencies, frames].

    `center` first pads each end by half a frame.

    >>> hy.stft(hy.ones(64), 16, window=hy.hann_window(16), return_complex=True).shape
    (9, 17)
    """
    if isinstance(input, ComplexTensor) or input.ndim not in (1, 2) or return_complex is None:
        raise ArgumentError("stft: expected a real tensor of 1 or 2 axes, and return_complex")
    hop, window = _framing(input, n_fft, hop_length, win_length, window)
    if center and pad_mode == "constant":
        input = padding.pad(input, [*[(0, 0)] * (input.ndim - 1), (n_fft // 2, n_fft // 2)])
    elif center:
        input = padding.padded_with_own(input, input.ndim - 1, n_fft // 2, n_fft // 2, pad_mode)
    transform = fft if onesided is False else rfft
    spectra = transform(input.unfold(-1, n_fft, hop) * window, norm="ortho" if normalized else None).mT
    return spectra if return_complex else view_as_real(spectra).clone()


def istft(
    input: ComplexTensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
) -> Tensor:
    """The real signal whose `stft` is nearest to the input. `length` crops it, or pads it with zeros."""
    if not isinstance(input, ComplexTensor) or input.ndim not in (2, 3):
        raise ArgumentError("istft: expected a complex tensor of 2 or 3 axes")
    if input.shape[-2] != (n_fft // 2 + 1 if onesided or (onesided is None and input.shape[-2] != n_fft) else n_fft):
        raise ShapeError(f"istft: {input.shape[-2]} frequencies do not fit n_fft={n_fft} with onesided={onesided}")
    hop, window = _framing(input, n_fft, hop_length, win_length, window)
    frames = irfft(input.mT, n_fft, norm="ortho" if normalized else None) * window
    extent, start = n_fft + hop * (frames.shape[-2] - 1), n_fft // 2 * center
    count = extent - 2 * start if length is None else min(length, extent - start)

    def overlapped(x: Tensor) -> Tensor:
        whole = dispatch.apply("overlap_add", x, axis=x.ndim - 2, extent=extent, stride=hop, dilation=1)
        return whole.narrow(-1, start, count)

    signal, weights = overlapped(frames), overlapped(window.square().expand(frames.shape[-2:]))
    signal = dispatch.checked(signal, weights.abs() >= 1e-11, "istft: these windows leave part of the signal uncovered")
    return _resized(signal / weights, count if length is None else length)  # type: ignore[no-any-return]
