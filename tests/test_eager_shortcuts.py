"""Eager mode's quicker ways give what the plain ones do."""

import gc
import importlib.util
import math
import weakref

import numpy as np
import pytest
import torch

import hybrid as hy
from benchmarks.training_small_work import SMALL_WORK, tiny_mlp
from hybrid.core import misuse, replay, shortcuts
from hybrid.nn import functional as F
from tests.compiler.guarded import assert_close, normal
from tests.rare_ops import ROWS
from tests.test_rare_ops import Row


def test_replayed_steps_have_the_same_bits(monkeypatch):
    def losses():
        shortcuts.forget()
        replay._replay_for.cache_clear()
        hy.autograd.rules._replay_of.cache_clear()
        step = tiny_mlp(hy)
        return [step().item() for _ in range(24)]

    replayed = losses()
    monkeypatch.setattr(replay, "_CALLS_BEFORE_TRACING", 1000)
    monkeypatch.setattr(shortcuts, "CALLS_BEFORE", 1000)
    assert replayed == losses()


def test_the_modules_that_take_shortcuts_exist():
    assert [name for name in misuse._PURE if not importlib.util.find_spec(name)] == []


@pytest.fixture
def eagerly(monkeypatch):
    """A function has its shortcut from its second call."""
    shortcuts.forget()
    monkeypatch.setattr(shortcuts, "CALLS_BEFORE", 1)


@pytest.mark.slow
@pytest.mark.parametrize("text", ROWS, ids=lambda text: text[:50])
def test_a_shortcut_has_the_bits_and_strides_of_the_plain_call(text, monkeypatch):
    def outcome(calls_before):
        monkeypatch.setattr(shortcuts, "CALLS_BEFORE", calls_before)
        results = row.with_gradients(hy, row.tensors(hy, "float32", not row.flat))
        return [(each.stride(), each.dtype, each.shape, each.numpy(force=True).tobytes()) for each in results]

    row = Row(text)
    shortcuts.forget()
    plain = outcome(math.inf)
    assert outcome(1) == plain and outcome(1) == plain


def twice(function, *arguments):
    function(*arguments)
    result = function(*arguments)
    assert isinstance(result.grad_fn, shortcuts.ShortcutRecord)
    return result


def test_a_shortcut_sees_a_write_only_to_what_its_gradient_reads(eagerly):
    x, weight = hy.tensor(normal(3, 4)), hy.tensor(normal(5, 4), requires_grad=True)
    y = twice(F.linear, x, weight)
    y += 1
    weight.data.zero_()
    y.sum().backward(retain_graph=True)
    assert_close(weight.grad.numpy(), x.sum(0).expand(5, 4).numpy())
    x.zero_()
    with pytest.raises(hy.AutogradError, match="changed in place"):
        y.sum().backward()
    with pytest.raises(hy.AutogradError, match="changed in place"):
        twice(hy.softmax, weight, 1).mul_(2).sum().backward()
    (y := twice(hy.std, weight)).backward()
    with pytest.raises(hy.AutogradError, match="freed"):
        y.backward()


def test_a_shortcut_treats_an_expanded_operand_or_one_with_gaps_as_the_plain_call_does(eagerly):
    turned, weight = hy.ones(3, 2).T, hy.ones(5, 4, requires_grad=True)
    for _ in range(2):
        assert hy.mul(hy.ones(2, 3), turned).stride() == (3, 1)
        assert hy.mul(hy.ones(3).expand(2, 3), turned).stride() == (1, 2)
        product = hy.matmul(weight, part := hy.ones(4, 6)[:, :3])
        part.zero_()
        with pytest.raises(hy.AutogradError, match=r"float32\[4, 3\] tensor that matmul saved"):
            product.sum().backward()


def test_a_shortcut_differentiates_twice_after_its_operand_changed(eagerly):
    def curvature(lib):
        x = lib.tensor(normal(3, 4), requires_grad=True)
        for _ in range(2):
            total = (operand := x * 2).logsumexp(1).square().sum() + lib.nn.functional.mse_loss(x.sin(), x)
        if lib is hy:
            operand.zero_()
        (slope,) = lib.autograd.grad(total, x, create_graph=True)
        return lib.autograd.grad(slope.square().sum(), x)[0]

    assert_close(curvature(hy).numpy(), curvature(torch))


def test_a_shortcut_tells_arguments_apart_and_keeps_its_errors(eagerly):
    x, whole = hy.ones(2), hy.arange(2)
    for _ in range(3):
        assert [hy.mul(whole, factor).dtype for factor in (1, 1.0)] == [hy.int64, hy.float32]
        assert [hy.div(x, zero)[0].item() for zero in (0.0, -0.0)] == [math.inf, -math.inf]
        assert x.T.clone().add_(1).tolist() == [2, 2] and x[whole].tolist() == x.tolist() == [1, 1]
        F.binary_cross_entropy(x, x), hy.remainder(whole, whole + 1)
    with pytest.raises(hy.ArgumentError, match="division by 0"):
        hy.remainder(whole, whole)
    with pytest.raises(hy.OutOfRangeError, match="index 2"):
        x[whole + 1]
    try:
        hy.set_default_dtype(hy.float64)
        assert hy.mul(whole, 1.0).dtype is hy.float64
    finally:
        hy.set_default_dtype(hy.float32)


@pytest.mark.slow
@pytest.mark.parametrize("name", SMALL_WORK)
def test_the_benchmarks_small_work_follows_pytorch(name):
    assert_close(SMALL_WORK[name](hy)().detach().numpy(), SMALL_WORK[name](torch)())


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("used", [[0, 1, 2], [2, 0]])
def test_unbound_parts_differentiate_twice(used, axis):
    def curvature(lib):
        x = lib.tensor(normal(3, 3), requires_grad=True)
        parts = x.unbind(axis)
        (slope,) = lib.autograd.grad(sum((parts[n] ** 3).sum() * (n + 1) for n in used), x, create_graph=True)
        return lib.autograd.grad(slope.square().sum(), x)[0]

    assert_close(curvature(hy).numpy(), curvature(torch))


@pytest.mark.parametrize("k", [0, 3, 90, 100])
def test_a_compiled_topk_follows_pytorch(k):
    x = normal(90, 100)
    for ours, theirs in zip(hy.tensor(x).topk(k), torch.tensor(x).topk(k), strict=True):
        np.testing.assert_array_equal(ours.numpy(), theirs.numpy())


def test_the_tape_keeps_no_result_that_no_gradient_reads():
    x, weight = hy.tensor(normal(256, 256)), hy.tensor(normal(256, 256, seed=1), requires_grad=True)
    hidden = F.linear(x, weight)
    expected, storage, output = (hidden > 0).float().T @ x, weakref.ref(hidden._storage), hidden.relu()
    del hidden
    gc.collect(0)
    assert storage() is None
    output.sum().backward()
    assert_close(weight.grad.numpy(), expected.numpy())
