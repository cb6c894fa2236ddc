"""The operation table and the cases that other libraries got wrong, compiled for the GPU and eagerly on it."""

import numpy as np
import pytest

import hybrid as hy
from tests.cases import CASES
from tests.gpu.support import default_device
from tests.op_table import OPS, Exactly, listed


def function_on(device, op):
    """Two rows call factories. The others must not depend on the default device."""

    def function(*tensors):
        with default_device(device if op.name in ("factories", "inv and solve") else None):
            return op.on(hy)(*tensors)

    return function


def compiled(function, *arrays):
    return hy.compile(function, *arrays, device="gpu")(*arrays)


def eagerly(function, *arrays):
    results = listed(function(*(hy.tensor(array, device="gpu") for array in arrays)))
    assert all(result.device.type == "gpu" for result in results)
    return [result.cpu().numpy() for result in results] if len(results) > 1 else results[0].cpu().numpy()


def dtypes_of(op):
    return [dtype for dtype in op.dtypes if dtype != "float64"]


def gradients(op, sample, device):
    arrays = zip(op.arrays(sample, "float32"), sample, strict=True)
    tensors = [
        hy.tensor(array, device=device, requires_grad=array.dtype.kind == "f" and not isinstance(entry, Exactly))
        for array, entry in arrays
    ]
    results, rng = listed(function_on(device, op)(*tensors)), np.random.default_rng(0)
    weights = [hy.tensor(rng.uniform(0.5, 1.5, x.shape), dtype=hy.float32, device=device) for x in results]
    sum((result * weight).sum() for result, weight in zip(results, weights, strict=True)).backward()
    found = [x.grad for x in tensors if x.requires_grad]
    assert all(gradient.device.type == device for gradient in found)
    return [gradient.cpu().numpy() for gradient in found]


def each(ops):
    return pytest.mark.parametrize("op", ops, ids=lambda op: op.name)


def check(op, run, dtype, samples):
    for sample in samples:
        arrays = op.arrays(sample, dtype)
        op.check(run(function_on("gpu", op), *arrays), op.eager(arrays), dtype)


@each([op for op in OPS if op.compiles])
def test_first_sample_compiled(op):
    check(op, compiled, dtypes_of(op)[0], op.samples[:1])


@pytest.mark.slow
@each([op for op in OPS if op.compiles])
def test_other_samples_compiled(op):
    first, *others = dtypes_of(op)
    check(op, compiled, first, op.samples_for(first)[1:])
    for dtype in others:
        check(op, compiled, dtype, op.samples[-1:])


@pytest.mark.slow
@each(OPS)
def test_eager(op):
    for dtype in dtypes_of(op):
        check(op, eagerly, dtype, [op.samples[0], *op.samples_for(dtype)[len(op.samples) :]])


@pytest.mark.slow
@each([op for op in OPS if op.differentiable])
def test_eager_gradients(op):
    op.check(gradients(op, op.samples[0], "gpu"), gradients(op, op.samples[0], "cpu"), "float32")


@each([op for op in OPS if op.errors])
def test_bad_input_is_refused(op):
    for sample, error in op.errors:
        with pytest.raises(error) as raised:
            eagerly(op.on(hy), *op.arrays(sample, dtypes_of(op)[0]))
        assert isinstance(raised.value, hy.Error)


@pytest.mark.parametrize("run", [compiled, eagerly])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_cases(case, run):
    if case.name == "lowest integer by -1":
        case = case._replace(expected=hy.DeviceError, message="does not fit in the 32 bits")
    case.check(run)
