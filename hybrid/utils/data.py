"""Data sets, and a loader that batches them."""

from __future__ import annotations

import contextvars
import copy
import functools
import itertools
import math
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, MutableSequence, Sequence
from contextlib import nullcontext
from typing import Any, Generic, TypeVar

import numpy as np

from hybrid.core.generator import Generator, drawing_from
from hybrid.ir.base.dtypes import float64, is_integer
from hybrid.ir.base.errors import ArgumentError, DTypeError, ShapeError
from hybrid.ir.base.types import listed
from hybrid.ops.creation import as_tensor, tensor
from hybrid.ops.sampling import randint, randperm
from hybrid.ops.shapes import stack
from hybrid.tensors import Tensor

__all__ = ["DataLoader", "Dataset", "IterableDataset", "Subset", "TensorDataset", "default_collate", "random_split"]

Sample = TypeVar("Sample", covariant=True)

_turns: dict[int, weakref.ref[threading.RLock]] = {}
if hasattr(os, "register_at_fork"):  # a child lacks the threads that hold them
    os.register_at_fork(after_in_child=_turns.clear)


class Dataset(Generic[Sample]):
    """Samples by position. A subclass defines `__getitem__` and `__len__`."""

    def __getitem__(self, index: Any) -> Sample:
        raise NotImplementedError(f"{type(self).__name__} has no __getitem__")


class IterableDataset(Dataset[Sample]):
    """Samples as a stream. A subclass defines `__iter__`."""


class TensorDataset(Dataset[tuple[Tensor, ...]]):
    """Sample i is row i of each tensor."""

    def __init__(self, *tensors: Tensor) -> None:
        if not tensors or not all(isinstance(each, Tensor) for each in tensors):
            raise ArgumentError(f"expected tensors, got {', '.join(type(each).__name__ for each in tensors) or 'none'}")
        if len({len(each) for each in tensors}) != 1:
            raise ShapeError(f"expected equal first sizes, got {listed([each.shape for each in tensors])}")
        self.tensors = tensors

    def __getitem__(self, index: Any) -> tuple[Tensor, ...]:
        return tuple(each[index] for each in self.tensors)

    def __len__(self) -> int:
        return len(self.tensors[0])


class Subset(Dataset[Any]):
    def __init__(self, dataset: Any, indices: Sequence[int]) -> None:
        self.dataset, self.indices = dataset, indices

    def __getitem__(self, index: Any) -> Any:
        return self.dataset[[self.indices[each] for each in index] if isinstance(index, list) else self.indices[index]]

    def __getitems__(self, indices: list[int]) -> Any:
        if type(self).__getitem__ is not Subset.__getitem__:
            return [self[index] for index in indices]
        return _samples(self.dataset, [self.indices[index] for index in indices])

    def __len__(self) -> int:
        return len(self.indices)


def _samples(dataset: Any, indices: list[Any]) -> Any:
    fetch = getattr(dataset, "__getitems__", None)
    return fetch(indices) if fetch else [dataset[index] for index in indices]


def _turn_at(dataset: Any) -> threading.RLock | None:
    """What all loaders hold while they read this data set, unless it is thread-safe."""
    while isinstance(dataset, Subset) and not hasattr(dataset, "thread_safe"):
        dataset = dataset.dataset
    if getattr(dataset, "thread_safe", False) is True:
        return None
    key, turn = id(dataset), threading.RLock()
    # Not a WeakValueDictionary, whose callback is Python code and so could swallow a Ctrl-C.
    return _turns.setdefault(key, weakref.ref(turn, functools.partial(_turns.pop, key)))() or turn


def random_split(dataset: Any, lengths: Sequence[float], generator: Generator | None = None) -> list[Subset]:
    """Disjoint subsets, from their sizes or from fractions that add up to 1."""
    total, counts = len(dataset), [int(each) for each in lengths]
    if math.isclose(sum(lengths), 1) and min(lengths) >= 0:
        counts = [math.floor(total * fraction) for fraction in lengths]
        for spare in range(total - sum(counts)):
            counts[spare % len(counts)] += 1
    elif counts != list(lengths) or sum(counts) != total or min(counts, default=0) < 0:
        raise ArgumentError(f"expected sizes that add up to {total}, or fractions that add up to 1, got {lengths}")
    order = iter(randperm(total, generator=generator, device="cpu").tolist())
    return [Subset(dataset, list(itertools.islice(order, count))) for count in counts]


