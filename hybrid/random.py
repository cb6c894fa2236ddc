"""Random tensors. A draw is a pure function of the seed and of how many draws came before it."""

from __future__ import annotations

import hashlib
import secrets
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Self

import numpy as np

from hybrid.core import devices, dispatch, fused
from hybrid.core.capture import refuse_in_trace
from hybrid.core.devices import DeviceLike
from hybrid.core.tensor import Tensor
from hybrid.core.traced_size import as_shape
from hybrid.ir.dtypes import Array, DType, as_dtype, float32, float64, int64, is_integer, uint32, uint64
from hybrid.ir.errors import ArgumentError, DTypeError, ShapeError
from hybrid.ir.sizes import Shape, product
from hybrid.ir.types import TensorType
from hybrid.ops import creation
from hybrid.ops.pointwise import add, where
from hybrid.ops.reductions import argmax, topk

__all__ = ["Generator", "get_rng_state", "initial_seed", "manual_seed", "set_rng_state"]

_WORD = 1 << 32
_counting = threading.Lock()


class Generator:
    """A stream of draws. Its whole state is the seed and the count of draws."""

    def __init__(self, device: DeviceLike = None) -> None:
        self.device = devices.resolve(device)
        self._seed, self._draws = 0, 0

    def manual_seed(self, seed: int) -> Self:
        refuse_in_trace("seeding a generator")
        if not is_integer(seed) or not -(1 << 63) <= seed < 1 << 64:
            raise ArgumentError(f"expected an integer seed that fits in 64 bits, got {seed!r}")
        self._seed, self._draws = int(seed) % (1 << 64), 0
        return self

    def initial_seed(self) -> int:
        return self._seed

    def get_state(self) -> Tensor:
        refuse_in_trace("reading a generator's state")
        return creation.from_numpy(np.array([self._seed, self._draws], "<u8").view(np.uint8))

    def set_state(self, new_state: Tensor) -> Self:
        refuse_in_trace("setting a generator's state")
        if not dispatch.is_tensor(new_state) or str(new_state._type) != "uint8[16]":
            raise ArgumentError(f"expected the 16 bytes that get_state gave, got {new_state!r}")
        self._seed, self._draws = np.frombuffer(bytes(new_state.tolist()), "<u8").tolist()
        return self

    def _next_key(self) -> Array:
        """A hash, so that neighbouring seeds and draws have unrelated keys."""
        with _counting:
            state = struct.pack("<QQ", self._seed, self._draws)
            self._draws += 1
        return np.frombuffer(hashlib.blake2b(state, digest_size=16).digest(), "<u4")

    def _take_back(self) -> None:
        with _counting:
            self._draws -= 1


_default = Generator()
_default._seed = secrets.randbits(64)
_current: ContextVar[Generator] = ContextVar("generator", default=_default)


@contextmanager
def drawing_from(generator: Generator) -> Iterator[None]:
    """Replaces the default generator, in this thread alone."""
    token = _current.set(generator)
    try:
        yield
    finally:
        _current.reset(token)


def manual_seed(seed: int) -> Generator:
    return _current.get().manual_seed(seed)


def initial_seed() -> int:
    return _current.get().initial_seed()


def get_rng_state() -> Tensor:
    return _current.get().get_state()


def set_rng_state(new_state: Tensor) -> None:
    _current.get().set_state(new_state)


def _draw(op: str, shape: Shape, dtype: DType, generator: Generator | None, device: DeviceLike) -> Tensor:
    if generator is not None and not isinstance(generator, Generator):
        raise ArgumentError(f"generator: expected a hybrid.Generator, got {type(generator).__name__}")
    count = product(shape)
    if any(isinstance(size, int) and size < 0 for size in shape) or (isinstance(count, int) and count > _WORD):
        raise ShapeError(f"expected a shape of 0 to 2**32 elements for one random draw, got {list(shape)}")
    key = dispatch.fed(
        lambda: (generator or _current.get())._next_key(),
        TensorType(uint32, (4,)),
        "a random draw",
        lambda: (generator or _current.get())._take_back(),
    )
    key = devices.moved(key, device)
    return dispatch.unlinked(_random(key[:0].expand(count, 0), key, op, dtype).view(shape))


@fused.fused(lambda position, rank: () if position else (0,), lambda empty, *_: 8 * empty.shape[0])
def _random(empty: Tensor, key: Tensor, op: str, dtype: DType) -> Tensor:
    """The count comes as the size of a tensor without elements, so that one program serves every count."""
    return dispatch.apply(op, key, count=empty._type.shape[0], dtype=dtype)


