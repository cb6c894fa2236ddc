"""The proof that rows are independent: it holds for common models, and never for one that mixes rows."""

import random

import numpy as np
import pytest

import hybrid as hy
import hybrid.nn.functional as F
from hybrid.ir.graph.interpreter import interpret
from hybrid.ir.passes.rows import Batch, independent_batch
from tests.compiler.guarded import assert_close, normal
from tests.random_graphs import random_function

X = normal(4, 4, 4)  # equal sizes, so that mixing up axes goes unnoticed by shapes
WEIGHT = hy.tensor(normal(4, 4, seed=1))


def proof_of(function):
    graph = hy.trace(function, X, dynamic=[{0: "batch"}])
    return graph, independent_batch(graph)


def assert_joins(graph, batch, x):
    """Running rows apart gives the parts of running them together."""
    together = interpret(graph, [x])
    apart = [interpret(graph, [part]) for part in np.split(x, [1, 3], batch.input_axes[0])]
    for whole, parts, axis in zip(together, zip(*apart, strict=True), batch.output_axes, strict=True):
        assert_close(parts[0] if axis is None else np.concatenate(parts, axis), whole, 1e-4)


def assigned(x):
    y = x.clone()
    y[:, [0, 2]] = x[:, 1:3] * 2
    y[:, :, 1] = 0
    return y


INDEPENDENT = {
    "encoder": hy.nn.TransformerEncoderLayer(4, 2, 8, batch_first=True),
    "convolution": hy.nn.Sequential(hy.nn.Conv1d(4, 3, 2), hy.nn.BatchNorm1d(3), hy.nn.MaxPool1d(2), hy.nn.Flatten()),
    "recurrent": lambda x, layer=hy.nn.LSTM(4, 3, 2, batch_first=True): layer(x)[1],  # noqa: B008
    "rows merged and split": lambda x: (x.reshape(-1, 4) @ WEIGHT).reshape(-1, 16),
    "rows merged last": lambda x: (WEIGHT @ x.permute(1, 2, 0).reshape(4, -1)).reshape(4, 4, -1),
    "class token": lambda x: hy.cat([WEIGHT[:1].expand(x.shape[0], 1, 4), x], 1),
    "embedding": lambda x: WEIGHT[x.argmax(1)],
    "top values": lambda x: x.topk(2, 1).values,
    "last token": lambda x: x[hy.arange(x.shape[0]), x[:, :, 0].argmax(1)],
    "flat offsets": lambda x: x.reshape(-1, 4)[hy.arange(x.shape[0]).unsqueeze(1) * 4 + hy.arange(3)],
    "gathered twice": lambda x: x.gather(2, x.argsort(2)).transpose(1, 2).gather(1, x.argsort(1)),
    "writes": assigned,
    "a shared output": lambda x: (x.cumsum(1), WEIGHT * 2),
}

