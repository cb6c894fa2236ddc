"""The loader, and its worker threads."""

from __future__ import annotations

import contextvars
import functools
import os
import random
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Generic, NamedTuple

import numpy as np

from hybrid.core.generator import Generator, drawing_from
from hybrid.ir.base.dtypes import is_integer
from hybrid.ir.base.errors import ArgumentError
from hybrid.ops.sampling import randint
from hybrid.utils.data.collation import default_collate as default_collate
from hybrid.utils.data.collation import default_convert
from hybrid.utils.data.dataset import (
    ConcatDataset,
    Sample,
    StackDataset,
    Subset,
    TensorDataset,
    is_stream,
    samples_at,
)
from hybrid.utils.data.dataset import Dataset as Dataset
from hybrid.utils.data.sampler import BatchSampler, RandomSampler, SequentialSampler
from hybrid.utils.nests import from_pytorch

_turns: dict[int, weakref.ref[threading.RLock]] = {}
if hasattr(os, "register_at_fork"):  # a child lacks the threads that hold them
    os.register_at_fork(after_in_child=_turns.clear)


class WorkerInfo(NamedTuple):
    """Threads share one data set, so together they count as one worker."""

    id: int
    num_workers: int
    seed: int
    dataset: Any


_worker: contextvars.ContextVar[WorkerInfo | None] = contextvars.ContextVar("worker", default=None)


def get_worker_info() -> WorkerInfo | None:
    """None, or in a loader's worker its `id` 0, `num_workers` 1, `seed` and `dataset`."""
    return _worker.get()


def _as_worker(dataset: Any, seed: int, function: Callable[[Any], Any], argument: Any) -> Any:
    """A worker's draws have a stream of their own, so that they do not depend on timing."""

    def run() -> Any:
        _worker.set(WorkerInfo(0, 1, seed, dataset))
        with drawing_from(Generator().manual_seed(seed)):
            return function(argument)

    return contextvars.Context().run(run)  # empty, since a thread may inherit its starter's, with its `no_grad`


def _sources(dataset: Any) -> list[Any]:
    """The data sets that reading this one reads, but for those that are thread-safe."""
    if not hasattr(dataset, "thread_safe"):
        if isinstance(dataset, Subset):
            return _sources(dataset.dataset)
        if isinstance(dataset, ConcatDataset | StackDataset):
            parts = dataset.datasets.values() if isinstance(dataset.datasets, dict) else dataset.datasets
            return [source for part in parts for source in _sources(part)]
    return [] if getattr(dataset, "thread_safe", False) is True else [dataset]


def _turns_at(dataset: Any) -> list[threading.RLock]:
    """What all loaders hold while they read this data set, in the order in which they all take them."""
    turns = []
    for key in sorted(set(map(id, _sources(dataset)))):
        turn = threading.RLock()
        # Not a WeakValueDictionary, whose callback is Python code and so could swallow a Ctrl-C.
        turns.append(_turns.setdefault(key, weakref.ref(turn, functools.partial(_turns.pop, key)))() or turn)
    return turns


