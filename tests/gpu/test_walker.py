"""Each entry of the plan language, in plans that are put together here from single kernels."""

from dataclasses import replace

import numpy as np
import pytest

import hybrid as hy
from hybrid.ir.base.sizes import dim
from hybrid.ir.base.types import Condition
from hybrid.ir.plan.steps import Assign, Branch, Check, HostCall, Loop, Plan, ReadSize
from hybrid.runtime.gpu.arrays import download, upload
from hybrid.runtime.gpu.device import shared_device
from hybrid.runtime.gpu.layout import Planner
from hybrid.runtime.gpu.walker import Walker
from tests.gpu.support import counting, spoil_idle_memory
from tests.plans import WIDTH, buffer, copy, counting_down, step


def runner(source, result, *schedule):
    planner = Planner(device := shared_device(), Plan((source,), (result,), schedule), (), {})

    def run(array, **dims):
        spoil_idle_memory()
        given = {node: upload(node.attrs["value"]).block for node in planner.constants}
        with device.lock, counting() as run.grown:
            return download(Walker(planner, {source: upload(array).block, **given}, dims).run()[0])[0]

    return run


def test_a_loop_stacks_rows_until_its_data_ends_it():
    run = runner(*counting_down())
    for first, most in [(0, 9), (1, 9), (70, 99), (70, 33), (5, 0)]:
        x, turns = np.arange(first, first + WIDTH, dtype=np.float32), min(first, most)
        np.testing.assert_array_equal(run(x, n=most), x - np.arange(turns)[:, None])
        assert run.grown["readbacks"] == turns + 2


def test_a_loop_takes_the_same_memory_for_any_number_of_turns():
    x, state, after, result = (buffer(WIDTH) for _ in range(4))
    row = buffer(1)
    body = copy(row, state, dim("turn") % WIDTH), step(lambda x: x + 1, state, after), copy(after, state)
    run = runner(
        x, result, step(lambda x: x[:1] * 0, x, row), copy(x, state), Loop("turn", dim("n"), body), copy(state, result)
    )
    run(np.zeros(WIDTH, np.float32), n=3)
    assert run(np.zeros(WIDTH, np.float32), n=2000).tolist() == list(range(WIDTH, 0, -1))
    assert run.grown["bind_groups"] == run.grown["pipelines"] == run.grown["bytes_cached"] == 0


def test_only_the_branch_that_is_taken_runs_and_is_checked():
    x, result = buffer(WIDTH), buffer(WIDTH)
    check = Check({Condition(dim("n") - 5, ">="): "n is too small"})
    run = runner(x, result, Branch(dim("test"), (check, step(hy.neg, x, result)), (step(hy.square, x, result),)))
    x = np.arange(WIDTH, dtype=np.float32)
    np.testing.assert_array_equal(run(x, test=0, n=0), x * x)
    np.testing.assert_array_equal(run(x, test=2, n=5), -x)
    assert (run.grown["dispatches"], run.grown["readbacks"]) == (1, 1)
    with pytest.raises(hy.ShapeError, match="n is too small"):
        run(x, test=1, n=4)


def test_a_host_function_runs_between_kernels_and_may_use_the_gpu():
    x, operand, answer, result = (buffer(WIDTH) for _ in range(4))
    host = HostCall(lambda array: (hy.tensor(array[::-1].copy(), device="gpu") * 2).cpu().numpy(), operand, answer)
    run = runner(x, result, step(hy.neg, x, operand), host, step(lambda x: x + 1, answer, result))
    x = np.arange(WIDTH, dtype=np.float32)
    np.testing.assert_array_equal(run(x), 1 - 2 * x[::-1])


def test_a_late_buffer_of_several_bindings_is_read_after_its_type_shrank(monkeypatch):
    monkeypatch.setattr(device := shared_device(), "target", device.target._replace(page_bytes=256))
    monkeypatch.setattr(device.pipelines, "_target", device.target)
    x, late, result = buffer(131), buffer(dim("length")), buffer(131)
    reading = copy(x, result)
    schedule = Assign({"length": 131}), copy(x, late), Assign({"length": 1}), replace(reading, buffers=(late, result))
    assert runner(x, result, *schedule)(np.arange(131, dtype=np.float32)).tolist() == list(range(131))


def test_a_spoiled_value_never_steers_a_loop():
    x, going = buffer(dtype=hy.int64), buffer(dtype=hy.int64)
    test = step(lambda x: x * x, x, going), ReadSize("going", going)
    with pytest.raises(hy.DeviceError, match="does not fit"):
        runner(x, buffer(1), *test, Loop("turn", None, test, dim("going")))(np.array(100_000))