def default_collate(batch: Sequence[Any]) -> Any:
    """Stacks samples along a new first axis, through tuples, lists and dictionaries."""
    first = batch[0]
    if isinstance(first, Tensor | np.ndarray):
        return stack([as_tensor(each) for each in batch])
    if isinstance(first, int | float | np.number | np.bool_):
        return tensor(batch, dtype=float64 if isinstance(first, float) else None)
    if isinstance(first, str | bytes):
        return batch
    if isinstance(first, Mapping):
        return _like(first, {key: default_collate([each[key] for each in batch]) for key in first})
    if not isinstance(first, Sequence):
        raise DTypeError(f"expected tensors, arrays, numbers, strings or containers, got {type(first).__name__}")
    if len({len(each) for each in batch}) != 1:
        raise ShapeError(f"expected samples of one length, got lengths {sorted({len(each) for each in batch})}")
    fields = [default_collate(field) for field in zip(*batch, strict=True)]
    if isinstance(first, tuple):
        return type(first)(*fields) if hasattr(first, "_fields") else fields
    return _like(first, fields)


def _like(sample: Any, collated: Any) -> Any:
    """A dictionary or list, as a container of the sample's type if that type can hold it."""
    try:
        if not isinstance(sample, MutableMapping | MutableSequence):
            return type(sample)(collated)
        container = copy.copy(sample)  # keeps its other attributes
        for key, value in collated.items() if isinstance(collated, dict) else enumerate(collated):
            container[key] = value
        return container
    except TypeError:  # as for a range
        return collated


class DataLoader:
    """Batches of a data set.

    With `num_workers`, one thread prepares batches ahead. Threads share the data set, with its open files and buffers,
    so all `num_workers` run only if it has the attribute `thread_safe = True`, which also vouches for `collate_fn`.
    `pin_memory` is a hint that no device here has a use for.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int = 1,
        shuffle: bool | None = None,
        sampler: Iterable[int] | None = None,
        *,
        num_workers: int = 0,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        generator: Generator | None = None,
    ) -> None:
        if not (is_integer(batch_size) and batch_size >= 1 and is_integer(num_workers) and num_workers >= 0):
            raise ArgumentError(f"expected batch_size >= 1 and num_workers >= 0, got {batch_size} and {num_workers}")
        if bool(shuffle) + (sampler is not None) + isinstance(dataset, IterableDataset) > 1:
            raise ArgumentError("shuffle, a sampler and an IterableDataset each set the order; expected only one")
        self.dataset, self.batch_size, self.shuffle, self.sampler = dataset, batch_size, bool(shuffle), sampler
        self.num_workers, self.collate_fn, self.pin_memory = num_workers, collate_fn or default_collate, pin_memory
        self.drop_last, self.generator = drop_last, generator

    def __len__(self) -> int:
        count = len(self.dataset if self.sampler is None else self.sampler)  # type: ignore[arg-type]
        return count // self.batch_size if self.drop_last else math.ceil(count / self.batch_size)

    def __groups(self) -> Iterator[list[Any]]:
        """Each batch's positions, or for a stream its samples."""
        if isinstance(self.dataset, IterableDataset) or self.sampler is not None:
            items: Iterator[Any] = iter(self.dataset if self.sampler is None else self.sampler)
        elif self.shuffle:
            items = iter(randperm(len(self.dataset), generator=self.generator, device="cpu").tolist())
        else:
            items = iter(range(len(self.dataset)))
        while (group := list(itertools.islice(items, self.batch_size))) and (
            len(group) == self.batch_size or not self.drop_last
        ):
            yield group

    def __batch(self, group: list[Any]) -> Any:
        dataset = self.dataset
        if isinstance(dataset, IterableDataset):
            return self.collate_fn(group)
        while type(dataset) is Subset:
            dataset, group = dataset.dataset, [dataset.indices[index] for index in group]
        if type(dataset) is TensorDataset and self.collate_fn is default_collate:  # one gather for all rows
            return list(dataset[np.array([int(index) for index in group])])
        return self.collate_fn(_samples(dataset, group))

    def __iter__(self) -> Iterator[Any]:
        turn = _turn_at(self.dataset)

        def batch(group: list[Any]) -> Any:
            with turn or nullcontext():
                return self.__batch(group)

        def seeded_batch(group: list[Any], seed: int) -> Any:
            """A worker's draws have a stream of their own, so that they do not depend on timing."""
            with drawing_from(Generator().manual_seed(seed)):
                return batch(group)

        if not self.num_workers:
            for group in self.__groups():
                yield batch(group)
            return
        from concurrent.futures import Future, ThreadPoolExecutor

        first_seed = int(randint(1 << 62, (), generator=self.generator, device="cpu"))
        ahead: deque[Future[Any]] = deque()
        workers = ThreadPoolExecutor(1 if turn else self.num_workers)
        try:
            for seed, group in enumerate(self.__groups(), first_seed):
                # In an empty context, since a thread may inherit its starter's, with its `no_grad`.
                ahead.append(workers.submit(contextvars.Context().run, seeded_batch, group, seed))
                if len(ahead) > 2 * self.num_workers:
                    yield ahead.popleft().result()
            while ahead:
                yield ahead.popleft().result()
        finally:  # after a `break` this runs as a finalizer, where a wait would swallow a Ctrl-C
            workers.shutdown(wait=False, cancel_futures=True)
