"""Each rank's share of a data set."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sized

from hybrid.core import job
from hybrid.core.generator import Generator
from hybrid.ir.base.errors import ArgumentError
from hybrid.utils.data.sampler import Sampler, shuffled


class DistributedSampler(Sampler[int]):
    """Every n-th position of an order that all ranks agree on. Call `set_epoch` before each epoch for a new one.

    So that all ranks get equally many, the first few come twice, or with `drop_last` the last few are left out.
    """

    def __init__(
        self,
        dataset: Sized,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        self.num_replicas = job.joined().size if num_replicas is None else num_replicas
        self.rank = job.joined().rank if rank is None else rank
        if not 0 <= self.rank < self.num_replicas:
            raise ArgumentError(f"rank: expected 0 to {self.num_replicas - 1}, got {self.rank}")
        self.dataset, self.shuffle, self.seed, self.drop_last, self.epoch = dataset, shuffle, seed, drop_last, 0
        self.num_samples = (math.floor if drop_last else math.ceil)(len(dataset) / self.num_replicas)
        self.total_size = self.num_samples * self.num_replicas

    def __iter__(self) -> Iterator[int]:
        count = len(self.dataset)
        order = shuffled(count, Generator("cpu").manual_seed(self.seed + self.epoch)) if self.shuffle else range(count)
        return itertools.islice(itertools.cycle(order), self.rank, self.total_size, self.num_replicas)

    def __len__(self) -> int:
        return self.num_samples

    def set_epoch(self, epoch: int) -> None:
        """Chooses the order of the next pass."""
        self.epoch = epoch
