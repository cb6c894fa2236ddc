"""Helps for tests of tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from hybrid.core.devices import DeviceLike
from hybrid.ir.base import dtypes
from hybrid.ir.base.dtypes import DType
from hybrid.ir.base.errors import ArgumentError
from hybrid.ops.creation import tensor
from hybrid.ops.promotion import finfo
from hybrid.ops.sampling import rand, randint
from hybrid.tensors import Tensor

__all__ = ["assert_close", "make_tensor"]

# Relative and absolute. Other types must be equal.
_TOLERANCES = {"float16": (1e-3, 1e-5), "bfloat16": (1.6e-2, 1e-5), "float32": (1.3e-6, 1e-5), "float64": (1e-7, 1e-7)}


def _pairs(actual: Any, expected: Any, path: str) -> Iterator[tuple[Any, Any, str]]:
    if isinstance(actual, Mapping) and isinstance(expected, Mapping):
        if actual.keys() != expected.keys():
            raise AssertionError(f"The keys differ{path}: {list(actual)} != {list(expected)}")
        keys = list(actual)
    elif all(isinstance(each, Sequence) and not isinstance(each, str) for each in (actual, expected)):
        if len(actual) != len(expected):
            raise AssertionError(f"The lengths differ{path}: {len(actual)} != {len(expected)}")
        keys = list(range(len(actual)))
    else:
        if actual is not None or expected is not None:
            yield actual, expected, path
        return
    for key in keys:
        yield from _pairs(actual[key], expected[key], f"{path or ' at '}[{key!r}]")


def _tensors(actual: Any, expected: Any, allow_subclasses: bool) -> tuple[Tensor, Tensor]:
    both = actual, expected
    if all(isinstance(each, int | float | np.number | np.bool_) for each in both):
        numbers = tensor(np.array(both))
        return numbers[0], numbers[1]
    if allow_subclasses or type(actual) is type(expected):
        if all(isinstance(each, Tensor) for each in both):
            return actual.detach(), expected.detach()
        if all(isinstance(each, np.ndarray) for each in both):
            return tensor(actual), tensor(expected)
    raise ArgumentError(f"cannot compare {type(actual).__name__} with {type(expected).__name__}")


def _mismatch(actual: Tensor, expected: Tensor, rtol: float, atol: float, equal_nan: bool) -> str | None:
    a, b = (each.cpu().double().numpy() for each in (actual, expected))
    if actual.is_floating_point() or expected.is_floating_point() or rtol or atol:
        wrong = ~np.isclose(a, b, rtol, atol, equal_nan)
    else:  # float64 cannot tell all integers apart
        wrong = actual.cpu().numpy() != expected.cpu().numpy()
    if not wrong.any():
        return None
    with np.errstate(all="ignore"):
        worst = np.unravel_index(np.where(wrong, abs(a - b), -1).argmax(), a.shape)
    return (
        f"{wrong.sum()} of {wrong.size} elements are not close (rtol={rtol}, atol={atol}). The greatest difference "
        f"is at index {tuple(map(int, worst))}: {a[worst]} != {b[worst]}"
    )


def assert_close(
    actual: Any,
    expected: Any,
    *,
    allow_subclasses: bool = True,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = False,
    check_device: bool = True,
    check_dtype: bool = True,
    check_stride: bool = False,
    msg: str | Callable[[str], str] | None = None,
) -> None:
    """Raises AssertionError unless `|actual - expected| <= atol + rtol * |expected|` throughout.

    It takes tensors, arrays and numbers, also in sequences and mappings. The default tolerances follow the type.

    >>> hy.testing.assert_close(hy.tensor(0.1) * 3, hy.tensor(0.3))
    """
    if (rtol is None) != (atol is None):
        raise ArgumentError("expected both of rtol and atol, or neither")
    for first, second, path in _pairs(actual, expected, ""):
        a, b = _tensors(first, second, allow_subclasses)
        checks = {"shapes": (True, a.shape, b.shape), "devices": (check_device, a.device, b.device)}
        checks |= {"types": (check_dtype, a.dtype, b.dtype), "strides": (check_stride, a.stride(), b.stride())}
        problem = next((f"The {name} differ: {x} != {y}" for name, (on, x, y) in checks.items() if on and x != y), None)
        defaults = [_TOLERANCES.get(each.dtype.name, (0, 0)) for each in (a, b)]
        relative, absolute = map(max, *defaults) if rtol is None or atol is None else (rtol, atol)
        if problem := problem or _mismatch(a, b, relative, absolute, equal_nan):
            raise AssertionError(msg(problem + path) if callable(msg) else msg or problem + path)


def make_tensor(
    *shape: Any,
    dtype: DType,
    device: DeviceLike,
    low: float | None = None,
    high: float | None = None,
    requires_grad: bool = False,
    noncontiguous: bool = False,
    exclude_zero: bool = False,
) -> Tensor:
    """Uniform draws from `low` up to `high`. These default to -9 and 9, or for integers to -9 (if signed) and 10."""
    sizes = tuple(shape[0] if len(shape) == 1 and isinstance(shape[0], Sequence) else shape)
    if dtype.is_floating_point:
        least, most = finfo(dtype).min, finfo(dtype).max
        low, high = max(-9 if low is None else low, least), min(9 if high is None else high, most)
    else:
        least, most = (0, 1) if dtype is dtypes.bool_ else (np.iinfo(dtype.name).min, np.iinfo(dtype.name).max)
        low = math.ceil(max(-9 if low is None else low, least))
        high = math.ceil(min(10 if high is None else high, most + 1))
    if not low < high:
        raise ArgumentError(f"expected low < high, got {low} and {high}")
    if dtype.is_floating_point:
        share = rand(sizes, dtype=dtypes.float64, device="cpu")
        result = (share * high + (1 - share) * low).to(dtype)
    else:
        result = randint(int(low), int(high), sizes, device="cpu").to(dtype)
    if exclude_zero:
        result = result.masked_fill(result == 0, finfo(dtype).tiny if dtype.is_floating_point else 1)
    result = result.to(device)
    if noncontiguous and result.numel() > 1:
        result = result.repeat_interleave(2, -1)[..., ::2].detach()
    return result.requires_grad_(requires_grad)
