"""Every operation on tensors without axes, and on tensors without elements, gives what PyTorch gives."""

import numpy as np
import pytest
import torch

import hybrid as hy
from hybrid.ir.graph.interpreter import interpret
from hybrid.ir.passes.lowering import lower
from tests.op_table import OPS, F, assigned, listed

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SHAPES = [(), (0,), (0, 3), (3, 0), (0, 0), (2, 0, 3), (0, 2, 4), (0, 2, 4, 4), (2, 0, 4, 4), (1,)]
ALONG = (
    "sum prod mean var std amax amin max min argmax argmin all any logsumexp softmax log_softmax cumsum sort argsort"
)
WHOLE = "sum prod mean var std max min argmax argmin all any norm sort t squeeze flatten nonzero tril diag diagonal"


def zeros_like(lib, x):
    return lib.zeros_like(x, dtype=lib.int64)


def method(name, *arguments):
    return lambda lib, x: getattr(x, name)(*arguments)


OF_ONE = [op for op in OPS if len(op.samples[0]) == 1 and op.dtypes[0] == "float32" and op.compiles]
CALLS = {
    **{op.name: op.function for op in OF_ONE if op.name not in ("split and use all", "adaptive_avg_pool2d 1")},
    "mean of each image": lambda lib, x: F(lib).adaptive_avg_pool2d(x[:, :, :], 1),
    **{f"{name} of all": method(name) for name in WHOLE.split()},
    **{
        f"{name}{arguments}": method(name, *arguments)
        for dim in (0, -1)
        for name, *arguments in [
            *((name, dim) for name in f"{ALONG} flip squeeze unsqueeze unbind flatten".split()),
            *((name, dim, True) for name in ("sum", "max", "argmin", "amin", "logsumexp", "any")),
            *(("topk", k, dim) for k in (0, 1)),
            *(("norm", p, dim) for p in (0, 1, 2, np.inf, -np.inf)),
            *((name, 0, dim) for name in ("transpose", "movedim", "split", "repeat_interleave")),
            *((name, 2, dim) for name in ("roll", "chunk", "split", "repeat_interleave")),
            *(("unfold", dim, size, 1) for size in (0, 1)),
            ("narrow", dim, 0, 0),
            ("unflatten", dim, (-1, 1)),
        ]
    },
    "roll of all": method("roll", 1),
    "flip of none": method("flip", ()),
    "permute": lambda lib, x: x.permute(tuple(range(x.ndim))[::-1]),
    "transposes": lambda lib, x: (x.T, x.mT),
    "repeat": lambda lib, x: (x.repeat(2, 1, 1, 1), x.repeat(0, 1, 2, 1), x.repeat_interleave(2)),
    "reshape": lambda lib, x: (x.reshape(-1), x.view(1, -1), x.expand(2, *x.shape)),
    "plus": lambda lib, x: +x,
    "gather": lambda lib, x: (x.gather(0, zeros_like(lib, x)), x.gather(-1, zeros_like(lib, x))),
    "gather by a row": lambda lib, x: x.gather(0, lib.tensor([0, 0])),
    "gather by a number": lambda lib, x: x.gather(0, lib.tensor(0)),
    "gather nothing": lambda lib, x: x.gather(0, lib.tensor([0])[:0]),
    "scatter": lambda lib, x: (x.scatter(0, zeros_like(lib, x), x * 2), x.scatter(-1, zeros_like(lib, x), 3.0)),
    "scatter in place": lambda lib, x: (
        x.clone().scatter_add_(0, zeros_like(lib, x), x).scatter_(0, zeros_like(lib, x), x)
    ),
    "scatter a row": lambda lib, x: x.scatter_add(0, lib.tensor([0, 0]), lib.ones(2, dtype=x.dtype)),
    "index_select": lambda lib, x: (x.index_select(0, lib.tensor([0])), x.index_select(-1, lib.tensor(0))),
    "index_select nothing": lambda lib, x: x.index_select(0, lib.tensor([0])[:0]),
    "index": lambda lib, x: (x[()], x[...], x[None], x[True], x[False], x[..., True, None]),
    "index by nothing": lambda lib, x: (x[[]], x[..., []]),
    "assign": lambda lib, x: tuple(assigned(x, key, 2) for key in ((), ..., None, True, False, x > 0)),
    "join": lambda lib, x: (lib.stack([x, x]), lib.stack([x, x], -1)),
    "cat": lambda lib, x: (lib.cat([x, x]), lib.cat([x, x], -1)),
    "products": lambda lib, x: (x.flatten() @ x.flatten(), x.flatten().outer(x.flatten()), lib.einsum("...,...", x, x)),
    "matmul": lambda lib, x: (x @ x.mT, x.mT @ x),
    "linear": lambda lib, x: F(lib).linear(x, lib.ones(2, x.shape[-1], dtype=x.dtype)),
    "normalize": lambda lib, x: (F(lib).normalize(x, dim=0), F(lib).cosine_similarity(x, x + 1, dim=-1)),
    "layer_norm": lambda lib, x: F(lib).layer_norm(x, x.shape[-1:]),
    "group_norm": lambda lib, x: F(lib).group_norm(x, 1),
    "batch_norm": lambda lib, x: F(lib).batch_norm(x[:, :], None, None, training=True),
    "attend": lambda lib, x: F(lib).scaled_dot_product_attention(x, x, x),
    "losses": lambda lib, x: (F(lib).mse_loss(x, x * 2), F(lib).huber_loss(x, x * 2), F(lib).kl_div(x, x * x)),
    "batchmean": lambda lib, x: F(lib).kl_div(x, x * x, reduction="batchmean"),
    "binary loss": lambda lib, x: F(lib).binary_cross_entropy(x.sigmoid(), lib.ones_like(x)),
    "cross_entropy": lambda lib, x: F(lib).cross_entropy(x, zeros_like(lib, x.sum(1))),
    "embedding": lambda lib, x: F(lib).embedding(zeros_like(lib, x), lib.ones(2, 3)),
    "one_hot": lambda lib, x: F(lib).one_hot(zeros_like(lib, x), 2),
}


def outcome(lib, function, values):
    x = lib.tensor(values, requires_grad=True)
    results = listed(function(lib, x))
    if tracked := [each.sum() for each in results if each.requires_grad]:
        sum(tracked).backward()
    return [each.detach().numpy() for each in (*results, lib.zeros_like(x) if x.grad is None else x.grad)]


@pytest.mark.parametrize("name", CALLS)
def test_matches_pytorch(name):
    function, compared = CALLS[name], 0
    for shape in SHAPES:
        values = np.full(shape, 0.75)
        try:
            expected = outcome(torch, function, values)
        except (RuntimeError, IndexError, ValueError, NotImplementedError, AssertionError):
            continue
        runs = [outcome(hy, function, values)]
        if expected[:-1] and "nonzero" not in name:
            runs.append(interpret(lower(hy.trace(lambda x: function(hy, x), values)), [values]))
        for run in runs:
            for ours, theirs in zip(run, expected, strict=False):
                np.testing.assert_allclose(ours, theirs, atol=1e-6, strict=True, err_msg=f"for shape {shape}")
        compared += 1
    assert compared or name in {op.name for op in OPS}
