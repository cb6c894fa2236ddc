"""Branches, loops and sizes from data: eager mode, the interpreter, the compiled program and its file all agree."""

import numpy as np
import pytest
import torch

import hybrid as hy
from hybrid.ir.graph.interpreter import interpret
from hybrid.ir.plan.steps import Loop, entries
from hybrid.ops.control import loop, scan
from tests.compiler.guarded import assert_close

WEIGHT = hy.tensor(np.random.default_rng(0).normal(size=(4, 4)).astype(np.float32) / 2)


def branches(x):
    return hy.cond(x.sum() > 0, lambda a: (a @ WEIGHT.T, a), lambda a: (a.sin(), a[1:] * 2), (x,))


def by_size(x):
    return hy.cond(x.shape[0] > 3, lambda: x[3] + x[:3].view(3, 4), lambda: hy.ones(3, 4))


def halving(x):
    def body(count, a, b):
        return count + 1, b / 2, (a @ WEIGHT).tanh()

    return hy.while_loop(lambda count, a, b: (a.abs() + b.abs()).sum() > 1, body, (0, x, x * 3))


def growing(x):
    def body(rows, total):
        return hy.cat([rows, (rows[-1:] @ WEIGHT).cos()]), total + rows.sum()

    return hy.while_loop(lambda rows, _: rows.shape[0] < 6, body, (hy.cat([hy.ones(1, 4), x]), hy.zeros(())))


def shrinking(x):
    return hy.while_loop(lambda a: (a < 0).any(), lambda a: (a[a > a.min()] + 0.1,), (x.flatten(),))


def nested(x):
    def body(count, a):
        inner = hy.cond(
            count % 2 == 0, lambda: hy.while_loop(lambda b: b.sum() < 9, lambda b: b + 1, (a,))[0], lambda: -a
        )
        return count + 1, inner + a[a > 0].sum() / 100

    return hy.while_loop(lambda count, a: (count < 3) & (a.abs().sum() > 0), body, (0, x))


def stacking(x):
    (last, _), (rows,) = scan(
        lambda h, g, item: ((g, (h @ WEIGHT + item).tanh()), (h * g,)), [WEIGHT[0], WEIGHT[1]], [x]
    )
    _, (until,) = loop(lambda turn, a: (a.sum() < 20, [a + 1.5], [a * turn]), [last], 9)
    return last, rows, until


def selecting(x):
    keep = x[:, 0] > 0
    rounded = (x * 1.2).round()
    return (
        x[keep] * x[:, 1:2][keep],
        x[x > 0].sum(),
        x.masked_select(keep[:, None]),
        (x > 0.5).nonzero(),
        *hy.unique(rounded, return_inverse=True, return_counts=True),
        *hy.unique(rounded[:, :2].sign(), return_inverse=True, return_counts=True, dim=0),
        x.repeat_interleave(rounded[:, 0].abs().long(), 0),
    )


FUNCTIONS = [branches, by_size, halving, growing, shrinking, nested, stacking, selecting]
INPUTS = [np.random.default_rng(rows).normal(size=(rows, 4)).astype(np.float32) for rows in (5, 1, 0, 9, 2, 4)]


def listed(results):
    return [np.asarray(each) for each in (results if isinstance(results, tuple | list) else [results])]


def check(run, function):
    for x in (*INPUTS, -INPUTS[0]):
        for result, expected in zip(listed(run(x)), listed(function(hy.tensor(x))), strict=True):
            assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
            assert_close(result, expected)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_the_graph_and_its_program_give_eager_results(function, tmp_path):
    graph = hy.trace(function, INPUTS[0], dynamic=[{0: "rows"}])
    check(lambda x: interpret(graph, [x]), function)
    check(program := hy.compile(graph), function)
    program.save(tmp_path / "model.hyb", targets=[])
    check(hy.Program.load(tmp_path / "model.hyb"), function)


