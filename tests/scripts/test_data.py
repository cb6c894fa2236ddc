"""Data sets, samplers and the loader, beside PyTorch's."""

import collections
import itertools
import random
import threading

import numpy as np
import pytest
import torch

import hybrid as hy
from hybrid.utils import data


def plain(value):
    if isinstance(value, hy.Tensor | torch.Tensor):
        return str(value.dtype).partition(".")[2] or str(value.dtype), value.tolist()
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    return type(value)(map(plain, value)) if isinstance(value, list | tuple) else value


def stream(data, count):
    members = {"__iter__": lambda _: iter(range(count)), "__len__": lambda _: count}
    return type("Stream", (data.IterableDataset,), members)()


ROWS = [{"x": np.full(2, n, "f"), "y": (n, str(n))} for n in range(7)]
LOADERS = {
    "positional": lambda d: d.DataLoader(ROWS, 2, False, None, None, 0, None, False, True),
    "no batches": lambda d: d.DataLoader(ROWS, batch_size=None),
    "batch sampler": lambda d: d.DataLoader(ROWS, batch_sampler=[[3, 1], [0]]),
    "lists as positions": lambda d: d.DataLoader(np.arange(9), None, sampler=d.BatchSampler(range(9), 4, False)),
    "concatenated": lambda d: d.DataLoader(d.Subset(ROWS, [5]) + d.ConcatDataset([[], ROWS[:2], ROWS]), 3),
    "stacked": lambda d: d.DataLoader(d.StackDataset(ROWS, range(7)), 4),
    "stacked by name": lambda d: d.DataLoader(d.StackDataset(a=ROWS, b=range(7)), 4),
    "chained": lambda d: d.DataLoader(stream(d, 3) + stream(d, 4), 2, drop_last=True),
    "stream without batches": lambda d: d.DataLoader(stream(d, 3), None),
    **{
        f"{count} samples for rank {rank}, {drop}": lambda d, count=count, rank=rank, drop=drop: d.DataLoader(
            ROWS, 2, sampler=d.distributed.DistributedSampler(range(count), 3, rank, False, drop_last=drop)
        )
        for count, rank, drop in itertools.product((1, 6, 7), (0, 2), (False, True))
    },
}


@pytest.mark.parametrize("name", LOADERS)
def test_a_loader_gives_pytorchs_batches(name):
    ours, theirs = (LOADERS[name](lib.utils.data) for lib in (hy, torch))
    assert (len(ours), ours.batch_size, plain(list(ours))) == (len(theirs), theirs.batch_size, plain(list(theirs)))


@pytest.mark.parametrize("collate", [None, lambda rows: [hy.stack([x for x, _ in rows]), torch.tensor([0, 1])]])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "uint8"])
def test_pytorchs_tensors_become_ours(collate, dtype):
    theirs = torch.utils.data.TensorDataset(torch.arange(4).view(2, 2).to(getattr(torch, dtype)), torch.arange(2))
    [(x, y)] = data.DataLoader(theirs, 2, collate_fn=collate)
    assert (type(x), type(y), x.dtype, x.tolist()) == (hy.Tensor, hy.Tensor, getattr(hy, dtype), [[0, 1], [2, 3]])


def test_pytorchs_stream_is_a_stream():
    assert [each.tolist() for each in data.DataLoader(stream(torch.utils.data, 3), 2)] == [[0, 1], [2]]


def test_random_samplers_draw_as_they_should():
    hy.manual_seed(0)
    drawn = list(data.RandomSampler(range(5), num_samples=12))
    assert sorted(drawn[:5]) == sorted(drawn[5:10]) == [0, 1, 2, 3, 4] and len(set(drawn[10:])) == 2
    assert set(itertools.islice(data.RandomSampler(range(5), True, 10**10), 5000)) == {0, 1, 2, 3, 4}
    assert sorted(order := list(data.SubsetRandomSampler(range(3, 30)))) == list(range(3, 30)) != order
    counts = collections.Counter(data.WeightedRandomSampler([0, 1, 0, 3, 0], 4000))
    assert set(counts) == {1, 3} and 2850 < counts[3] < 3150
    assert sorted(data.WeightedRandomSampler(hy.tensor([1.0, 0, 9, 2]), 3, replacement=False)) == [0, 2, 3]


def test_ranks_share_out_each_epochs_order():
    samplers, orders = [data.DistributedSampler(range(12), 3, rank) for rank in range(3)], []
    for epoch in (0, 1, 0):
        for each in samplers:
            each.set_epoch(epoch)
        orders.append([index for each in samplers for index in each])
    assert sorted(orders[0]) == sorted(orders[1]) == list(range(12)) and orders[0] == orders[2] != orders[1]


