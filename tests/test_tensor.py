"""The tensor: making it, views and writes, types, NumPy and DLPack, and the cases that others got wrong."""

import itertools
import operator
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch

import hybrid as hy
from tests.cases import CASES
from tests.peers import array, assert_close


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_case(case):
    case.check(lambda function, *arrays: function(*map(hy.from_numpy, arrays)).numpy())


def test_the_old_constructors_share_where_pytorchs_do():
    def written(lib):
        sources = np.ones(2, "f"), np.ones(2), lib.ones(2), np.ones(2, np.int64)
        made = [*map(lib.Tensor, sources[:3]), lib.LongTensor(sources[3])]
        for each in sources:
            each[0] = 5
        return [each.tolist() for each in made]

    assert written(hy) == written(torch)


def test_the_old_constructor_keeps_the_history():
    x = hy.ones(2, requires_grad=True)
    (hy.Tensor(x * 2) + hy.Tensor(x)).sum().backward()
    assert x.grad.tolist() == [3, 3]


@pytest.mark.parametrize(
    "name", ["add", "sub", "mul", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift"]
)
def test_an_augmented_assignment_writes_in_place(name):
    x, apply = hy.tensor([13]), getattr(operator, f"i{name}")
    assert apply(x, 2) is x and x.item() == apply(13, 2)


def awkward_arrays(clean):
    unaligned = np.zeros(clean.nbytes + 1, np.uint8)[1:].view(clean.dtype).reshape(clean.shape)
    unaligned[:] = clean
    frozen = clean.copy()
    frozen.flags.writeable = False
    spaced, mirrored = np.repeat(clean, 2, 1)[:, ::2], clean[::-1].copy()[::-1]
    return [np.asfortranarray(clean), spaced, mirrored, frozen, unaligned, clean.astype(">f4")]


@pytest.mark.parametrize("rows", [3, 700])
def test_the_layout_of_an_array_changes_no_result(rows):
    def compute(x):
        return hy.nn.functional.layer_norm(x, [100]).softmax(0).T @ x

    clean = np.random.default_rng(0).standard_normal((rows, 100), np.float32)
    for awkward in awkward_arrays(clean):
        assert_close(compute(hy.as_tensor(awkward)), compute(hy.tensor(clean)), 1e-5)


@pytest.mark.parametrize(
    "make",
    [
        lambda lib: lib.tensor([[1, 2.5]]),
        lambda lib: lib.tensor([True]),
        lambda lib: lib.tensor(np.ones(2)),
        lambda lib: lib.tensor([lib.tensor(1.0, requires_grad=True), lib.tensor(2.0)]),
        lambda lib: lib.tensor([[lib.ones(1)], [lib.ones(1, 1)]]),
        lambda lib: lib.tensor([lib.tensor(1), 2.5, np.float32(1)]),
        lambda lib: lib.tensor([1, np.float64(2)]),
        lambda lib: lib.tensor([]),
        lambda lib: lib.Tensor([1, 2]),
        lambda lib: lib.zeros(2, 3, dtype=lib.int32, device="cpu"),
        lambda lib: lib.ones((2,)),
        lambda lib: lib.Tensor(2, 3).fill_(1).reshape(shape=(3, 2)).sum(axis=0, keepdims=True),
        lambda lib: lib.flip(lib.zeros(size=lib.Size([3])).scatter_(0, lib.tensor([0]), value=2), dims=[0]),
        lambda lib: lib.eye(2).where(lib.eye(2) > 0, 3).nonzero(as_tuple=True)[1],
        lambda lib: lib.tensor([0, 0.125]).half() * 1e5 / 1e6,
        lambda lib: lib.LongTensor([1, 2]).type(lib.float) * lib.pi,
        lambda lib: lib.full((2,), 7),
        lambda lib: lib.full_like(lib.arange(3), 2.5),
        lambda lib: lib.zeros_like(lib.arange(3), dtype=lib.bool),
        lambda lib: lib.arange(5, -3, -2),
        lambda lib: lib.arange(0, 1, 0.3),
        lambda lib: lib.linspace(-1, 1, 5),
        lambda lib: lib.eye(2, 3),
        lambda lib: lib.arange(3).repeat_interleave(lib.tensor([2, 0, 1])),
        lambda lib: lib.arange(3).to("cpu", lib.float64),
        lambda lib: lib.tensor([0, 2, 0, 1]).nonzero(),
        lambda lib: lib.nn.functional.one_hot(lib.tensor([0, 2])),
        lambda lib: lib.arange(24).view(2, 3, 4)[lib.tensor(1), :, [0, 1]],
        lambda lib: lib.tensor([2.0**n for n in range(-40, 40)], dtype=lib.float64).log2() % 1 == 0,
        lambda lib: lib.tensor([10.0**n for n in range(16)], dtype=lib.float64).log10().floor(),
        lambda lib: lib.tensor([0, 512]).half().std(correction=0),
        lambda lib: lib.tensor([1024]).half() / lib.tensor(2.0**16),
        lambda lib: lib.eye(2).any(dim=()),
        lambda lib: lib.tensor([2 in lib.eye(2), 1 in lib.eye(2)]),
        lambda lib: lib.stack(lib.ones(0).chunk(2)),
        lambda lib: lib.nn.functional.pad(lib.arange(12.0).view(1, 1, 3, 4), (-1, 2, 1, -1), "circular"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_factory_matches_pytorch(make):
    assert_close(make(hy), make(torch), 1e-7)


def test_promotion_matches_pytorch():
    names = ["bool", "uint8", "int8", "int32", "int64", "float16", "float32", "float64"]

    def operands(lib):
        return [lib.ones(shape, dtype=getattr(lib, name)) for name in names for shape in [(), (2,)]]

    def types(lib):
        pairs = itertools.product(operands(lib), [*operands(lib), True, 2, 2.5])
        return [(array(a * b).dtype, array(a / b).dtype) for a, b in pairs]

    assert types(hy) == types(torch)


def test_views_share_memory_and_copies_do_not():
    x = hy.arange(24.0).view(2, 3, 4)
    views = [x[1], x.mT, x.reshape(6, 4), x.flatten(), x[:, 1:, ::2], x.split(2, 2)[1], x.contiguous(), x.detach()]
    copies = [x.clone(), x[[0]], x.mT.reshape(-1), x.mT.contiguous(), x.flip(0), x + 0]
    assert all(np.shares_memory(each.numpy(), x.numpy()) for each in views)
    x.zero_()
    assert not any(each.any() for each in views) and all(each.any() for each in copies)
    assert (x.stride(), x.mT.stride(), x[:, 1:, ::2].stride(2), x.numel()) == ((12, 4, 1), (12, 1, 4), 2, 24)
    assert x.is_contiguous() and not x.mT.is_contiguous()


def test_assignment_matches_pytorch():
    def run(lib):
        x = lib.arange(24.0).view(2, 3, 4)
        x[0, 1] = 5
        x[:, [0, 2], [1, 3]] = lib.tensor([-1.0, -2.0])
        x[x > 20] = lib.tensor([7.0, 8.0])
        x[1, ..., 0] += 100
        x[[1, 0], :, [2, 3]] *= 2
        x.mT[0].clamp_(max=6)
        x[0] = x[1].flip(0) + x[0]
        x.data -= 1
        for row, column in lib.tensor([[0, 2], [1, -1]]):
            x[row][column] += 1
        return x

    assert_close(run(hy), run(torch))


def test_methods_in_place_match_pytorch():
    def run(lib):
        x, bits = lib.arange(1.0, 7).double().view(2, 3), lib.arange(4)
        y = x.new_tensor([3, 1, 2]).expand_as(x) + x.new_ones(3) * x.new_full((2, 1), 0.5).type_as(x)
        x.pow_(2).addcmul_(y, y).addcdiv_(y, y + 1).lerp_(y, 0.25).sqrt_().exp_().floor_divide_(0.7).remainder_(y)
        x.neg_().abs_().sigmoid_().tanh_().scatter_add_(1, lib.tensor([[1], [2]]), y).relu_().tril_(1).triu_()
        return x + bits.bitwise_or_(4).bitwise_and_(6).bitwise_xor_(1)[1:]

    assert_close(run(hy), run(torch))


def test_arrays_go_in_and_out_without_copies():
    source = np.arange(6, dtype=np.float32).reshape(2, 3)
    x = hy.from_numpy(source)
    for shared in (np.asarray(x), x.numpy(), np.from_dlpack(x.T), hy.from_dlpack(source).numpy()):
        assert np.shares_memory(shared, source)
    torch.from_dlpack(x)[0, 0] = 9
    hy.from_dlpack(theirs := torch.zeros(2))[1] = 4
    assert (source[0, 0], theirs[1].item()) == (9, 4)
    assert not np.shares_memory(hy.tensor(source).numpy(), source)


@pytest.mark.parametrize(
    "compute",
    [
        lambda x: np.add(x, x),
        lambda x: np.ones(3) - x,
        lambda x: np.float64(2) * np.exp(x),
        lambda x: np.maximum(x, 0.5) ** 2,
        lambda x: np.ones((4, 2)) @ x,
        lambda x: np.dot(x, np.arange(3.0)),
        lambda x: np.sum(x, axis=0),
        lambda x: np.mean(x, 1, keepdims=True),
        lambda x: np.std(x) + np.var(x, axis=1, ddof=1),
        lambda x: np.max(x, axis=(0, 1)),
        lambda x: np.cumsum(x),
        lambda x: np.concatenate([x, np.ones((1, 3))]),
        lambda x: np.stack((x, x), axis=-1),
        lambda x: np.where(x > 0.5, np.clip(x, 0.6, 0.7), np.transpose(np.reshape(x, (3, 2)))),
        lambda x: np.einsum("ij,kj", x, x),
        lambda x: np.linalg.inv(x[:, :2]),
    ],
)
def test_numpy_functions_dispatch_to_us(compute):
    values = np.random.default_rng(0).random((2, 3))
    result = compute(hy.tensor(values, requires_grad=True))
    assert isinstance(result, hy.Tensor) and result.requires_grad
    np.testing.assert_allclose(array(result), compute(values), rtol=1e-12, strict=True)


def test_other_numpy_functions_read_arrays_and_never_drop_a_gradient():
    x, total = hy.tensor([3.0, 1.0, 2.0]), np.zeros(3)
    total += x
    assert (np.median(x), np.sum(x, where=[True, False, True]), total.tolist()) == (2, 5, [3, 1, 2])
    with pytest.raises(hy.AutogradError, match="detach"):
        np.median(x.requires_grad_())


def test_repr():
    assert repr(hy.tensor([[1.5, 2], [3, 4]])) == "tensor([[1.5, 2. ],\n        [3. , 4. ]])"
    assert (
        repr(hy.ones(1, dtype=hy.float64, requires_grad=True))
        == "tensor([1.], dtype=hybrid.float64, requires_grad=True)"
    )
    assert "grad_fn=<exp backward>" in repr(hy.ones(1, requires_grad=True).exp())
    assert len(repr(hy.zeros(1000, 1000))) < 500 and f"{hy.tensor(0.25):.1%}" == "25.0%"


def test_devices():
    hy.set_default_device("cpu")
    assert hy.ones(1).device == hy.device("cpu") == hy.get_default_device() and str(hy.ones(1).device) == "cpu"
    assert not hy.cuda.is_available()
    with pytest.raises(hy.DeviceError, match="cuda"):
        hy.ones(1, device="cuda")


@pytest.mark.parametrize(
    ("action", "error"),
    [
        (lambda: hy.tensor([[1], [2, 3]]), hy.ShapeError),
        (lambda: hy.tensor("text"), hy.DTypeError),
        (lambda: hy.sum([1, 2]), hy.ArgumentError),
        (lambda: hy.zeros(2, layout="sparse"), hy.ArgumentError),
        (lambda: hy.nn.Linear(2, 2)(np.ones(2)), hy.ArgumentError),
        (lambda: hy.nn.Flatten()(np.ones((2, 2))), hy.ArgumentError),
        (lambda: hy.nn.MSELoss()(hy.ones(2), np.ones(2)), hy.ArgumentError),
        (lambda: hy.ones(2).sum(dim=0, axis=0), hy.ArgumentError),
        (lambda: hy.ones(2).add_(1, beta=2), hy.ArgumentError),
        (lambda: hy.ones(2).view_as([1, 2]), hy.ArgumentError),
        (lambda: hy.zeros(-1), hy.ShapeError),
        (lambda: hy.ones(2, 3).view(4), hy.ShapeError),
        (lambda: hy.ones(2).sum(1), IndexError),
        (lambda: hy.ones(2)[2], IndexError),
        (lambda: hy.ones(2)[0, 0], IndexError),
        (lambda: hy.ones(2)[0.5], hy.ArgumentError),
        (lambda: hy.ones(2)[np.ones(2, np.uint8)], hy.DTypeError),
        (lambda: hy.eye(2)[[[0, 1], [1, 0]]], hy.ArgumentError),
        (lambda: hy.tensor([hy.ones(2)]), hy.ShapeError),
        (lambda: hy.max(hy.ones(2), 0.5), hy.ArgumentError),
        (lambda: hy.ones(2).item(), hy.ShapeError),
        (lambda: hy.ones(1).expand(3).add_(1), hy.ArgumentError),
        (lambda: hy.ones(2).add_(hy.ones(2, 2)), hy.ShapeError),
        (lambda: hy.arange(2).div_(2), hy.DTypeError),
        (lambda: hy.einsum("ij,jk", hy.ones(2, 3), hy.ones(2, 3)), hy.ShapeError),
        (lambda: hy.einsum("ij->ik", hy.ones(2, 3)), hy.ArgumentError),
        (lambda: hy.linalg.inv(hy.zeros(2, 2)), hy.ArgumentError),
        (lambda: hy.linalg.inv(hy.ones(2, 3)), hy.ShapeError),
        (lambda: hy.trace(hy.linalg.inv, hy.eye(2)), hy.TraceError),
    ],
)
def test_bad_input_is_refused(action, error):
    with pytest.raises(error) as raised:
        action()
    assert isinstance(raised.value, hy.Error)


def test_small_eager_work_loads_no_heavy_package():
    script = (
        "import sys, hybrid; hybrid.nn.Linear(3, 2)(hybrid.ones(1, 3)).sum().backward();"
        "print({'llvmlite', 'wgpu', 'onnx', 'ml_dtypes', 'networkx', 'rich', 'matplotlib'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


@pytest.mark.parametrize("dtype", ["int64", "int8", "uint8"])
def test_clipping_activations_keep_integers(dtype):
    def results(lib):
        x, functional = lib.tensor([0, 3, 7, 100], dtype=getattr(lib, dtype)), lib.nn.functional
        return +x, functional.relu6(x), functional.hardtanh(x, 1.5, 3.5), functional.relu6(x.clone(), inplace=True)

    for pair in zip(results(hy), results(torch), strict=True):
        assert_close(*pair)


@pytest.mark.parametrize(
    "function", [lambda x: x.clamp(0, 1), lambda x: x.clamp(min=0), lambda x: x.max(), lambda x: x.min()]
)
def test_gradients_at_nan_match_pytorch(function):
    def gradient(lib):
        x = lib.tensor([np.nan, 0.5, 2, np.nan], requires_grad=True)
        return lib.autograd.grad(function(x).sum(), x)[0]

    assert_close(gradient(hy), gradient(torch))


@pytest.mark.parametrize("divide", [hy.floor_divide, hy.fmod, hy.remainder, partial(hy.div, rounding_mode="trunc")])
def test_integer_division_by_zero_is_refused(divide):
    with pytest.raises(hy.ArgumentError, match="division by 0"):
        divide(hy.arange(3), hy.tensor([1, 0, 1]))
