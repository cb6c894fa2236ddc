"""What scripts ask of tensors beside arithmetic: hooks, types, layouts, sizes and draws."""

import pickle

import numpy as np
import pytest
import torch

import hybrid as hy
from hybrid.ops import gamma_functions

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def plain(value):
    if isinstance(value, tuple | list):
        return [plain(each) for each in value]
    return value.tolist() if hasattr(value, "tolist") else str(value).removeprefix("hybrid.").removeprefix("torch.")


def hooks_see_the_whole_gradient(lib):
    x, seen = lib.tensor([1.0, 2.0], requires_grad=True), []
    y = x * 3
    early = y * y  # used before it has its hook
    y.register_hook(lambda g: seen.append(g.clone()))
    y.register_hook(lambda g: g * 2)
    y.register_hook(lambda g: g * 100).remove()
    x.register_hook(lambda g: g.clamp(max=60))
    x.register_post_accumulate_grad_hook(lambda leaf: seen.append(leaf.grad.clone()))
    y.retain_grad()
    total = (early + y).sum()
    for _ in range(2):
        total.backward(retain_graph=True)
    return seen, x.grad, y.grad, y.retains_grad, x.retains_grad, lib.autograd.grad(total, x)


def a_retained_gradient_follows_a_write(lib):
    x, seen = lib.tensor([1.0, 2.0], requires_grad=True), []
    y = x + 1
    y.retain_grad()
    y.register_hook(seen.append)
    y.mul_(3).sum().backward()
    return y.grad, seen


def backward_to_chosen_inputs(lib):
    a, b = (lib.tensor([2.0], requires_grad=True) for _ in range(2))
    middle = a * b
    (middle * middle).backward(inputs=[a, middle])
    return a.grad, b.grad, middle.grad


def jacobians(lib):
    f, (a, b) = lib.autograd.functional, lib.tensor([[1.0, 2.0], [3.0, 5.0]])

    def cubic(x):
        return (x * x * x.flip(0)).sum()

    def pair(x, y):
        return x * y.sum(), y * y

    products = f.vjp(pair, (a, b), (b, a)), f.jvp(pair, (a, b), (b, a)), f.hvp(cubic, a, b), f.vhp(cubic, a, b)
    return f.jacobian(pair, (a, a)), f.hessian(cubic, a), products


def old_constructors(lib):
    x = lib.DoubleTensor([[1, 2]])
    leaf = lib.autograd.Variable(x, requires_grad=True)
    kinds = [
        getattr(lib, f"{stem}Tensor")(1).dtype for stem in ["Half", "BFloat16", "Int", "Short", "Char", "Byte", "Bool"]
    ]
    tests = isinstance(x, lib.DoubleTensor), isinstance(x, lib.FloatTensor), isinstance(x, lib.autograd.Variable)
    return kinds, tests, x.type(), lib.ByteTensor(x.size()).zero_(), x.new([3]), leaf.requires_grad, x.requires_grad


def sizes_and_facts(lib):
    x = lib.zeros(2, 3, 4, pin_memory=False, layout=lib.strided)
    sizes = x.shape[1:].numel(), (x.size() + (5,)).numel(), ((5,) + x.shape).numel(), lib.Size([]).numel()  # noqa: RUF005
    facts = x.is_cuda, x.is_cpu, x.is_sparse, x.layout, x.nbytes, x.nelement(), x.ndimension(), x.get_device()
    asked = lib.numel(x), lib.is_floating_point(x), lib.is_complex(x), x.is_signed(), x.is_same_size(x[0])
    lib._assert(lib.is_nonzero(lib.ones(1)), "one is not 0")
    return sizes, facts, asked, x[1].data_ptr() - x.data_ptr(), x.to("cpu", lib.float32, False, True) is x


def type_rules(lib):
    whole, limits = lib.ones(1, dtype=lib.int8), lib.iinfo(lib.int16)
    rules = lib.result_type(whole, 1.0), lib.promote_types(lib.int8, lib.uint8), lib.can_cast(lib.float, lib.int)
    return rules, limits.bits, limits.min, limits.max


def default_type(lib):
    lib.set_default_dtype(lib.float64)
    try:
        made = lib.tensor([0.1]), lib.zeros(1), lib.rand(1), lib.arange(2) / 3, lib.eye(1), lib.linspace(0, 1, 2)
        made += lib.Tensor([1]), lib.full((1,), 0.5), lib.arange(2).exp(), lib.nn.Linear(1, 1).weight
        return [each.dtype for each in made], made[0], lib.get_default_dtype(), lib.finfo().eps
    finally:
        lib.set_default_dtype(lib.float32)


