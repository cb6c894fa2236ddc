"""The orders in which a loader visits a data set."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Any, Generic, TypeVar

import numpy as np

from hybrid.core.generator import Generator
from hybrid.ir.base.dtypes import float64, is_integer
from hybrid.ir.base.errors import ArgumentError
from hybrid.ops.creation import as_tensor
from hybrid.ops.sampling import rand, randint, randperm

Index = TypeVar("Index", covariant=True)
_DRAWN_AT_ONCE = 4096  # scripts ask for billions of samples, to train without epochs


def _count(name: str, value: Any) -> int:
    if isinstance(value, bool) or not is_integer(value) or value < 1:
        raise ArgumentError(f"{name}: expected a positive integer, got {value!r}")
    return int(value)


def shuffled(count: int, generator: Generator | None) -> list[int]:
    order: list[int] = randperm(count, generator=generator, device="cpu").tolist()
    return order


class Sampler(Generic[Index]):
    """An order of positions. A subclass defines `__iter__`, and usually `__len__`."""

    def __init__(self, data_source: Any = None) -> None:
        """Subclasses often pass their data set here, which has no use for it."""

    def __iter__(self) -> Iterator[Index]:
        raise NotImplementedError(f"{type(self).__name__} has no __iter__")


class SequentialSampler(Sampler[int]):
    """Every position, in order."""

    def __init__(self, data_source: Sized) -> None:
        self.data_source = data_source

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self.data_source)))

    def __len__(self) -> int:
        return len(self.data_source)


class RandomSampler(Sampler[int]):
    """Random positions: independent with `replacement`, and otherwise one permutation after another."""

    def __init__(
        self,
        data_source: Sized,
        replacement: bool = False,
        num_samples: int | None = None,
        generator: Generator | None = None,
    ) -> None:
        self.data_source, self.replacement, self.generator = data_source, replacement, generator
        self._num_samples = None if num_samples is None else _count("num_samples", num_samples)

    @property
    def num_samples(self) -> int:
        """How many positions one pass gives."""
        return self._num_samples or len(self.data_source)

    def __iter__(self) -> Iterator[int]:
        size, left, generator = len(self.data_source), self.num_samples, self.generator
        if left and not size:
            raise ArgumentError(f"cannot draw {left} samples from an empty data set")
        while left > 0:
            if self.replacement:
                drawn = randint(size, (min(left, _DRAWN_AT_ONCE),), generator=generator, device="cpu").tolist()
            else:
                drawn = shuffled(size, generator)[:left]
            yield from drawn
            left -= len(drawn)

    def __len__(self) -> int:
        return self.num_samples


class SubsetRandomSampler(Sampler[int]):
    """The given positions, in a random order."""

    def __init__(self, indices: Sequence[int], generator: Generator | None = None) -> None:
        self.indices, self.generator = indices, generator

    def __iter__(self) -> Iterator[int]:
        return (self.indices[each] for each in shuffled(len(self.indices), self.generator))

    def __len__(self) -> int:
        return len(self.indices)


class WeightedRandomSampler(Sampler[int]):
    """Positions with chances in proportion to `weights`."""

    def __init__(
        self, weights: Any, num_samples: int, replacement: bool = True, generator: Generator | None = None
    ) -> None:
        self.weights, self.num_samples = as_tensor(weights, float64, "cpu"), _count("num_samples", num_samples)
        self.replacement, self.generator = replacement, generator
        if self.weights.ndim != 1:
            raise ArgumentError(f"weights: expected one for each sample, got shape {list(self.weights.shape)}")

    def __iter__(self) -> Iterator[int]:
        weights = self.weights.detach().numpy()
        if not (np.isfinite(weights).all() and (weights >= 0).all() and weights.any()):
            raise ArgumentError("weights: expected finite numbers, none negative and not all 0")
        if self.replacement:  # a search, since both counts are often the data set's size
            ends = np.cumsum(weights)
            points = rand(self.num_samples, dtype=float64, generator=self.generator, device="cpu").numpy()
            yield from np.searchsorted(ends / ends[-1], points, side="right").tolist()
        else:
            yield from self.weights.multinomial(self.num_samples, generator=self.generator).tolist()

    def __len__(self) -> int:
        return self.num_samples


class BatchSampler(Sampler[list[Any]]):
    """Another sampler's positions, in lists of `batch_size`."""

    def __init__(self, sampler: Iterable[Any], batch_size: int, drop_last: bool) -> None:
        self.sampler, self.batch_size, self.drop_last = sampler, _count("batch_size", batch_size), drop_last

    def __iter__(self) -> Iterator[list[Any]]:
        items = iter(self.sampler)
        while group := list(itertools.islice(items, self.batch_size)):
            if len(group) == self.batch_size or not self.drop_last:
                yield group

    def __len__(self) -> int:
        count = len(self.sampler)  # type: ignore[arg-type]
        return count // self.batch_size if self.drop_last else math.ceil(count / self.batch_size)