DEPENDENT = {
    "mean over the batch": lambda x: x - x.mean(0),
    "mean over everything": lambda x: x / x.abs().max(),
    "softmax over the batch": lambda x: x.softmax(0),
    "batch statistics": lambda x: F.batch_norm(x, None, None, training=True),
    "the count of rows": lambda x: x / x.shape[0],
    "the number of a row": lambda x: x + hy.arange(x.shape[0])[:, None, None],
    "a table by row": lambda x: x + WEIGHT[: x.shape[0], None],
    "a constant for each row": lambda x: x + WEIGHT[:, None],
    "numbers of rows as a result": lambda x: (x, hy.arange(x.shape[0]) * 2),
    "an earlier row": lambda x: x[hy.arange(x.shape[0]) // 2],
    "the row before": lambda x: x[hy.arange(x.shape[0]) + -1],
    "past the end of the row": lambda x: x.flatten().index_select(0, hy.arange(x.shape[0]) * 16 + 16),
    "flat offsets from the end": lambda x: x.reshape(-1, 4)[hy.arange(x.shape[0]) * 4 + -4],
    "at the wrong distance": lambda x: x.flatten().index_select(0, hy.arange(x.shape[0]) * 15),
    "numbered along another axis": lambda x: x[:, 0].index_select(1, hy.arange(x.shape[0])),
    "numbered in another order": lambda x: x.transpose(0, 1).reshape(-1, 4).index_select(0, hy.arange(x.shape[0]) * 4),
    "flipped": lambda x: x.flip(0),
    "rolled": lambda x: hy.cat([x[1:], x[:1]]),
    "first row": lambda x: x + x[0],
    "running sum": lambda x: x.cumsum(0),
    "sorted": lambda x: x.sort(0).values,
    "similarities": lambda x: x[:, 0] @ x[:, 0].T,
    "rows as depth": lambda x: x[:, 0] @ (x[:, 0].T @ x[:, 0]),
    "reshaped for a transpose": lambda x: x.reshape(16, -1).T,
    "merged in two orders": lambda x: (x.reshape(-1, 4) + x.transpose(0, 1).reshape(-1, 4)).reshape(-1, 4, 4),
    "doubled": lambda x: hy.cat([x, x]),
    "picked by data": lambda x: x[x[:, 0].argmax(1) * 0],
    "convolved along the batch": lambda x: F.conv1d(x.permute(1, 2, 0), WEIGHT[:, :, None].expand(4, 4, 3), padding=1),
    "pooled along the batch": lambda x: F.max_pool1d(x.permute(1, 2, 0), 3, 1, 1),
    "attention along the batch": lambda x: F.scaled_dot_product_attention(*[x.transpose(0, 1)] * 3),
    "recurrent along the batch": lambda x, layer=hy.nn.GRU(4, 3): layer(x)[0],  # noqa: B008
    "a second output": lambda x: (x, x.sum()),
}


@pytest.mark.parametrize("name", INDEPENDENT)
def test_proved(name):
    graph, batch = proof_of(INDEPENDENT[name])
    assert isinstance(batch, Batch), batch
    assert_joins(graph, batch, normal(5, 4, 4))


@pytest.mark.parametrize("name", DEPENDENT)
def test_not_proved(name):
    assert isinstance(proof_of(DEPENDENT[name])[1], str)


def test_the_reason_names_the_operation_and_its_line():
    assert proof_of(DEPENDENT["running sum"])[1].startswith(f"cumsum at {__file__}:")
    assert "no dynamic dimension" in independent_batch(hy.trace(hy.relu, X))
    assert "'y' does not have" in independent_batch(hy.trace(lambda x, y: x + y, X, X[0], dynamic=[{0: "n"}, None]))


def test_the_batch_need_not_come_first_or_have_one_name():
    graph = hy.trace(lambda x, y: (x + y).cumsum(0), X, X, dynamic=[{0: "time", 1: "a"}, {0: "time", 1: "b"}])
    assert independent_batch(graph) == Batch(frozenset("ab"), (1, 1), (1,))


def test_random_models():
    proved = 0
    for seed in range(80):
        function, arrays = random_function(seed)
        graph = hy.trace(function, *arrays, dynamic=[{0: "rows"}])
        if isinstance(batch := independent_batch(graph), Batch):
            assert_joins(graph, batch, random_function(seed, 5)[1][0])
            proved += 1
        else:
            assert batch.startswith(("sum", "slice", "size")), batch
    assert 60 < proved < 80


def shuffled(seed):
    """Views and operations that treat the batch like any other axis."""

    def function(x):
        rng, values = random.Random(seed), [x]
        for _ in range(rng.randrange(1, 7)):
            x, other = values[-1], rng.choice(values)
            axis, sizes = rng.randrange(x.ndim), [2, 4, -1][rng.randrange(2) :]
            steps = [
                lambda x=x: x.permute(rng.sample(range(x.ndim), x.ndim)),
                lambda x=x, sizes=sizes: x.reshape(rng.sample(sizes, len(sizes))),
                lambda x=x, other=other: x * 0.5 + other.reshape(x.shape),
                lambda x=x, axis=axis: rng.choice([x.cumsum, x.softmax, x.flip])(axis),
                lambda x=x, axis=axis: x - x.amax(axis, keepdim=True),
            ]
            values.append(rng.choice(steps)())
        return values[-1].reshape(rng.choice([(-1, 16), (16, -1), (4, -1, 4)]))

    return function


@pytest.mark.slow
def test_random_views_never_fool_the_proof():
    proofs = [proof_of(shuffled(seed)) for seed in range(400)]
    for graph, batch in proofs:
        if isinstance(batch, Batch):
            assert_joins(graph, batch, normal(6, 4, 4))
    assert 20 < sum(isinstance(batch, Batch) for _, batch in proofs) < 380