def memory_formats(lib):
    last, x = lib.channels_last, lib.zeros(2, 3, 4, 5)
    y, volume = x.to(memory_format=last), lib.empty(2, 3, 4, 5, 6, memory_format=lib.channels_last_3d)
    made = y, volume, y.contiguous(), x.contiguous(memory_format=last), lib.ones_like(x, memory_format=last)
    made += y.clone(memory_format=lib.preserve_format), y.to(lib.float64, memory_format=lib.contiguous_format)
    same = y.to(memory_format=last) is y, y.contiguous(memory_format=last) is y
    return [(each.stride(), each.is_contiguous(memory_format=last)) for each in made], same


@pytest.mark.parametrize(
    "script",
    [
        *(hooks_see_the_whole_gradient, a_retained_gradient_follows_a_write, backward_to_chosen_inputs, jacobians),
        *(old_constructors, sizes_and_facts, type_rules, default_type, memory_formats),
    ],
)
def test_a_script_gives_what_it_does_with_pytorch(script):
    assert plain(script(hy)) == plain(script(torch))


def nan_gradient():
    with hy.autograd.detect_anomaly():
        (hy.zeros(1, requires_grad=True).sqrt() * 0).backward()


def hook_of_another_shape():
    x = hy.ones(2, requires_grad=True)
    x.register_hook(hy.sum)
    x.sum().backward()


@pytest.mark.parametrize(
    ("action", "error"),
    [
        (nan_gradient, hy.AutogradError),
        (lambda: hy._assert(hy.zeros(1), "none"), AssertionError),
        (hook_of_another_shape, hy.AutogradError),
        (lambda: hy.ones(1).register_hook(print), hy.AutogradError),
        (lambda: hy.ones(2, requires_grad=True).unsqueeze_(0), hy.AutogradError),
        (lambda: hy.exp(hy.ones(2, requires_grad=True), out=hy.empty(2)), hy.AutogradError),
        (lambda: hy.exp(hy.ones(2), out=hy.empty(3)), hy.ShapeError),
        (lambda: hy.exp(hy.ones(2), out=hy.LongTensor(2)), hy.DTypeError),
        (lambda: hy.ones(4).as_strided([2], [2]).zero_(), hy.ArgumentError),
        (lambda: hy.ones(4).as_strided([3], [2]), hy.OutOfRangeError),
        (lambda: hy.ones(2).cuda(), hy.DeviceError),
        (lambda: hy.zeros(2, layout=hy.sparse_coo), hy.ArgumentError),
        (lambda: hy.ones(2).contiguous(memory_format=hy.channels_last), hy.ShapeError),
        (lambda: hy.set_default_dtype(hy.int64), hy.DTypeError),
        (lambda: hy.bincount(hy.tensor([1, -1])), hy.OutOfRangeError),
        (lambda: hy.ones(2).index_add(0, hy.tensor([2]), hy.ones(1)), hy.OutOfRangeError),
        (lambda: hy.ones(2).masked_scatter(hy.ones(2).bool(), hy.ones(1)), hy.OutOfRangeError),
        (lambda: hy.ones(2).kthvalue(3), hy.ShapeError),
        (lambda: hy.ones(2).quantile(1.5), hy.ArgumentError),
        (lambda: hy.linalg.matrix_exp(hy.eye(2).long()), hy.DTypeError),
        (lambda: hy.linalg.cholesky(-hy.eye(2)), hy.linalg.LinAlgError),
        (lambda: hy.sparse_coo_tensor([[0], [2]], [1.0], (2, 2)).to_dense(), hy.OutOfRangeError),
        (lambda: hy.sparse_coo_tensor([[0], [2]], [1.0], (2, 2)) @ hy.eye(2), hy.OutOfRangeError),
        (lambda: hy.sparse_coo_tensor([[0, 0]], [1.0, 1.0]).values(), hy.ArgumentError),
        (lambda: hy.exp(hy.eye(2).to_sparse()), hy.ArgumentError),
        (lambda: hy.poisson(-hy.ones(1)), hy.ArgumentError),
    ],
)
def test_bad_input_is_refused(action, error):
    with pytest.raises(error):
        action()


