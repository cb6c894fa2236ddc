"""Each row of the operation table, eagerly: values and gradients against PyTorch, and against differences."""

import numpy as np
import pytest
import torch

import hybrid as hy
from hybrid.ir.graph.interpreter import interpret
from tests.op_table import OPS, Exactly, listed

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
DIFFERENTIABLE = [op for op in OPS if op.differentiable]


def each(ops):
    return pytest.mark.parametrize("op", ops, ids=lambda op: op.name)


def inputs(lib, op, sample, dtype):
    arrays = op.arrays(sample, dtype)
    return [
        lib.tensor(array, requires_grad=array.dtype.kind == "f" and not isinstance(entry, Exactly))
        for array, entry in zip(arrays, sample, strict=True)
    ]


def gradients(lib, op, sample, dtype):
    """The results, and then the gradients of their sum under fixed weights."""
    tensors = inputs(lib, op, sample, dtype)
    results, rng = listed(op.on(lib)(*tensors)), np.random.default_rng(0)
    weights = [lib.tensor(np.asarray(rng.uniform(0.5, 1.5, tuple(result.shape)), dtype)) for result in results]
    sum((result * weight).sum() for result, weight in zip(results, weights, strict=True)).backward()
    return [each.detach().numpy() for each in (*results, *(x.grad for x in tensors if x.requires_grad))]


@each(OPS)
def test_values_match_pytorch(op):
    for dtype in op.dtypes:
        for sample in op.samples_for(dtype):
            arrays = op.arrays(sample, dtype)
            op.check(op.eager(arrays), op.eager(arrays, torch), dtype)


@each(DIFFERENTIABLE)
def test_gradients_match_pytorch(op):
    for sample in op.samples:
        op.check(gradients(hy, op, sample, "float64"), gradients(torch, op, sample, "float64"), "float64")


@each(DIFFERENTIABLE)
def test_gradients_match_differences(op):
    assert hy.autograd.gradcheck(op.on(hy), inputs(hy, op, op.samples[0], "float64"), atol=1e-6, rtol=1e-5)


@pytest.mark.slow
@each(DIFFERENTIABLE)
def test_second_derivatives_match_differences(op):
    tensors = inputs(hy, op, op.samples[0], "float64")

    def slope(*tensors):
        total = sum((result * result).sum() for result in listed(op.on(hy)(*tensors)))
        parts = hy.autograd.grad(total, [x for x in tensors if x.requires_grad], create_graph=True)
        return sum((part * hy.linspace(1, 2, part.numel()).view_as(part)).sum() for part in parts)

    assert hy.autograd.gradcheck(slope, tensors, atol=1e-4, rtol=1e-4)


@each([op for op in OPS if op.compiles])
def test_traced_graph_matches_eager(op):
    for sample in op.samples_for(op.dtypes[0]):
        arrays = op.arrays(sample, op.dtypes[0])
        op.check(interpret(hy.trace(op.on(hy), *arrays), arrays), op.eager(arrays), op.dtypes[0])


@each([op for op in OPS if op.errors])
def test_bad_input_is_refused(op):
    for sample, error in op.errors:
        with pytest.raises(error) as raised:
            op.eager(op.arrays(sample, op.dtypes[0]))
        assert isinstance(raised.value, hy.Error)
