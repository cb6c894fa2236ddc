"""Random tensors."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from hybrid.core import devices, dispatch, fused, layout, shortcuts
from hybrid.core.devices import DeviceLike
from hybrid.core.generator import Generator, next_key
from hybrid.core.storage import Storage
from hybrid.core.traced_size import as_shape
from hybrid.ir.base.dtypes import DType, as_dtype, float32, float64, int64, is_integer, uint64
from hybrid.ir.base.errors import ArgumentError, DTypeError, ShapeError
from hybrid.ir.base.sizes import Shape, product
from hybrid.ops import creation, pointwise, reductions
from hybrid.ops.formats import MemoryFormat, order_for
from hybrid.ops.promotion import get_default_dtype

if TYPE_CHECKING:
    from hybrid.tensors import Tensor

_WORD = 1 << 32


def _draw(op: str, shape: Shape, dtype: DType, generator: Generator | None, device: DeviceLike) -> Tensor:
    count = product(shape)
    if any(isinstance(size, int) and size < 0 for size in shape) or (isinstance(count, int) and count > _WORD):
        raise ShapeError(f"expected a shape of 0 to 2**32 elements for one random draw, got {list(shape)}")
    key = devices.moved(next_key(generator), device)
    drawn = shortcuts.call(_drawn, (key, op, shape, dtype))
    return dispatch.over(Storage(dispatch.value_of(drawn), drawn._type, drawn._storage.owner), drawn._type)


def _drawn(key: Tensor, op: str, shape: Shape, dtype: DType) -> Tensor:
    return _random(key[:0].expand(product(shape), 0), key, op, dtype).view(shape)


@fused.fused(lambda position, rank: () if position else (0,), lambda empty, *_: 8 * empty.shape[0])
def _random(empty: Tensor, key: Tensor, op: str, dtype: DType) -> Tensor:
    """The count comes as the size of a tensor without elements, so that one program serves every count."""
    return dispatch.apply(op, key, count=empty._type.shape[0], dtype=dtype)


def _floating(dtype: DType | None) -> DType:
    dtype = get_default_dtype() if dtype is None else as_dtype(dtype)
    if not dtype.is_floating_point:
        raise DTypeError(f"expected a floating-point type, got {dtype}; randint draws integers")
    return dtype


def rand(
    *size: Any,
    generator: Generator | None = None,
    dtype: DType | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """A tensor of these sizes, drawn evenly from 0 to below 1."""
    return _draw("random_uniform", as_shape(size), _floating(dtype), generator, device).requires_grad_(requires_grad)


def randn(
    *size: Any,
    generator: Generator | None = None,
    dtype: DType | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """A tensor of these sizes, drawn from the normal distribution with mean 0 and variance 1.

    >>> hy.randn(2, 3).shape
    (2, 3)
    """
    return _draw("random_normal", as_shape(size), _floating(dtype), generator, device).requires_grad_(requires_grad)


def randint(
    low: Any = 0,
    high: Any = None,
    size: Any = None,
    *,
    generator: Generator | None = None,
    dtype: DType | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """Integers drawn evenly: `randint(high, size)` or `randint(low, high, size)`. `high` itself is never drawn."""
    if size is None:
        low, high, size = 0, low, high
    elif high is None:
        low, high = 0, low
    if not (is_integer(low) and is_integer(high) and -(1 << 63) <= low < high <= 1 << 63):
        raise ArgumentError(f"randint: expected integers with low < high, got {low!r} and {high!r}")
    if not isinstance(size, tuple | list):
        raise ArgumentError(f"randint: expected a tuple as the size, got {size!r}")
    dtype = int64 if dtype is None else as_dtype(dtype)
    if not dtype.limits[0] <= low < high <= dtype.limits[1] + 1:
        raise ArgumentError(f"randint: the range from {low} to {high} does not fit in {dtype}")
    bits = _draw("random_bits", as_shape([size]), uint64, generator, devices.CPU)
    span = int(high) - int(low)
    drawn = ((bits if span == 1 << 64 else bits.fmod(span)).long() + low).to(dtype)
    return devices.moved(drawn, device).requires_grad_(requires_grad)


def randperm(
    n: int, *, generator: Generator | None = None, dtype: DType | None = None, device: DeviceLike = None
) -> Tensor:
    """The integers from 0 to `n - 1` in a random order."""
    order = _draw("random_bits", as_shape([n]), uint64, generator, devices.CPU).argsort()
    return devices.moved(order.to(dtype or int64), device)


def rand_like(input: Tensor, *, memory_format: MemoryFormat | None = None, **options: Any) -> Tensor:
    """`rand`, with the shape of `input` and by default its type and device."""
    return dispatch.laid_out(rand(input._type.shape, **creation.like(input, options)), order_for(input, memory_format))


def randn_like(input: Tensor, *, memory_format: MemoryFormat | None = None, **options: Any) -> Tensor:
    """`randn`, with the shape of `input` and by default its type and device."""
    return dispatch.laid_out(randn(input._type.shape, **creation.like(input, options)), order_for(input, memory_format))


def randint_like(input: Tensor, low: int = 0, high: int | None = None, **options: Any) -> Tensor:
    """`randint`, with the shape of `input` and by default its type and device."""
    drawn = randint(low, high, input._type.shape, **creation.like(input, options))
    return dispatch.laid_out(drawn, layout.preserved(input))


def normal(mean: Any = 0.0, std: Any = 1.0, size: Any = None, **options: Any) -> Tensor:
    """Normal draws. Give numbers for `mean` and `std` and a `size`, or a tensor for either and no size."""
    tensors = [each for each in (mean, std) if dispatch.is_tensor(each)]
    if bool(tensors) == (size is not None):
        raise ArgumentError("normal: expected either a size, or tensors for the mean or the deviation")
    if dispatch.is_tensor(std):
        std = dispatch.checked(std, std >= 0, "normal: expected std >= 0")
    elif not std >= 0:
        raise ArgumentError(f"normal: expected std >= 0, got {std}")
    requires_grad = options.pop("requires_grad", False)
    noise = randn_like(tensors[0] + tensors[-1], **options) if tensors else randn(size, **options)
    dtype = mean.dtype if len(tensors) == 2 and mean.is_floating_point() else noise.dtype
    return pointwise.add(noise * std, mean).to(dtype).detach().requires_grad_(requires_grad)


def bernoulli(input: Tensor, *, generator: Generator | None = None) -> Tensor:
    """1 with each element's probability, and otherwise 0."""
    chance = dispatch.checked(input.detach(), (input >= 0) & (input <= 1), "bernoulli: expected values from 0 to 1")
    return (rand_like(input, generator=generator) < chance).to(input.dtype)


