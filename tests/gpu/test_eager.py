"""Tensors that live on the GPU."""

import copy

import numpy as np
import pytest
import wgpu

import hybrid as hy
from hybrid import nn
from hybrid.nn import functional as F
from hybrid.runtime.gpu.queue import Queue
from tests.gpu.support import assert_close, counting, default_device, floats


def gpu(array, **options):
    return hy.tensor(array, device="gpu", **options)


def test_the_ways_to_get_there_and_back():
    with default_device("gpu"):
        made = [hy.zeros(2), hy.arange(3), hy.randn(2), nn.Linear(2, 2).weight]
    made += [hy.ones(2).to("gpu"), hy.eye(2, device="gpu"), nn.BatchNorm1d(2).to("gpu").running_var]
    assert {str(each.device) for each in [*made, hy.ones_like(made[0]), copy.deepcopy(made[1])]} == {"gpu"}
    assert made[1].cpu().device.type == "cpu"
    assert (made[1].tolist(), made[1][2].item()) == ([0, 1, 2], 2)
    assert repr(made[1]) == "tensor([0, 1, 2], device='gpu')"
    with pytest.raises(ValueError, match="read-only"):
        made[0].numpy()[0] = 1


def test_commands_wait_until_a_value_is_read():
    a, b = floats(6, 4), floats(4, 5)
    x, y = gpu(a), gpu(b)
    with counting() as grown:
        result = hy.cat([(x @ y).T, (x - x.mean(0)).T + y[:, :1]], 0).sum(1) / x.sum()
    assert grown["readbacks"] == 0
    assert_close(result, np.concatenate([(a @ b).T, (a - a.mean(0)).T + b[:, :1]]).sum(1) / a.sum())
    with counting() as grown:
        np.asarray(((x @ y).T * x.sum()).relu())
    assert (grown["submissions"], grown["readbacks"]) == (1, 1)


def test_views_cost_nothing():
    x = gpu(floats(4, 6))
    with counting() as grown:
        views = [x.reshape(2, 12), x.T, x[1:, ::2], x.expand(3, 4, 6), x.flatten()]
    assert grown["dispatches"] == grown["bytes_in_use"] == 0
    assert_close(views[2], floats(4, 6)[1:, ::2])


def test_changing_numbers_shapes_and_positions_reuses_pipelines():
    def work(count, number):
        x = gpu(floats(count))
        return (x * number).exp(), gpu(floats(40, 3))[count]

    np.asarray(work(3, 0.5)[1])
    with counting() as grown:
        for count in (5, 7, 33):
            assert_close(work(count, 1 / count), [np.exp(floats(count) / count), floats(40, 3)[count]])
    assert grown["pipelines"] == 0


def test_writes_reach_views_but_not_copies():
    def scribble(x):
        row, flat, clone = x[1], x.view(-1), x.clone()
        row += 10
        x[:, 0] = hy.tensor([7.0, 8.0, 9.0])
        x.T[2:].mul_(x[0, 1])
        x.add_(x)
        x[[2, 0], [1, 3]] = 5
        return x, row, flat, clone

    assert_close(scribble(gpu(floats(3, 4))), scribble(hy.tensor(floats(3, 4))))


def test_numpy_functions_stay_on_the_gpu():
    a = floats(3, 4)
    x = gpu(a)
    with counting() as grown:
        results = [np.add(x, x), np.sum(x, axis=0), np.concatenate([x, x], 1), np.transpose(x), np.matmul(x, x.T)]
    assert grown["readbacks"] == 0
    assert {each.device.type for each in results} == {"gpu"}
    assert_close(results, [a + a, a.sum(0), np.concatenate([a, a], 1), a.T, a @ a.T])


def test_decompositions_go_through_the_host():
    a = floats(3, 3) + 3 * np.eye(3, dtype=np.float32)
    inverse, (u, s, vh) = hy.linalg.inv(gpu(a)), hy.linalg.svd(gpu(a))
    assert inverse.device.type == s.device.type == "gpu"
    assert_close([inverse, u * s @ vh], [np.linalg.inv(a), a])


@pytest.mark.parametrize("dtype", [hy.float16, hy.bfloat16])
def test_half_precision_tensors(dtype):
    x = hy.tensor(floats(32, 64)).to(dtype)
    with counting() as grown:
        moved = x.to("gpu")
    assert grown["bytes_in_use"] == 2 * x.numel()
    assert_close([moved[:5, 1:8] * 3 + 1, moved @ moved.T], [x[:5, 1:8] * 3 + 1, x @ x.T], 1e-2)


def test_gradients_cross_devices():
    x = hy.tensor(floats(3), requires_grad=True)
    (x.to("gpu").square().cpu() * 3).sum().backward()
    assert x.grad.device.type == "cpu"
    assert_close(x.grad, 6 * floats(3))


def test_random_draws_are_those_of_the_cpu():
    def draw(device):
        hy.manual_seed(5)
        return hy.rand(101, device=device), hy.randn(100, device=device), hy.randint(9, (7,), device=device)

    assert_close(draw("gpu"), draw("cpu"))


def test_mixed_devices_are_an_error():
    x = gpu(floats(3))
    for on_cpu in (hy.ones(3), hy.arange(3), hy.zeros(3) + 1, hy.from_numpy(floats(3))):
        with pytest.raises(hy.DeviceError, match="on the CPU beside tensors on the GPU"):
            x + on_cpu
    with pytest.raises(hy.DeviceError, match="one device"):
        nn.Linear(3, 3)(x)
    assert_close([x * hy.tensor(2.0), x[[2, 0]], x[x > -9]], [floats(3) * 2, floats(3)[[2, 0]], floats(3)])


def test_what_the_gpu_cannot_hold_is_an_error():
    for attempt in (lambda: gpu(np.ones(3)), lambda: gpu(floats(3)).double()):
        with pytest.raises(hy.DeviceError, match="no float64"):
            attempt()
    for attempt in (lambda: gpu([2**31]), lambda: gpu([1]) + 2**40, lambda: gpu([3e9]).long().item()):
        with pytest.raises(hy.DeviceError, match="does not fit in the 32 bits"):
            attempt()


def test_a_fault_is_raised_by_the_operation_that_meets_it():
    table = gpu(floats(5, 4))
    with pytest.raises(IndexError, match="index 7 is out of range for a size of 5"):
        F.embedding(gpu([1, 7]), table)
    with pytest.raises(IndexError):
        table[gpu([1, 7])] = table[:2] + 1
    count = gpu([2**31 - 2])
    count += 1
    with pytest.raises(hy.DeviceError, match="does not fit"):
        count += 1
    assert count.item() == 2**31 - 1
    assert_close(F.embedding(gpu([1, 2]), table), floats(5, 4)[1:3])


@pytest.mark.parametrize(("owner", "name"), [(wgpu.GPUPromise, "sync_wait"), (Queue, "read")])
def test_the_fault_of_an_interrupted_operation_is_not_raised_by_a_later_one(owner, name, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    largest, one = gpu([2**31 - 1]), gpu([1])
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, interrupt)
        with pytest.raises(KeyboardInterrupt):
            largest + one
    assert (one + one).item() == 2
    with pytest.raises(hy.DeviceError, match="does not fit"):
        largest + one


def test_a_counter_far_from_overflow_is_not_waited_for():
    norm, x = nn.BatchNorm1d(3).to("gpu"), gpu(floats(4, 3))
    with counting() as grown:
        for _ in range(3):
            norm(x)
    assert (grown["readbacks"], norm.num_batches_tracked.item()) == (0, 3)
