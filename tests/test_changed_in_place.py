"""Tensors and modules that change in place: shapes, assigned states, attributes, and rows of sparse tables."""

import pickle

import pytest
import torch

import hybrid as hy
from tests.peers import assert_close, twins


@pytest.mark.parametrize("part", [lambda x: x, lambda x: x[1:, 1:]], ids=["base", "view"])
def test_a_result_keeps_its_gradient_when_reshaped_in_place(part):
    def run(lib):
        weight = lib.arange(9.0).view(3, 3).clone().requires_grad_()
        whole = weight * weight
        x = part(whole)
        x.t_().unsqueeze_(0)
        x[0, 1].mul_(weight[0, 1])
        (x.cumsum(1).sin().sum() + whole.sum()).backward()
        return x, weight.grad

    for pair in zip(run(hy), run(torch), strict=True):
        assert_close(*pair, 1e-4)


@pytest.mark.parametrize("change", [lambda x: x.t_(), lambda x: x.unsqueeze_(0), lambda x: x.resize_(3, 3)])
def test_a_view_from_before_a_reshape_in_place_refuses_gradients(change):
    x, weight = hy.zeros(2, 2), hy.ones((), requires_grad=True)
    row = x[0]
    change(x)
    assert row.add_(1).tolist() == [1, 1]
    with pytest.raises(hy.AutogradError, match="take the view again"):
        row.add_(weight)
    x.add_(weight)
    with pytest.raises(hy.AutogradError, match="take the view again"):
        row.sum()


def test_an_assigned_state_is_shared_and_keeps_its_type():
    source, model = (hy.nn.Sequential(hy.nn.Linear(2, 2), hy.nn.BatchNorm1d(2)) for _ in range(2))
    state, weight = source.double().state_dict(), model[0].weight
    model[0].bias.requires_grad_(False)
    with pytest.raises(hy.ShapeError):
        model.load_state_dict(state | {"1.bias": hy.ones(3)}, assign=True)
    assert model[0].weight is weight
    model.load_state_dict(state, assign=True)
    assert [each.data_ptr() for each in model.state_dict().values()] == [each.data_ptr() for each in state.values()]
    assert [each.requires_grad for each in model.parameters()] == [True, False, True, True]


def test_a_parameter_takes_attributes_which_a_compiled_step_follows():
    weight = hy.nn.Parameter(hy.ones(2))
    step = hy.jit(lambda x: x * weight.detach() * getattr(weight, "gain", 1))
    assert [step(hy.ones(2))[0].item() for _ in range(4)] == [1] * 4
    for weight.gain in (2, 3):
        assert [step(hy.ones(2))[0].item() for _ in range(4)] == [weight.gain] * 4
    assert pickle.loads(pickle.dumps(weight)).gain == 3


@pytest.mark.parametrize("wrap", [lambda step: step, pytest.param(hy.jit, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ["Embedding", "EmbeddingBag"])
def test_sparse_adam_moves_a_row_that_was_looked_up_for_a_zero_gradient(name, wrap):
    def train(lib, table, wrap):
        optimizer = lib.optim.SparseAdam(table.parameters(), 0.1)

        @wrap
        def step(rows, gain):
            table(rows + 1).sum().backward()  # thrown away
            table.zero_grad()
            (table(rows[:1]).sin().sum() * gain + table(rows[1:]).sin().sum()).backward()
            optimizer.step()

        for rows, gain in (([0, 1], 1.0), ([2, 3], 1.0), ([0, 3], 0.0), ([1, 2], 0.0), ([3, 0], 0.0)):
            step(lib.tensor(rows).view(2, 1), lib.tensor(gain))
        return table.weight

    ours, theirs = twins(lambda lib: getattr(lib.nn, name)(5, 2, sparse=True))
    assert_close(train(hy, ours, wrap), train(torch, theirs, lambda step: step), 1e-6)
