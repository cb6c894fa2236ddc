"""Window functions, which taper a frame of a signal."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from hybrid.ir.base.dtypes import Array
from hybrid.ir.base.errors import ArgumentError
from hybrid.ops import creation
from hybrid.ops.promotion import get_default_dtype

if TYPE_CHECKING:
    from hybrid.tensors import Tensor


def _window(symmetric: Callable[[int], Array], length: int, periodic: bool, options: dict[str, Any]) -> Tensor:
    if length < 0:
        raise ArgumentError(f"expected a window length >= 0, got {length}")
    weights = symmetric(length + (periodic and length > 1))[:length]
    dtype = options.pop("dtype", None) or get_default_dtype()
    return creation.tensor(weights, dtype=dtype, **options)


def hann_window(window_length: int, periodic: bool = True, **options: Any) -> Tensor:
    """Hann's window. A periodic one is a symmetric one without its last point."""
    return _window(np.hanning, window_length, periodic, options)


def hamming_window(
    window_length: int, periodic: bool = True, alpha: float = 0.54, beta: float = 0.46, **options: Any
) -> Tensor:
    """Hamming's window, `alpha - beta * cos`."""
    return _window(
        lambda n: alpha - beta + 2 * beta * np.hanning(n) if n > 1 else np.ones(n), window_length, periodic, options
    )


def bartlett_window(window_length: int, periodic: bool = True, **options: Any) -> Tensor:
    """The triangular window."""
    return _window(np.bartlett, window_length, periodic, options)


def blackman_window(window_length: int, periodic: bool = True, **options: Any) -> Tensor:
    """Blackman's window."""
    return _window(np.blackman, window_length, periodic, options)


def kaiser_window(window_length: int, periodic: bool = True, beta: float = 12.0, **options: Any) -> Tensor:
    """Kaiser's window."""
    return _window(lambda n: np.kaiser(n, beta), window_length, periodic, options)