def multinomial(
    input: Tensor, num_samples: int, replacement: bool = False, *, generator: Generator | None = None
) -> Tensor:
    """Positions along the last axis, drawn in proportion to the weights there.

    >>> hy.multinomial(hy.tensor([0.0, 0.0, 1.0]), 2, replacement=True)
    tensor([2, 2])
    """
    if input.ndim not in (1, 2) or input.shape[-1] == 0:
        raise ShapeError(f"multinomial: expected a row of weights or a matrix of rows, got shape {list(input.shape)}")
    count = input.shape[-1]
    if num_samples < 1 or (not replacement and num_samples > count):
        raise ArgumentError(f"multinomial: cannot draw {num_samples} of {count} with replacement={replacement}")
    weights = input.detach().to(float64 if _floating(input.dtype) is float64 else float32)
    if not replacement:
        return shortcuts.call(_first_to_ring, (weights, rand_like(weights, generator=generator), num_samples))  # type: ignore[no-any-return]
    noise = rand((*input.shape[:-1], num_samples), generator=generator, dtype=weights.dtype, device=input.device)
    return shortcuts.call(_hit_by_darts, (weights, noise))  # type: ignore[no-any-return]


def _checked_weights(weights: Tensor, least: int) -> Tensor:
    valid = (weights >= 0) & weights.isfinite() & ((weights > 0).sum(-1, True) >= least)
    return dispatch.checked(weights, valid, "multinomial: expected finite weights >= 0, and enough of them above 0")


def _first_to_ring(weights: Tensor, noise: Tensor, count: int) -> Tensor:
    """Exponential clocks ring in the order of successive draws."""
    weights, waits = _checked_weights(weights, count), -(1 - noise).log()
    race = pointwise.where(weights > 0, weights.log() - waits.log(), -math.inf)
    return reductions.argmax(race, -1, True) if count == 1 else reductions.topk(race, count).indices


def _hit_by_darts(weights: Tensor, noise: Tensor) -> Tensor:
    count, ends = weights.shape[-1], _checked_weights(weights, 1).cumsum(-1)
    darts = (1 - noise) * ends[..., -1:]
    passed = creation.zeros(noise._type.shape, dtype=int64, device=weights.device)
    for bit in reversed(range(count.bit_length())):  # a binary search for how many ends lie below each dart
        further = (passed + (1 << bit)).clamp(max=count)
        passed = pointwise.where(ends.gather(-1, further - 1) < darts, further, passed)
    return passed
