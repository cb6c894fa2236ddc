"""`utils.checkpoint` gives the gradients of a plain call, and keeps less."""

import tracemalloc

import pytest

import hybrid as hy
from hybrid import nn
from hybrid.testing import assert_close
from hybrid.utils.checkpoint import checkpoint, checkpoint_sequential


def directly(function, *args, **options):
    return function(*args, **options)


def tangled(run):
    """Draws, a history that the function reaches twice over, nested results, and a checkpoint in a checkpoint."""
    hy.manual_seed(0)
    layer, x = nn.Linear(4, 4), hy.randn(3, 4, requires_grad=True)
    early = x.tanh()

    def block(late, *, more):
        hidden = nn.functional.dropout(run(layer, late * early), 0.5).sin()
        return {"a": hidden, "b": [hidden[1:] * more[0][0], late], "unused": hidden.exp(), "count": hidden.argmax()}

    out = run(block, early.exp()[:], more=[x])
    loss = sum((each * hy.rand_like(each)).sum() for each in (out["a"], *out["b"]))
    return loss, [x, *layer.parameters()]


def first_order(run):
    loss, leaves = tangled(run)
    loss.backward()
    return [loss.detach(), *(each.grad for each in leaves), hy.rand(2)]


def second_order(run):
    loss, leaves = tangled(run)
    return hy.autograd.grad(hy.autograd.grad(loss, leaves[0], create_graph=True)[0].square().sum(), leaves)


@pytest.mark.parametrize("gradients", [first_order, second_order])
def test_gradients_and_later_draws_are_those_of_a_plain_call(gradients):
    assert_close(gradients(checkpoint), gradients(directly), rtol=1e-4, atol=1e-4)


def test_a_compiled_step_may_checkpoint():
    def train(run, wrap):
        hy.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5), nn.Tanh())
        optimizer = hy.optim.SGD(model.parameters(), 0.1)

        @wrap
        def step(x):
            optimizer.zero_grad()
            run(model, x).square().sum().backward()
            optimizer.step()

        for _ in range(5):
            step(hy.randn(3, 4))
        return model.state_dict()

    assert_close(train(checkpoint, hy.jit), train(directly, lambda step: step))


def test_what_lies_between_segments_is_not_kept():
    def kept(run):
        x = hy.ones(4000, requires_grad=True)
        tracemalloc.start()
        y = run([hy.sin] * 40, x)
        size = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        y.sum().backward()
        return size, x.grad

    (whole, expected), (part, found) = (kept(lambda f, x, n=n: checkpoint_sequential(f, n, x)) for n in (1, 8))
    assert part < whole / 2
    assert_close(found, expected)


def test_a_change_before_the_second_run_is_an_error():
    layer, x, others = nn.Linear(2, 2), hy.ones(2), [hy.ones(2, requires_grad=True) for _ in range(2)]
    for changed in (x, layer.weight):
        y = checkpoint(layer, x).sum()
        changed.detach().add_(1)
        with pytest.raises(hy.AutogradError, match="changed in place"):
            y.backward()
    with pytest.raises(hy.AutogradError, match="other tensors"):
        checkpoint(lambda: others.pop().sum()).backward()
