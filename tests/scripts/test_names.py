"""The small names that scripts use round their training."""

import sys

import numpy as np
import pytest
import torch

import hybrid as hy
from hybrid.runtime.cpu import host

NAN = float("nan")
COMPARISONS = [
    lambda t: (t([1.0]), t([1 + 5e-6]), {}),
    lambda t: (t([1.0]), t([1 + 5e-5]), {}),
    lambda t: (t([1.0]).double(), t([1 + 5e-6]).double(), {}),
    lambda t: (t([1.0]).half(), t([1.001]).half(), {}),
    lambda t: (t([1.0]).half(), t([1.0005]), {"check_dtype": False}),
    lambda t: (t([1.0]), t([1.0]).double(), {}),
    lambda t: (t([1.0]), t(1.0), {}),
    lambda t: (t([NAN]), t([NAN]), {}),
    lambda t: (t([NAN, np.inf]), t([NAN, np.inf]), {"equal_nan": True}),
    lambda t: (t([2**60]), t([2**60 + 1]), {}),
    lambda t: (t([10]), t([11]), {"rtol": 0.1, "atol": 0}),
    lambda t: (t([[1, 2], [2, 1]]).T, t([[1, 2], [2, 1]]), {"check_stride": True}),
    lambda t: ({"a": [t(1), None, 2.0]}, {"a": (t(1), None, 2.0)}, {}),
    lambda t: ({"a": 1}, {"b": 1}, {}),
    lambda t: ([1.0, 2.0], [1.0], {}),
    lambda t: (1.0, 1.000001, {}),
    lambda t: (np.ones(2), np.ones(2), {}),
    lambda t: (np.ones(2, "f"), t([1.0, 1.0]), {}),
    lambda t: (t(1), t(1), {"rtol": 0}),
]


@pytest.mark.parametrize("case", COMPARISONS)
def test_assert_close_judges_as_pytorchs_does(case):
    def verdict(lib):
        actual, expected, options = case(lib.tensor)
        try:
            lib.testing.assert_close(actual, expected, **options)
        except (AssertionError, TypeError, ValueError) as error:
            return "differ" if isinstance(error, AssertionError) else "misused"
        return "close"

    assert verdict(hy) == verdict(torch)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32", "float32"])
@pytest.mark.parametrize("options", [{}, {"low": 0, "high": 3, "exclude_zero": True, "noncontiguous": True}])
def test_make_tensor_has_pytorchs_range(dtype, options):
    def facts(lib):
        x = lib.testing.make_tensor(50, 40, dtype=getattr(lib, dtype), device="cpu", **options)
        return tuple(x.shape), x.is_contiguous(), round(x.float().min().item()), round(x.float().max().item())

    assert facts(hy) == facts(torch)


def test_the_count_of_threads_reaches_new_programs(monkeypatch):
    monkeypatch.setattr(host, "_chosen_threads", None)
    hy.set_num_threads(3)
    assert hy.get_num_threads() == hy.compile(hy.relu, hy.ones(1)).threads == 3
    with pytest.raises(hy.ArgumentError):
        hy.set_num_threads(0)


def test_print_options():
    x = hy.tensor([1 / 3])
    hy.set_printoptions(precision=2)
    short = repr(x)
    hy.set_printoptions(profile="default")
    assert (short, repr(x)) == ("tensor([0.33])", "tensor([0.3333])")


def test_a_fork_of_the_generator_leaves_no_trace():
    with hy.random.fork_rng():
        inside = hy.rand(3)
    assert hy.equal(inside, hy.rand(3))


def test_the_first_device_of_a_type_is_that_type():
    assert hy.device("cpu:0") == hy.device("cpu", 0) == hy.device("cpu")
    with pytest.raises(hy.DeviceError, match="cpu:1"):
        hy.device("cpu", 1)


def test_an_absent_device_can_be_named_but_not_used():
    device, theirs = hy.device("cuda", 1), torch.device("cuda", 1)
    assert (device.type, device.index, str(device), repr(device)) == ("cuda", 1, str(theirs), repr(theirs))
    uses = [hy.ones(1).to, hy.nn.Linear(1, 1).to, hy.set_default_device, hy.Generator, lambda d: hy.rand(1, device=d)]
    for use in (*uses, lambda d: hy.compile(hy.relu, hy.ones(1), device=d)):
        with pytest.raises(hy.Error, match="cuda"):
            use(device)


def test_old_constructors_tell_a_shape_from_elements():
    def shapes(lib):
        size = lib.ones(2, 3).shape
        return [tuple(lib.Tensor(each).shape) for each in (size, size[1:], size + size, tuple(size), (1,), ())]

    assert shapes(hy) == shapes(torch) and hy.Tensor((2, 3)).tolist() == [2.0, 3.0]


def test_the_summary_writer_takes_tensors(tmp_path):
    from tensorboardX.proto.event_pb2 import Event

    with hy.utils.tensorboard.SummaryWriter(log_dir=tmp_path) as writer:
        weight = hy.arange(4.0, requires_grad=True)
        writer.add_scalar("loss", weight.sum(), global_step=7)
        writer.add_histogram("weight", weight)
        writer.add_image("picture", hy.zeros(3, 5, 6))
    content, events = next(tmp_path.iterdir()).read_bytes(), []
    while content:  # a length, its checksum, an event, its checksum
        end = 12 + int.from_bytes(content[:8], "little")
        events.append(Event.FromString(content[12:end]))
        content = content[end + 4 :]
    loss, histogram, picture = (each.summary.value[0] for each in events[1:])
    assert (events[1].step, loss.simple_value, histogram.histo.sum, picture.image.width) == (7, 6, 6, 6)


@pytest.mark.slow
def test_spawn_reports_a_process_that_fails():
    hy.multiprocessing.spawn(sys.exit)
    with pytest.raises(hy.DeviceError, match="process 1 ended with exit code 1"):
        hy.multiprocessing.spawn(sys.exit, nprocs=2)
