"""`compile` without examples, as scripts for `torch.compile` call it."""

import copy

import pytest

import hybrid as hy


def test_without_examples_a_module_trains_and_behaves_as_itself():
    hy.manual_seed(0)
    plain = hy.nn.Sequential(hy.nn.Linear(3, 4), hy.nn.BatchNorm1d(4))
    model = hy.compile(copy.deepcopy(plain), mode="max-autotune", dynamic=True).train()
    x = hy.randn(5, 3)
    for each in (plain, model):
        optimizer = hy.optim.SGD(each.parameters(), 0.1)
        for _ in range(2):
            each.train()(x).abs().sum().backward()
            optimizer.step()
            with hy.no_grad():
                each.result = each.eval()(x)
    assert hy.allclose(model._orig_mod.result, plain.result, atol=1e-5) and len(model.forward.step.programs) == 1
    assert list(model.state_dict()) == list(plain.state_dict()) and not model[1].training
    holder = hy.nn.ModuleDict({"inner": copy.deepcopy(model)})
    holder.load_state_dict(holder.state_dict())
    assert [name for name, _ in holder.named_parameters()] == [f"inner.{name}" for name, _ in plain.named_parameters()]
    with pytest.raises(hy.ArgumentError, match="needs example inputs"):
        hy.compile(plain, precision="int8")


def test_as_a_decorator_it_compiles_a_whole_step_and_keeps_other_gradients():
    weight = hy.nn.Parameter(hy.ones(2))
    optimizer = hy.optim.SGD([weight], 0.25)

    @hy.compile
    def loss_of(x):
        return (weight * x).square().sum()

    @hy.compile(fullgraph=False)
    def step(x):
        optimizer.zero_grad()
        (loss := loss_of(x)).backward()
        optimizer.step()
        return loss

    assert [step(hy.ones(2)).item() for _ in range(3)] == [2, 0.5, 0.125] and step.step.programs
    assert loss_of(hy.ones(2)).requires_grad and loss_of.__name__ == "loss_of"
