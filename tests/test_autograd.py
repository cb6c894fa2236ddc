"""The tape: accumulation, writes in place, threads, depth, memory, and custom functions."""

import gc
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import hybrid as hy
from hybrid.autograd import Function, grad, gradcheck
from hybrid.core import tape


def leaf(values, dtype=None):
    return hy.tensor(values, dtype=dtype, requires_grad=True)


def test_broadcast_operands_get_gradients_of_their_own_shapes():
    a, b = hy.ones(4, 1, requires_grad=True), hy.ones(1, 4, requires_grad=True)
    (a * b).sum().backward()
    assert (a.grad.tolist(), b.grad.tolist()) == ([[4]] * 4, [[4] * 4])


def test_repeated_indices_and_uses_add_up():
    w = leaf([2.0, 2.0, 2.0])
    assert grad(w[[0, 0, 2]].sum(), w)[0].tolist() == [2, 0, 1]
    assert grad((w * w * w).sum(), w)[0].tolist() == [12] * 3
    assert grad(w[:2].sum() + w[1:].sum() + w[:2].sum(), w)[0].tolist() == [2, 3, 1]
    assert w.grad is None


def test_gradients_accumulate_in_memory_of_their_own():
    a, b, seed = leaf([1.0, 2.0]), leaf([3.0, 4.0]), hy.tensor([1.0, 10.0])
    (a + b).backward(seed)
    (a * 2).backward(seed)
    assert (a.grad.tolist(), b.grad.tolist(), seed.tolist()) == ([3, 30], [1, 10], [1, 10])


def test_a_root_has_no_slope_at_zero():
    x = leaf([0.0, 0.0])
    assert grad(x.std() + x.norm() + x.norm(0.5), x)[0].tolist() == [0, 0]


def test_freezing_and_thawing_before_backward_loses_no_gradient():
    w = leaf(3.0)
    loss = w * w + w.requires_grad_(False) * 5
    w.requires_grad_()
    loss.backward()
    assert w.grad.item() == 6


def test_a_context_takes_attributes_of_any_name():
    class Scaled(Function):
        forward = staticmethod(lambda ctx, x: vars(ctx).update(time=2.0, total=3.0, parents=None) or x * 6)
        backward = staticmethod(lambda ctx, gradient: gradient * ctx.time * ctx.total)

    w = leaf(1.0)
    assert grad(Scaled.apply(w * 2) + w, w)[0].item() == 13


def test_the_gradient_flows_through_a_batchs_statistics():
    x = leaf([[1.0], [2.0], [6.0]], hy.float64)
    assert grad(hy.nn.BatchNorm1d(1).double()(x).sum(), x)[0].abs().max() < 1e-12  # the sum is always 0


@pytest.mark.parametrize("size", [2, 100_000])
def test_changing_a_saved_tensor_names_the_operation(size):
    x = hy.ones(size, requires_grad=True)
    y = x.softmax(0)
    y[0] = 1
    with pytest.raises(hy.AutogradError, match=r"softmax saved .* changed in place"):
        y.sum().backward()
    loss = (x * x).sum()
    x.detach().add_(1)
    with pytest.raises(hy.AutogradError, match="mul saved"):
        loss.backward()


def test_a_second_backward_needs_the_graph_retained():
    loss = (x := leaf(1.0)).exp()
    loss.backward(retain_graph=True)
    loss.backward()
    assert x.grad.item() == pytest.approx(2 * loss.item())
    with pytest.raises(hy.AutogradError, match="retain_graph"):
        loss.backward()


def test_backward_frees_what_was_saved_without_the_collector():
    gc.disable()
    try:
        hidden = leaf([1.0, 2.0]).exp()
        memory, loss = weakref.ref(hidden._storage.data), hidden.sin().sum()
        del hidden
        assert memory() is not None
        loss.backward()
        assert memory() is None
    finally:
        gc.enable()


def test_switches():
    x = leaf(1.0)

    @hy.no_grad()
    def stream():
        yield x * 2

    with hy.no_grad():
        assert not (x * 2).requires_grad
        with hy.enable_grad():
            assert (x * 2).requires_grad
    with hy.set_grad_enabled(False):
        assert not hy.is_grad_enabled()
    items = stream()
    assert not next(items).requires_grad and hy.is_grad_enabled()
    assert not hy.inference_mode(lambda: x * 2)().requires_grad


