"""Data sets."""

from __future__ import annotations

import bisect
import itertools
import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar

from hybrid.core.generator import Generator
from hybrid.ir.base.errors import ArgumentError, OutOfRangeError, ShapeError
from hybrid.ir.base.types import listed
from hybrid.ops.sampling import randperm
from hybrid.tensors import Tensor
from hybrid.utils.nests import from_pytorch

Sample = TypeVar("Sample", covariant=True)


class Dataset(Generic[Sample]):
    """Samples by position. A subclass defines `__getitem__` and `__len__`. `+` joins two."""

    def __getitem__(self, index: Any) -> Sample:
        raise NotImplementedError(f"{type(self).__name__} has no __getitem__")

    def __add__(self, other: Any) -> Dataset[Any]:
        return ChainDataset([self, other]) if is_stream(self) else ConcatDataset([self, other])


class IterableDataset(Dataset[Sample]):
    """Samples as a stream. A subclass defines `__iter__`."""


def is_stream(dataset: Any) -> bool:
    """Whether it is an IterableDataset, ours or PyTorch's."""
    return isinstance(dataset, (IterableDataset, getattr(sys.modules.get("torch.utils.data"), "IterableDataset", ())))


def samples_at(dataset: Any, indices: list[Any]) -> Any:
    fetch = getattr(dataset, "__getitems__", None)
    return fetch(indices) if fetch else [dataset[index] for index in indices]


class TensorDataset(Dataset[tuple[Tensor, ...]]):
    """Sample i is row i of each tensor."""

    def __init__(self, *tensors: Tensor) -> None:
        tensors = from_pytorch(tensors)
        if not tensors or not all(isinstance(each, Tensor) for each in tensors):
            raise ArgumentError(f"expected tensors, got {', '.join(type(each).__name__ for each in tensors) or 'none'}")
        if len({len(each) for each in tensors}) != 1:
            raise ShapeError(f"expected equal first sizes, got {listed([each.shape for each in tensors])}")
        self.tensors = tensors

    def __getitem__(self, index: Any) -> tuple[Tensor, ...]:
        return tuple(each[index] for each in self.tensors)

    def __len__(self) -> int:
        return len(self.tensors[0])


class StackDataset(Dataset[Any]):
    """Sample i has sample i of each data set: in a tuple, or in a dictionary if they are given by name."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if bool(args) == bool(kwargs):
            raise ArgumentError("expected data sets, either all by position or all by name")
        lengths = [len(each) for each in args or kwargs.values()]
        if len(set(lengths)) != 1:
            raise ShapeError(f"expected data sets of one length, got lengths {lengths}")
        self.datasets: Any = args or kwargs
        self._length = lengths[0]

    def __getitem__(self, index: Any) -> Any:
        if isinstance(self.datasets, dict):
            return {name: each[index] for name, each in self.datasets.items()}
        return tuple(each[index] for each in self.datasets)

    def __len__(self) -> int:
        return self._length


class ConcatDataset(Dataset[Any]):
    """The samples of several data sets, one after another."""

    def __init__(self, datasets: Iterable[Any]) -> None:
        self.datasets = list(datasets)
        if not self.datasets or any(map(is_stream, self.datasets)):
            raise ArgumentError("expected one or more data sets with positions; ChainDataset joins streams")
        self.cumulative_sizes = list(itertools.accumulate(map(len, self.datasets)))

    def __getitem__(self, index: Any) -> Any:
        if not -len(self) <= index < len(self):
            raise OutOfRangeError(f"expected a position in {len(self)} samples, got {index}")
        position = int(index) % len(self)
        part = bisect.bisect_right(self.cumulative_sizes, position)
        return self.datasets[part][position - (self.cumulative_sizes[part - 1] if part else 0)]

    def __len__(self) -> int:
        return self.cumulative_sizes[-1]


class ChainDataset(IterableDataset[Any]):
    """Several streams, one after another."""

    def __init__(self, datasets: Iterable[Any]) -> None:
        self.datasets = datasets

    def __iter__(self) -> Iterator[Any]:
        for each in self.datasets:
            if not is_stream(each):
                raise ArgumentError(f"ChainDataset: expected IterableDatasets, got {type(each).__name__}")
            yield from each

    def __len__(self) -> int:
        return sum(map(len, self.datasets))


class Subset(Dataset[Any]):
    """The samples of a data set at some positions."""

    def __init__(self, dataset: Any, indices: Sequence[int]) -> None:
        self.dataset, self.indices = dataset, indices

    def __getitem__(self, index: Any) -> Any:
        return self.dataset[[self.indices[each] for each in index] if isinstance(index, list) else self.indices[index]]

    def __getitems__(self, indices: list[int]) -> Any:
        if type(self).__getitem__ is not Subset.__getitem__:
            return [self[index] for index in indices]
        return samples_at(self.dataset, [self.indices[index] for index in indices])

    def __len__(self) -> int:
        return len(self.indices)


def random_split(dataset: Any, lengths: Sequence[float], generator: Generator | None = None) -> list[Subset]:
    """Disjoint subsets, from their sizes or from fractions that add up to 1.

    >>> [len(part) for part in hy.utils.data.random_split(range(10), [0.8, 0.2])]
    [8, 2]
    """
    total, counts = len(dataset), [int(each) for each in lengths]
    if math.isclose(sum(lengths), 1) and min(lengths) >= 0:
        counts = [math.floor(total * fraction) for fraction in lengths]
        for spare in range(total - sum(counts)):
            counts[spare % len(counts)] += 1
    elif counts != list(lengths) or sum(counts) != total or min(counts, default=0) < 0:
        raise ArgumentError(f"expected sizes that add up to {total}, or fractions that add up to 1, got {lengths}")
    order = iter(randperm(total, generator=generator, device="cpu").tolist())
    return [Subset(dataset, list(itertools.islice(order, count))) for count in counts]