def test_selections_are_those_of_pytorch():
    x = np.array([[2, 0, np.nan], [2, 0, -0.0], [np.nan, 5, 1], [2, 0, -0.0]], np.float32)
    for call in (
        lambda lib, a: lib.unique(a, return_counts=True),
        lambda lib, a: lib.unique(a.nan_to_num(), return_inverse=True, return_counts=True),
        lambda lib, a: lib.unique(a.nan_to_num(), return_inverse=True, return_counts=True, dim=0),
        lambda lib, a: a.nan_to_num().unique(dim=-1),
        lambda lib, a: (a.nonzero(), a[0, 0].nonzero(), a[0, 1].nonzero(), *a[0, 0].nonzero(as_tuple=True)),
        lambda lib, a: lib.masked_select(a[0], a > 1),
    ):
        for result, expected in zip(listed(call(hy, hy.tensor(x))), listed(call(torch, torch.tensor(x))), strict=True):
            np.testing.assert_array_equal(result, expected, strict=True)


def test_a_branch_that_is_not_taken_cannot_fail():
    def function(x, index):
        return hy.cond(index < x.shape[0], lambda: x[index] + x.view(-1, 3).sum(), lambda: x.sum())

    program = hy.compile(function, hy.ones(6), hy.tensor(0), dynamic=[{0: "n"}, None])
    assert program(np.ones(4, np.float32), np.array(7)) == 4
    with pytest.raises(hy.ShapeError, match="n=4"):
        program(np.ones(4, np.float32), np.array(1))


def test_what_is_the_same_in_all_turns_is_computed_before_the_loop():
    def function(x):
        return hy.while_loop(lambda a: a.sum() < 99, lambda a: a + (x @ WEIGHT).exp(), (x,))

    (turns,) = (
        each for each in entries(hy.compile(function, INPUTS[0])._executable.plan.schedule) if type(each) is Loop
    )
    assert not any("matmul" in getattr(each, "name", "") for each in turns.body)


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: hy.cond(x > 0, hy.sin, hy.cos, (x,)), hy.ShapeError, "one element"),
        (lambda x: hy.cond(x[0] > 0, hy.sin, hy.argmax, (x,)), hy.DTypeError, "must agree"),
        (lambda x: hy.cond(x[0] > 0, lambda: (x, x), lambda: x), hy.ArgumentError, "differently"),
        (lambda x: hy.cond(x[0] > 0, lambda: x.add_(1), lambda: x), hy.TraceError, "in place"),
        (lambda x: hy.cond(x[0] > 0, hy.sin, hy.cos, x), hy.ArgumentError, "in a tuple"),
        (lambda x: hy.while_loop(lambda a: a[0] > 0, lambda a: a.sub_(1), (x,)), hy.TraceError, "in place"),
        (lambda x: hy.while_loop(lambda a: a.sum() > 0, lambda a: a[None], (x,)), hy.ShapeError, "must agree"),
        (
            lambda x: (kept := [], hy.cond(x[0] > 0, lambda: kept.append(x + 1) or x, lambda: x), kept[0] + 1)[2],
            hy.TraceError,
            "must return it",
        ),
    ],
)
def test_misuse_is_refused(function, error, message):
    with pytest.raises(error, match=message):
        hy.trace(function, hy.ones(3))


def test_gradients_flow_through_the_way_that_was_taken():
    def gradient(lib, control):
        x = lib.tensor([0.5, -1.0, 2.0], requires_grad=True)
        (y,) = control[1](lambda a: a.sum() < 9, lambda a: (a * a + 1,), (x,))
        control[0](y.sum() > 0, lambda a: a[a > 3].sum(), lambda a: a.sum(), (y,)).backward()
        return x.grad.numpy()

    def plain_loop(cond, body, carried):
        return plain_loop(cond, body, body(*carried)) if cond(*carried) else carried

    plain = (lambda test, then, otherwise, operands: (then if test else otherwise)(*operands), plain_loop)
    assert_close(gradient(hy, (hy.cond, hy.while_loop)), gradient(torch, plain))
