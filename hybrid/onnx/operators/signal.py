"""Fourier transforms, as products with their matrices: for the short frames of speech models that is fast."""

from __future__ import annotations

import numpy as np

from hybrid.core.dispatch import from_array
from hybrid.ir.base.errors import FormatError, UnsupportedError
from hybrid.onnx.element_types import dtype_of
from hybrid.onnx.known import Fixed, fixed_size, float_of, integer_of, one_size_of, shape_of
from hybrid.onnx.limits import MAX_LIST
from hybrid.onnx.operators.registry import one_of, operator
from hybrid.ops import spatial
from hybrid.ops.shapes import axis_of, movedim, strided, view
from hybrid.tensors import Tensor

_LIMITS = f"a fixed length of up to {MAX_LIST}"


def _checked_length(length: int) -> int:
    if not 0 < length <= MAX_LIST:
        raise UnsupportedError(f"expected a length from 1 to {MAX_LIST}, got {length}")
    return length


def _transformed(x: Tensor, length: int, inverse: bool, onesided: bool) -> Tensor:
    """Along the last axis but one. The last holds a real part, or a real and an imaginary one."""
    *outer, given, parts = shape_of(x)
    one_of("the size of the last axis", parts, 1, 2)
    half = _checked_length(length) // 2 + 1
    used = min(fixed_size(given, "a signal's length"), half if inverse and onesided else length)
    source, target = np.arange(used)[:, None], np.arange(half if onesided and not inverse else length)
    turns = source * target % length / length
    # Exporters spell a phase with atan(imag / real), which is NaN at 0 / 0, and -pi for a negative real number.
    # So real frequencies lean to the side of +pi, by less than rounding, and the sine of a half turn stays off 0.
    angles = 2 * np.pi * turns + (0 if inverse else 64 * float(np.finfo(x.dtype.numpy).eps) ** 2)
    cos, sin = np.cos(angles), np.sin(angles)
    sin = sin if inverse else -sin
    matrix = np.array([[cos, sin], [-sin, cos]]).transpose(2, 0, 3, 1)[:, :parts] / (length if inverse else 1)
    if inverse and onesided:  # each frequency stands for its mirror image too, unless it is its own
        matrix = matrix[..., :1] * np.where(2 * source % length == 0, 1, 2)[..., None, None]
    rows = view(strided(x, x.ndim - 2, 0, used), *outer, used * parts)
    y = rows @ from_array(matrix.reshape(used * int(matrix.shape[1]), -1).astype(x.dtype.numpy))
    return view(y, *outer, *matrix.shape[2:])


@operator("DFT", widened=True, limits=_LIMITS)
def dft(
    x: Tensor,
    dft_length: Fixed | None = None,
    axis: Fixed | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
    opset: int,
) -> Tensor:
    along = axis_of((1 if opset < 20 else -2) if axis is None else integer_of(axis), x.ndim)
    if along == x.ndim - 1:
        raise FormatError("the last axis holds the parts of complex numbers, and cannot be transformed")
    given = shape_of(x)[along]
    length = one_size_of(dft_length) if dft_length is not None else 2 * (given - 1) if inverse and onesided else given
    y = _transformed(movedim(x, along, -2), fixed_size(length, "a transform's length"), bool(inverse), bool(onesided))
    return movedim(y, -2, along)


@operator("STFT", widened=True, limits=_LIMITS)
def stft(
    x: Tensor, frame_step: Fixed, window: Tensor | None = None, frame_length: Fixed | None = None, *, onesided: int = 1
) -> Tensor:
    x = x.unsqueeze(-1) if x.ndim == 2 else x  # PyTorch leaves out the last axis of a real signal
    default = shape_of(x)[1] if window is None else shape_of(window)[0]
    length = fixed_size(default if frame_length is None else one_size_of(frame_length), "a frame's length")
    frames = spatial.patches(x, 1, [length], [integer_of(frame_step)], [1])
    return _transformed((frames if window is None else frames * window).mT, length, False, bool(onesided))


@operator("MelWeightMatrix")
def mel_weight_matrix(
    num_mel_bins: Fixed,
    dft_length: Fixed,
    sample_rate: Fixed,
    lower_edge_hertz: Fixed,
    upper_edge_hertz: Fixed,
    *,
    output_datatype: int = 1,
) -> Tensor:
    bands, length = _checked_length(integer_of(num_mel_bins)), _checked_length(integer_of(dft_length))
    low, high = (2595 * np.log10(1 + float_of(edge) / 700) for edge in (lower_edge_hertz, upper_edge_hertz))
    hertz = 700 * (10 ** (np.linspace(low, high, bands + 2, endpoint=False) / 2595) - 1)
    corners = (length + 1) * hertz // integer_of(sample_rate)
    bins, left, peak, right = np.arange(length // 2 + 1)[:, None], corners[:-2], corners[1:-1], corners[2:]
    slopes = np.where(bins < peak, (bins - left) / (peak - left), (right - bins) / (right - peak))
    weights = np.where(bins == peak, 1, np.where((left < bins) & (bins < right), slopes, 0))
    return from_array(weights.astype(dtype_of(output_datatype).numpy))