@pytest.mark.parametrize(("persistent", "starts"), [(False, 2), (True, 1)])
def test_a_worker_starts_without_reseeding_the_script(persistent, starts):
    started = []

    def start(number):
        started.append((number, data.get_worker_info().dataset))
        random.seed(0)
        np.random.seed(0)

    loader = data.DataLoader(ROWS, 4, num_workers=2, worker_init_fn=start, persistent_workers=persistent)
    first, second = ((len(list(loader)), random.random(), np.random.rand()) for _ in range(2))
    assert first[1] != second[1] and first[2] != second[2]
    assert started == [(0, ROWS)] * starts and data.get_worker_info() is None


def test_a_shuffled_loader_gives_each_sample_once_in_a_new_order():
    hy.manual_seed(1)
    rows = data.TensorDataset(hy.arange(10), hy.arange(10.0).unsqueeze(1))
    loader = data.DataLoader(rows, 4, shuffle=True, pin_memory=True)
    epochs = [list(loader), list(loader)]
    assert len(loader) == 3 and [len(x) for x, _ in epochs[0]] == [4, 4, 2]
    assert all(x.equal(y[:, 0]) for x, y in epochs[0])
    first, second = (hy.cat([x for x, _ in epoch]).tolist() for epoch in epochs)
    assert sorted(first) == list(range(10)) and first != second
    dropping = data.DataLoader(rows, 4, drop_last=True)
    assert len(dropping) == 2 and [x.tolist() for x, _ in dropping] == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_random_split_is_disjoint():
    parts = data.random_split(data.TensorDataset(hy.arange(11)), [0.5, 0.3, 0.2])
    assert list(map(len, parts)) == [6, 3, 2]
    loaded = [next(iter(data.DataLoader(part, 11)))[0].tolist() for part in parts]
    assert loaded == [part.indices for part in parts]
    assert sorted(itertools.chain(*loaded)) == list(range(11))


def test_collating_nested_samples():
    Pair = collections.namedtuple("Pair", "pixels name")
    batch = data.default_collate([{"x": Pair(np.full(2, n, "f"), str(n)), "y": n, "z": 0.5} for n in range(3)])
    assert batch["x"].pixels.tolist() == [[0, 0], [1, 1], [2, 2]] and batch["x"].name == ("0", "1", "2")
    assert (batch["y"].dtype, batch["z"].dtype) == (hy.int64, hy.float64)


class Noisy(data.Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return index, hy.rand(())


def test_workers_keep_the_order_and_the_draws():
    def epoch(workers):
        hy.manual_seed(0)
        return [[part.tolist() for part in batch] for batch in data.DataLoader(Noisy(), 2, num_workers=workers)]

    batches = epoch(3)
    assert [index for indices, _ in batches for index in indices] == list(range(12))
    assert len({value for _, values in batches for value in values}) == 12 and epoch(1) == batches


def test_a_workers_error_arrives():
    with pytest.raises(hy.DTypeError, match="object"):
        list(data.DataLoader([object()], num_workers=1))


def test_a_slow_batch_times_out():
    release = threading.Event()
    with pytest.raises(TimeoutError):
        list(data.DataLoader([1], num_workers=1, timeout=0.01, collate_fn=lambda _: release.wait(20)))
    release.set()


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: data.TensorDataset(hy.ones(2), hy.ones(3)),
        lambda: data.DataLoader([1], batch_size=0),
        lambda: data.DataLoader([1], shuffle=True, sampler=[0]),
        lambda: data.random_split(range(10), [3, 3]),
        lambda: data.default_collate([(1, 2), (1,)]),
        lambda: data.DataLoader(ROWS, 2, batch_sampler=[[0]]),
        lambda: data.DataLoader(ROWS, None, drop_last=True),
        lambda: data.DataLoader(stream(data, 1), shuffle=True),
        lambda: data.ConcatDataset([stream(data, 1)]),
        lambda: data.ConcatDataset([ROWS])[7],
        lambda: data.StackDataset(ROWS, [1]),
        lambda: data.RandomSampler(ROWS, num_samples=0),
        lambda: list(data.RandomSampler([], num_samples=1)),
        lambda: list(data.WeightedRandomSampler([1, -1], 1)),
        lambda: data.DistributedSampler(ROWS),
        lambda: data.DistributedSampler(ROWS, 2, 2),
    ],
)
def test_a_mistake_is_named(mistake):
    with pytest.raises(hy.Error):
        mistake()