def _floating(dtype: DType | None) -> DType:
    dtype = float32 if dtype is None else as_dtype(dtype)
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
    """Uniform from 0 to below 1."""
    return _draw("random_uniform", as_shape(size), _floating(dtype), generator, device).requires_grad_(requires_grad)


def randn(
    *size: Any,
    generator: Generator | None = None,
    dtype: DType | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """Standard normal."""
    return _draw("random_normal", as_shape(size), _floating(dtype), generator, device).requires_grad_(requires_grad)


def randint(
    low: Any = 0,
    high: Any = None,
    size: Any = None,
    *,
    generator: Generator | None = None,
    dtype: DType | None = None,
    device: DeviceLike = None,
) -> Tensor:
    """`randint(high, size)` or `randint(low, high, size)`; `high` itself is never drawn."""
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
    return devices.moved(((bits if span == 1 << 64 else bits.fmod(span)).long() + low).to(dtype), device)


def randperm(
    n: int, *, generator: Generator | None = None, dtype: DType | None = None, device: DeviceLike = None
) -> Tensor:
    order = _draw("random_bits", as_shape([n]), uint64, generator, devices.CPU).argsort()
    return devices.moved(order.to(dtype or int64), device)


def rand_like(input: Tensor, **options: Any) -> Tensor:
    return rand(input._type.shape, **creation.like(input, options))


def randn_like(input: Tensor, **options: Any) -> Tensor:
    return randn(input._type.shape, **creation.like(input, options))


def randint_like(input: Tensor, low: int = 0, high: int | None = None, **options: Any) -> Tensor:
    return randint(low, high, input._type.shape, **creation.like(input, options))


def normal(mean: Any = 0.0, std: Any = 1.0, size: Any = None, **options: Any) -> Tensor:
    tensors = [each for each in (mean, std) if dispatch.is_tensor(each)]
    if bool(tensors) == (size is not None):
        raise ArgumentError("normal: expected either a size, or tensors for the mean or the deviation")
    if not dispatch.is_tensor(std) and std < 0:
        raise ArgumentError(f"normal: expected std >= 0, got {std}")
    requires_grad = options.pop("requires_grad", False)
    noise = randn_like(tensors[0] + tensors[-1], **options) if tensors else randn(size, **options)
    return add(noise * std, mean).detach().requires_grad_(requires_grad)


def bernoulli(input: Tensor, *, generator: Generator | None = None) -> Tensor:
    """1 with each element's probability, and otherwise 0."""
    chance = dispatch.checked(input.detach(), (input >= 0) & (input <= 1), "bernoulli: expected values from 0 to 1")
    return (rand_like(input, generator=generator) < chance).to(input.dtype)


def multinomial(
    input: Tensor, num_samples: int, replacement: bool = False, *, generator: Generator | None = None
) -> Tensor:
    """Positions along the last axis, drawn in proportion to the weights there."""
    if input.ndim not in (1, 2) or input.shape[-1] == 0:
        raise ShapeError(f"multinomial: expected a row of weights or a matrix of rows, got shape {list(input.shape)}")
    count = input.shape[-1]
    if num_samples < 1 or (not replacement and num_samples > count):
        raise ArgumentError(f"multinomial: cannot draw {num_samples} of {count} with replacement={replacement}")
    weights = input.detach().to(float64 if _floating(input.dtype) is float64 else float32)
    valid = (weights >= 0) & weights.isfinite() & ((weights > 0).sum(-1, True) >= (1 if replacement else num_samples))
    weights = dispatch.checked(weights, valid, "multinomial: expected finite weights >= 0, and enough of them above 0")
    if not replacement:  # exponential clocks ring in the order of successive draws
        waits = -(1 - rand_like(weights, generator=generator)).log()
        race = where(weights > 0, weights.log() - waits.log(), -np.inf)
        return argmax(race, -1, True) if num_samples == 1 else topk(race, num_samples).indices
    ends = weights.cumsum(-1)
    shape = (*input.shape[:-1], num_samples)
    darts = (1 - rand(shape, generator=generator, dtype=weights.dtype, device=input.device)) * ends[..., -1:]
    passed = creation.zeros(shape, dtype=int64, device=input.device)
    for bit in reversed(range(count.bit_length())):  # a binary search for how many ends lie below each dart
        further = (passed + (1 << bit)).clamp(max=count)
        passed = where(ends.gather(-1, further - 1) < darts, further, passed)
    return passed