def test_a_backward_that_is_once_differentiable():
    class Square(hy.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        @hy.autograd.function.once_differentiable
        def backward(ctx, gradient):
            return hy.tensor(2 * ctx.saved_variables[0].numpy()) * gradient

    x = hy.tensor(3.0, requires_grad=True)
    (slope,) = hy.autograd.grad(Square.apply(x), x, create_graph=True)
    assert slope.item() == 6
    with pytest.raises(hy.AutogradError, match="once_differentiable"):
        slope.backward()


def test_late_names_and_sizes_pickle():
    values = hy.meshgrid, hy.LongTensor, hy.channels_last, hy.ones(2, 3).shape
    assert pickle.loads(pickle.dumps(values)) == values


def test_a_gamma_draw_moves_as_its_quantile_does():
    a = torch.tensor([0.02, 0.3, 1, 2.5, 9, 150], dtype=torch.float64)[:, None]
    x = a * torch.tensor([0.7, 0.99, 1.01, 1.3, 2]).double() + torch.tensor([0, 0, 0, 1, 2.5])
    step, density = a * 1e-5, torch.distributions.Gamma(a, 1.0).log_prob(x).exp()
    rise = torch.where(x < a, torch.igamma(a - step, x) - torch.igamma(a + step, x), 0)
    rise += torch.where(x < a, 0, torch.igammac(a + step, x) - torch.igammac(a - step, x))
    slope = gamma_functions.draw_slope(*hy.broadcast_tensors(hy.tensor(a.numpy()), hy.tensor(x.numpy())))
    np.testing.assert_allclose(slope, rise / (2 * step * density), rtol=1e-5)


def gamma_case(a):
    return lambda x: hy._standard_gamma(x * a), lambda k: torch.igamma(k * 0 + a, k)


def poisson_case(rate):
    return lambda x: hy.poisson(x * rate), lambda k: torch.igammac(k + 1, k * 0 + rate)


def binomial_case(n, p):
    chances = torch.distributions.Binomial(n, p).log_prob(torch.arange(n + 1.0)).exp()
    return lambda x: hy.binomial(x * n, x * p), lambda k: chances.cumsum(0)[k.long()]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("draw", "cdf"),
    [
        *map(gamma_case, (0.2, 40)),
        *map(poisson_case, (0.5, 9.9, 10, 900)),
        *map(binomial_case, (5, 21, 900), (0.3, 0.5, 0.8)),
        (lambda x: x.exponential_(2), lambda k: 1 - (-2 * k).exp()),
        (lambda x: x.geometric_(0.3), lambda k: 1 - 0.7**k),
        (lambda x: x.cauchy_(1, 2), torch.distributions.Cauchy(1, 2).cdf),
        (lambda x: x.log_normal_(1, 2), torch.distributions.LogNormal(1, 2).cdf),
        (lambda x: x.random_(2, 7), lambda k: (k - 1) / 5),
        (lambda x: x.byte().random_(), lambda k: (k + 1) / 256),
    ],
)  # fmt: skip
def test_draws_have_their_distribution(draw, cdf):
    hy.manual_seed(0)
    values, counts = np.unique(draw(hy.ones(20_000)), return_counts=True)
    assert np.abs(counts.cumsum() / 20_000 - cdf(torch.tensor(values).double()).numpy()).max() < 0.015


@pytest.mark.slow
def test_a_compiled_step_notices_a_new_hook_and_a_new_default_type():
    weight, seen = hy.ones(2, requires_grad=True), []

    @hy.jit
    def step(x):
        weight.grad = None
        (weight * x).sum().backward()
        return weight.grad * 1, hy.zeros(1)

    def gradients():
        return [step(hy.full((2,), 3.0))[0].tolist() for _ in range(4)]

    assert gradients() == [[3, 3]] * 4
    with weight.register_hook(lambda g: seen.append(g) or g * len(seen)):
        assert gradients() == [[3 * n] * 2 for n in range(1, 5)]
    assert gradients() == [[3, 3]] * 4
    hy.set_default_dtype(hy.float64)
    try:
        assert step(hy.ones(2, dtype=hy.float32))[1].dtype is hy.float64
    finally:
        hy.set_default_dtype(hy.float32)


@pytest.mark.slow
def test_a_large_sparse_product_eagerly_and_as_a_steps_argument():
    rng = np.random.default_rng(0)
    dense = hy.tensor(rng.normal(size=(300, 64)), dtype=hy.float32, requires_grad=True)

    def step(matrix):
        product = matrix @ dense
        return product.detach(), *hy.autograd.grad(product.square().sum(), dense)

    compiled = hy.jit(step)
    for _ in range(3):
        matrix = hy.sparse_coo_tensor(rng.integers(0, 200, (2, 2000)), hy.rand(2000), (200, 300))
        for results in (step(matrix), compiled(matrix)):
            for actual, expected in zip(results, step(matrix.to_dense()), strict=True):
                np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-3)
