"""Random numbers."""

import hashlib
import struct
import threading

import numpy as np
import pytest

import hybrid as hy


def test_a_seed_keeps_its_values():
    """Saved runs depend on them. They are worked out here in plain integers."""
    hy.manual_seed(1)

    def scrambled(x):
        x = (x ^ x >> 16) * 0x85EBCA6B % 2**32
        x = (x ^ x >> 13) * 0xC2B2AE35 % 2**32
        return x ^ x >> 16

    key = struct.unpack("<4I", hashlib.blake2b(struct.pack("<QQ", 1, 0), digest_size=16).digest())
    assert hy.rand(5).tolist() == [(scrambled((scrambled(n ^ key[0]) + key[1]) % 2**32) >> 8) / 2**24 for n in range(5)]


def test_elements_draws_and_seeds_are_independent():
    """Chi-squared on a 32 x 32 grid of pairs: its mean is 1023, and its deviation 45."""
    count = 1 << 18
    first, second, other_seed = hy.rand(count), hy.rand(count), hy.rand(count, generator=hy.Generator().manual_seed(2))
    low_bits, wide = first * 2**19 % 1, hy.rand(count, dtype=hy.float64)
    pairs = [(first, second), (first, other_seed), (first, low_bits), (wide, wide * 2**32 % 1)]
    for a, b in pairs + [(each, each.roll(lag)) for each in (first, low_bits) for lag in (1, 2, 16, 256, 65536)]:
        cells = np.bincount(((a * 32).long() * 32 + (b * 32).long()).numpy(), minlength=1024)
        assert abs(((cells - count / 1024) ** 2).sum() / (count / 1024) - 1023) < 4 * 45


def test_a_seed_or_a_state_repeats_the_draws():
    hy.manual_seed(1)
    first, state, second = hy.rand(5), hy.get_rng_state(), hy.rand(5)
    assert not first.equal(second)
    hy.set_rng_state(state)
    assert hy.rand(5).equal(second)
    assert hy.rand(5, generator=hy.Generator().manual_seed(1)).equal(first)
    hy.manual_seed(2)
    assert not hy.rand(5).equal(first) and hy.initial_seed() == 2


@pytest.mark.parametrize("dtype", [hy.float32, hy.float64, hy.float16])
def test_distributions(dtype):
    uniform, normal = (draw(20_000, dtype=dtype) for draw in (hy.rand, hy.randn))
    assert uniform.dtype is normal.dtype is dtype and 0 <= uniform.min() <= uniform.max() < 1
    shares = [0.023, 0.159, 0.5, 0.841, 0.977]
    np.testing.assert_allclose(np.quantile(uniform.double().numpy(), shares), shares, atol=0.012)
    np.testing.assert_allclose(np.quantile(normal.double().numpy(), shares), [-2, -1, 0, 1, 2], atol=0.06)
    assert abs(np.corrcoef(uniform.numpy(), normal.numpy())[0, 1]) < 0.03


def test_integers_and_permutations():
    counts = np.bincount(hy.randint(-2, 3, (10_000,)).numpy() + 2)
    assert len(counts) == 5 and abs(counts - 2000).max() < 150
    assert hy.randint(1 << 62, (50,)).max() > 1 << 60
    order = hy.randperm(100).tolist()
    assert sorted(order) == list(range(100)) != order


def test_the_like_forms_and_fills():
    x = hy.zeros(40, 50, dtype=hy.float64)
    for drawn in (hy.rand_like(x), hy.randn_like(x), hy.randint_like(x, 9), hy.bernoulli(x + 0.5), hy.normal(x, 2.0)):
        assert (drawn.shape, drawn.dtype) == (x.shape, x.dtype) and drawn.std() > 0.2
    assert abs(x.normal_(3, 0.1).mean() - 3) < 0.01 and 2 <= x.uniform_(2, 4).min() < 2.1
    assert abs(x.bernoulli_(0.2).mean() - 0.2) < 0.03


def test_multinomial():
    weights = hy.tensor([0.0, 1, 0, 3, 4, 0])
    shares = [0, 1 / 8, 0, 3 / 8, 1 / 2, 0]
    np.testing.assert_allclose(np.bincount(weights.multinomial(8000, True).numpy(), None, 6) / 8000, shares, atol=0.02)
    drawn = hy.multinomial(weights.expand(8000, 6), 3).numpy()
    assert (np.sort(drawn) == [1, 3, 4]).all()
    np.testing.assert_allclose(np.bincount(drawn[:, 0], None, 6) / 8000, shares, atol=0.02)


def test_threads_never_get_the_same_draw():
    drawn = []
    threads = [
        threading.Thread(target=lambda: drawn.extend(hy.randint(1 << 62, ()).item() for _ in range(20)))
        for _ in range(4)
    ]
    for action in ("start", "join"):
        for thread in threads:
            getattr(thread, action)()
    assert len(set(drawn)) == 80


def test_a_graph_for_inference_refuses_to_freeze_a_draw():
    with pytest.raises(hy.TraceError, match=r"test_random\.py:\d+: a draw from a generator other than"):
        hy.trace(lambda x: x + hy.randn(2, generator=hy.Generator()), hy.ones(2))


@pytest.mark.parametrize(
    "action",
    [
        lambda: hy.rand(-1),
        lambda: hy.rand(2, dtype=hy.int64),
        lambda: hy.randint(3, 3, (1,)),
        lambda: hy.randint(300, (1,), dtype=hy.uint8),
        lambda: hy.manual_seed(0.5),
        lambda: hy.set_rng_state(hy.zeros(3)),
        lambda: hy.multinomial(hy.tensor([1.0, -1.0]), 1),
        lambda: hy.multinomial(hy.tensor([1.0, 0.0]), 2),
        lambda: hy.bernoulli(hy.tensor([2.0])),
    ],
)
def test_bad_arguments_are_refused(action):
    with pytest.raises(hy.Error):
        action()
