"""A training script for `mpiexec`: python -m tests.shipping.data_parallel SCENARIO FOLDER"""

import os
import sys
from pathlib import Path

import pytest

import hybrid as hy
import hybrid.nn.functional as F
from hybrid.utils.data import DataLoader, TensorDataset
from tests.compiler.guarded import normal

DATA = TensorDataset(hy.tensor(normal(49, 5)), hy.tensor(normal(49, 3).argmax(1)))


def model_for(seed):
    hy.manual_seed(seed)
    model = hy.nn.Sequential(hy.nn.Linear(5, 9), hy.nn.LayerNorm(9), hy.nn.Tanh(), hy.nn.Linear(9, 3))
    model[0].bias.requires_grad = False
    return model


def train(model, loader, wrap=lambda step: step, average_gradients=lambda _: None, average=lambda loss: loss):
    """SGD shows a gradient's scale, which Adam would hide."""
    optimizer = hy.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    def step(x, y):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        average_gradients(model.parameters())
        hy.nn.utils.clip_grad_norm_(model.parameters(), 0.8)
        optimizer.step()
        return average(loss.detach())

    step = wrap(step)
    losses = [step(x, y) for _ in range(2) for x, y in loader]
    return {**model.state_dict(), "losses": hy.stack(losses)}


def main(scenario, folder):
    from hybrid.cluster import mpi

    rank = mpi.get_rank()
    for function in (mpi.shard, mpi.broadcast_weights, mpi.average_gradients):
        with pytest.raises(hy.ArgumentError, match="got int"):
            function(3)
    for name, wrap in {"eager": lambda step: step, "jit": hy.jit}.items():
        model = model_for(rank)
        mpi.broadcast_weights(model)
        if rank == 1:
            match scenario:
                case "raise":
                    raise RuntimeError("planted failure")
                case "exit":
                    sys.exit(0)
                case "crash":
                    os._exit(3)
                case "differ":
                    model[0].bias.requires_grad, model[1].bias.requires_grad = True, False  # of equal sizes
        result = train(model, DataLoader(mpi.shard(DATA), 5), wrap, mpi.average_gradients, mpi.average)
        hy.save(result, Path(folder, f"{name}{rank}"))


if __name__ == "__main__":
    main(*sys.argv[1:])
