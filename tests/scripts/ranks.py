"""A script for any number of ranks, in the style of `torch.distributed`: python -m tests.scripts.ranks"""

import contextlib
import copy
import os

import hybrid as torch
import hybrid.distributed as dist
from hybrid import nn
from hybrid.testing import assert_close
from hybrid.utils.data import DataLoader, DistributedSampler, TensorDataset


def collectives(rank, size):
    values = torch.arange(1.0, size + 1)
    for op, combine in {"SUM": torch.sum, "AVG": torch.mean, "PRODUCT": torch.prod, "MAX": torch.max}.items():
        for dtype in (torch.float32, torch.bfloat16):
            dist.all_reduce(own := values[rank].to(dtype, copy=True), dist.ReduceOp[op], async_op=True).wait()
            assert own == combine(values)
    dist.reduce(own := torch.tensor([rank + 1]), dst=0)
    assert own == (values.sum() if rank == 0 else rank + 1)
    dist.broadcast(own := torch.full((2, 3), rank).T, size - 1)
    assert (own == size - 1).all()
    dist.all_gather(list(rows := torch.zeros(size, 1)), values[rank, None])
    dist.all_gather_into_tensor(joined := torch.zeros(size), values[rank, None])
    dist.gather(values[rank], list(first := torch.zeros(size)) if rank == 0 else None)
    assert rows.flatten().tolist() == joined.tolist() == values.tolist() and (rank or first.equal(values))
    dist.all_gather_object(names := [None] * size, str(rank))
    dist.broadcast_object_list(last := [rank], size - 1)
    assert (names, last) == ([str(each) for each in range(size)], [size - 1])
    dist.barrier()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.rare, self.unused = nn.Linear(3, 2), nn.Linear(3, 2), nn.Linear(1, 1)
        self.register_buffer("offset", torch.randn(2))

    def forward(self, x, index):
        """Only one rank uses `rare`."""
        rare = (index == 1)[:, None]
        return {"y": (self.body(x) + self.offset + (self.rare(x) * rare if rare.any() else 0)).tanh()}


def train(model, loader, quietly, wrap):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.1)

    @wrap
    def step(first, second):
        optimizer.zero_grad()
        with quietly():
            model(*first)["y"].square().mean().backward()
        model(*second)["y"].square().mean().backward()
        optimizer.step()

    for _ in range(2):
        for pair in zip(*[iter(loader)] * 2, strict=True):
            step(*pair)


def main():
    dist.init_process_group("gloo")
    rank, size = dist.get_rank(), dist.get_world_size()
    assert [os.environ[name] for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE")] == [str(rank), str(rank), str(size)]
    collectives(rank, size)
    data = TensorDataset(torch.arange(48.0).sin().view(16, 3), torch.arange(16))
    for wrap in (lambda step: step, torch.jit):
        torch.manual_seed(rank)
        model = dist.DistributedDataParallel(Net(), find_unused_parameters=True)
        alone = copy.deepcopy(model.module)
        model.module.offset += rank
        train(model, DataLoader(data, 4 // size, sampler=DistributedSampler(data, shuffle=False)), model.no_sync, wrap)
        train(alone, DataLoader(data, 4), contextlib.nullcontext, lambda step: step)
        assert_close(model.module.state_dict(), alone.state_dict())
    dist.destroy_process_group()
    print(f"rank {rank} of {size} agrees")


if __name__ == "__main__":
    main()