def test_threads_train_without_interference():
    def train(slope):
        w = leaf(0.0)
        for _ in range(200):
            (w - slope).square().backward()
            with hy.no_grad():
                w -= 0.1 * w.grad
            w.grad = None
        return w.item()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(train, range(4))) == pytest.approx(range(4), abs=1e-5)


@pytest.mark.slow
def test_a_deep_graph_takes_linear_time_and_no_recursion(frozen_heap):
    def seconds(depth):
        start, y = time.process_time(), (x := leaf(1.0))
        for _ in range(depth):
            y = y * 1.0
        y.backward()
        assert x.grad.item() == 1
        del y
        return time.process_time() - start

    assert seconds(100_000) < 30 * seconds(10_000)


def test_a_gradient_never_searches_the_tape_before_its_inputs():
    class Unvisited(tape.Record):
        parents = property(lambda _: pytest.fail("it was searched"), lambda *_: None)

    x = hy.tensor(1.0)
    x._record = Unvisited("old", ())
    assert grad((y := x * 2) * 3, y)[0].item() == 3


class Polar(Function):
    @staticmethod
    def forward(ctx, x, y, scale):
        radius = (x * x + y * y).sqrt()
        ctx.save_for_backward(x, y, radius)
        ctx.scale = scale
        return radius, x * scale, (x > 0)

    @staticmethod
    def backward(ctx, g_radius, g_scaled, _):
        x, y, radius = ctx.saved_tensors
        return g_radius * x / radius + g_scaled * ctx.scale, g_radius * y / radius, None


class StraightThrough(Function):
    @staticmethod
    def forward(x):
        return x.round()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.factor = 1

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.factor


def test_a_custom_function_with_several_outputs_differentiates_twice():
    x, y = leaf([1.0, -2.0], hy.float64), leaf([0.5, 3.0], hy.float64)
    assert gradcheck(lambda x, y: Polar.apply(x, y, 3.0), (x, y))
    assert gradcheck(lambda x, y: grad(Polar.apply(x, y, 3.0)[0].sum(), (x, y), create_graph=True), (x, y))


def test_gradcheck_catches_a_gradient_that_is_not_the_slope():
    x = leaf([0.3], hy.float64)
    assert grad(StraightThrough.apply(x), x)[0].item() == 1
    assert not gradcheck(StraightThrough.apply, x, raise_exception=False)
    with pytest.raises(hy.AutogradError, match="differences give"):
        gradcheck(StraightThrough.apply, x)


@pytest.mark.parametrize(
    ("returned", "error"), [((), hy.AutogradError), (hy.ones(3), hy.ShapeError), (1.0, hy.AutogradError)]
)
def test_a_wrong_custom_gradient_is_refused(returned, error):
    class Wrong(StraightThrough):
        backward = staticmethod(lambda ctx, gradient: returned)

    with pytest.raises(error, match=r"Wrong\.backward"):
        Wrong.apply(leaf([1.0, 2.0])).sum().backward()


@pytest.mark.parametrize(
    "action",
    [
        lambda: hy.ones(1).backward(),
        lambda: (leaf([1.0, 2.0]) * 2).backward(),
        lambda: (leaf([1.0, 2.0]) * 2).backward(hy.ones(3)),
        lambda: leaf([1.0]).add_(1),
        lambda: leaf([1.0])[0].add_(1),
        lambda: leaf([1]),
        lambda: leaf([1.0]).numpy(),
        lambda: setattr(leaf([1.0]), "grad", hy.ones(2)),
        lambda: grad(leaf(1.0) * 2, leaf(1.0)),
    ],
)
def test_misuse_is_refused(action):
    with pytest.raises(hy.Error):
        action()


@pytest.mark.parametrize(("dtype", "count"), [(hy.bfloat16, 400), (hy.float16, 2100)])
def test_an_embedding_of_16_bits_sums_its_gradient_in_float32(dtype, count):
    weight = hy.ones(2, 2).to(dtype).requires_grad_()
    hy.nn.functional.embedding(hy.zeros(count).long(), weight).sum().backward()
    assert weight.grad.tolist() == [[count, count], [0, 0]]