@contextmanager
def _keeping_global_draws() -> Iterator[None]:
    """In PyTorch `worker_init_fn` seeds another process, and leaves this one's generators alone."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


class DataLoader(Generic[Sample]):
    """Batches of a data set. PyTorch's tensors, in samples or in batches, become ours.

    With `num_workers`, one thread prepares batches ahead. Threads share the data set, with its open files and buffers,
    so all `num_workers` run only if it has the attribute `thread_safe = True`, which also vouches for `collate_fn`.
    `pin_memory`, `pin_memory_device`, `multiprocessing_context` and `in_order` are hints that have no use here.

    >>> rows = hy.utils.data.TensorDataset(hy.ones(5, 3), hy.arange(5))
    >>> [y.tolist() for x, y in hy.utils.data.DataLoader(rows, batch_size=2)]
    [[0, 1], [2, 3], [4]]
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
    ) -> None:
        if not (is_integer(num_workers) and num_workers >= 0 and timeout >= 0 and (prefetch_factor or 0) >= 0):
            raise ArgumentError(
                f"expected num_workers, timeout and prefetch_factor >= 0, got {num_workers}, {timeout} and "
                f"{prefetch_factor}"
            )
        if bool(shuffle) + (sampler is not None) + (batch_sampler is not None) + is_stream(dataset) > 1:
            raise ArgumentError(
                "shuffle, a sampler, a batch_sampler and an IterableDataset each set the order; expected only one"
            )
        if batch_sampler is not None and (batch_size != 1 or drop_last):
            raise ArgumentError("a batch_sampler makes the batches, so batch_size and drop_last do not apply")
        if batch_size is None and drop_last:
            raise ArgumentError("batch_size=None makes no batches, so drop_last does not apply")
        if sampler is None and not is_stream(dataset):
            sampler = RandomSampler(dataset, generator=generator) if shuffle else SequentialSampler(dataset)
        if batch_sampler is not None:
            batch_size = None
        elif batch_size is not None:
            batch_sampler = BatchSampler(dataset if sampler is None else sampler, batch_size, drop_last)
        self.dataset, self.batch_size, self.sampler, self.batch_sampler = dataset, batch_size, sampler, batch_sampler
        self.collate_fn = collate_fn or (default_convert if batch_sampler is None else default_collate)
        self.num_workers, self.pin_memory, self.drop_last, self.timeout = num_workers, pin_memory, drop_last, timeout
        self.worker_init_fn, self.generator, self.persistent_workers = worker_init_fn, generator, persistent_workers
        self.prefetch_factor = 2 if prefetch_factor is None and num_workers else prefetch_factor
        self.__started = False

    def __groups(self) -> Any:
        """Each batch's positions, or for a stream its samples. Without batches, each position or sample."""
        return next(each for each in (self.batch_sampler, self.sampler, self.dataset) if each is not None)

    def __len__(self) -> int:
        return len(self.__groups())

    def __batch(self, group: Any) -> Any:
        dataset, own = self.dataset, self.collate_fn is default_collate
        if is_stream(dataset):
            samples = group
        elif self.batch_sampler is None:
            samples = dataset[group]
        else:
            while type(dataset) is Subset:
                dataset, group = dataset.dataset, [dataset.indices[index] for index in group]
            if type(dataset) is TensorDataset and own and all(map(is_integer, group)):  # one gather for all rows
                return list(dataset[np.array(group)])
            samples = samples_at(dataset, group)
        return default_collate(samples) if own else from_pytorch(self.collate_fn(from_pytorch(samples)))

    def __iter__(self) -> Iterator[Any]:
        turns = _turns_at(self.dataset)

        def batch(group: Any) -> Any:
            with ExitStack() as held:
                for turn in turns:
                    held.enter_context(turn)
                return self.__batch(group)

        if self.num_workers:
            yield from self.__ahead(batch, 1 if turns else self.num_workers)
        else:
            for group in self.__groups():
                yield batch(group)

    def __ahead(self, batch: Callable[[Any], Any], threads: int) -> Iterator[Any]:
        from concurrent.futures import Future, ThreadPoolExecutor

        first_seed = int(randint(1 << 62, (), generator=self.generator, device="cpu"))
        if self.worker_init_fn and not (self.persistent_workers and self.__started):
            with _keeping_global_draws():
                _as_worker(self.dataset, first_seed, self.worker_init_fn, 0)
        self.__started = True
        ahead: deque[Future[Any]] = deque()
        workers = ThreadPoolExecutor(threads)
        try:
            for seed, group in enumerate(self.__groups(), first_seed):
                ahead.append(workers.submit(_as_worker, self.dataset, seed, batch, group))
                if len(ahead) > (self.prefetch_factor or 0) * self.num_workers:
                    yield ahead.popleft().result(self.timeout or None)
            while ahead:
                yield ahead.popleft().result(self.timeout or None)
        finally:  # after a `break` this runs as a finalizer, where a wait would swallow a Ctrl-C
            workers.shutdown(wait=False, cancel_futures=True)
