"""Transforms of functions, where the rows of `rare_ops.py` do not reach."""

import pytest
import torch

import hybrid as hy
from tests.peers import assert_close, flattened


def shared_layer(lib, x):
    model = lib.nn.Sequential(layer := lib.nn.Linear(3, 3, bias=False), layer)
    return lib.func.functional_call(model, {"0.weight": x.T @ x}, x, tie_weights=False)


CASES = {
    "one output twice": lambda lib, x: lib.func.jacrev(lambda a: (y := a.sin(), y))(x),
    "an empty output": lambda lib, x: lib.func.jacrev(lambda a: a[:0])(x),
    "a write to the argument": lambda lib, x: lib.func.jvp(lambda a: a.mul_(2), (x,), (x + 1,)),
    "an integer output": lambda lib, x: lib.func.jvp(lambda a: tuple(a.max(0)), (x,), (x + 1,)),
    "a complex map": lambda lib, x: lib.vmap(lib.exp)(x * 1j).imag,
    "an unmapped output": lambda lib, x: lib.vmap(lambda a: (a, x * 2), out_dims=(0, None))(x),
    "a layer in two places": shared_layer,
}


@pytest.mark.parametrize("name", CASES)
def test_matches_pytorch(name):
    ours, theirs = (flattened(CASES[name](lib, lib.arange(6.0).view(2, 3))) for lib in (hy, torch))
    for pair in zip(ours, theirs, strict=True):
        assert_close(*pair, 1e-6)


def test_a_gradient_is_by_the_argument_as_it_was_given():
    x = hy.tensor([-1.0, 2.0])
    assert hy.func.grad(lambda a: a.relu_().sum())(x).tolist() == [0, 1] and x.tolist() == [-1, 2]


def test_a_mapped_output_needs_its_axis():
    with pytest.raises(hy.ArgumentError, match="out_dims"):
        hy.vmap(hy.exp, out_dims=None)(hy.eye(2))
