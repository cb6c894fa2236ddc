"""The CPU's kernels for decoders, against the eager decoder on the same weights in float32."""

import dataclasses

import numpy as np
import pytest

from hybrid.runtime.cpu.host import host_targets
from hybrid.text.config import Config, LayerSettings, Rotation
from hybrid.text.cpu import graph as cpu_graph
from hybrid.text.cpu.pages import PagedCache, PagePool
from hybrid.text.cpu.runner import CpuRunner
from hybrid.text.runner import Feed
from tests.text.random_weights import random_tensor, weights_and_reference

ISAS = [target.isa for target in host_targets()]


def config_of(**changes):
    rotation = Rotation((1.0, 0.3, 0.1, 0.03, 0.01), 1.1)
    layers = (LayerSettings(45, rotation, window=70), LayerSettings(45, rotation))
    sizes = {"vocabulary": 203, "context": 256, "width": 27, "heads": 6, "key_heads": 2, "head_size": 12}
    return Config(family="test", **{"layers": layers, "attention_scale": 0.5, "eps": 1e-5, **sizes, **changes})


def error(ours, expected):
    return np.linalg.norm(ours - expected, axis=-1).max() / np.linalg.norm(expected, axis=-1).mean()


def in_steps(runner, ids, counts):
    cache, ends = runner.new_cache(), np.cumsum(counts)
    return np.concatenate(
        [runner.step([Feed(cache, ids[end - n : end], n)]) for n, end in zip(counts, ends, strict=True)]
    )


IDS = np.random.default_rng(1).integers(0, 203, 200).tolist()
STEPS = [1, 2, 5, 16, 17, 22, 1, 1, 133, 1, 1]


SETTINGS = {
    "window": {},
    "one key head": {"heads": 7, "key_heads": 1, "head_size": 80, "attention_scale": 0.2, "head_norms": True},
    "no sharing": {"heads": 3, "key_heads": 3, "after_norms": True, "activation": "gelu_tanh", "logit_cap": 2.0},
    "layer norms": {
        "norm": "layer",
        "gated": False,
        "biases": ("query", "key", "value", "output", "up", "down"),
        "learned_positions": 256,
        "layers": (LayerSettings(19),),
    },
    "experts": {"layers": (LayerSettings(37, experts=5),), "chosen_experts": 5, "normalise_choice": True},
    "short window": {"layers": (LayerSettings(16, window=3),), "embedding_scale": 3.0},
}


def marked(values, quick):
    return [pytest.param(each, marks=() if each == quick else pytest.mark.slow) for each in values]


@pytest.mark.parametrize("name", marked(SETTINGS, "window"))
def test_settings(name):
    config = config_of(**SETTINGS[name])
    weights, expected = weights_and_reference(config, "F32")
    assert error(in_steps(CpuRunner(config, weights, threads=3), IDS, STEPS), expected(IDS)) < 3e-3


@pytest.mark.slow
@pytest.mark.parametrize("isa", ISAS[1:])
def test_attention_on_other_targets(isa):
    config = config_of(heads=7, key_heads=1, head_size=40)
    weights, expected = weights_and_reference(config, "F16")
    assert error(in_steps(CpuRunner(config, weights, isa=isa), IDS, STEPS), expected(IDS)) < 5e-3


@pytest.mark.slow
@pytest.mark.parametrize("isa", ISAS[:2])
def test_logits_have_the_same_bits_whatever_the_steps_and_threads(isa):
    """Rounding activations to bytes would turn a difference in the last bit into one that changes tokens."""
    layers = (LayerSettings(64, window=300), LayerSettings(32, Rotation((1.0, 0.1)), experts=4), LayerSettings(32))
    config = config_of(width=32, heads=4, head_size=8, layers=layers, chosen_experts=2, context=1024)
    (weights, _), ids = weights_and_reference(config, "Q4_0"), IDS * 4
    whole = in_steps(CpuRunner(config, weights, threads=1, isa=isa), ids, [500, 300])
    pieces = in_steps(CpuRunner(config, weights, threads=3, isa=isa), ids, [255, 1, 1, 250, 9, *[1] * 60, 220, 3, 1])
    np.testing.assert_array_equal(whole, pieces)


def test_forks_and_batches_leave_each_sequence_its_own_past():
    config = dataclasses.replace(config_of(), context=160)
    weights, expected = weights_and_reference(config, "F32")
    runner = CpuRunner(config, weights, threads=3)
    first, other = runner.new_cache(), runner.new_cache()
    assert runner.step([Feed(first, IDS[:100], 0)]).shape == (0, 203)
    second = first.fork(70)
    first.truncate(66)
    logits = runner.step([Feed(second, [1, 2, 3]), Feed(other, IDS[50:190], 2), Feed(first, [4])])
    alone = [expected([*IDS[:70], 1, 2, 3])[-1:], expected(IDS[50:190])[-2:], expected([*IDS[:66], 4])[-1:]]
    assert error(logits, np.concatenate(alone)) < 3e-3
    assert error(runner.step([Feed(second, [5])]), expected([*IDS[:70], 1, 2, 3, 5])[-1:]) < 3e-3
    first.truncate(0)
    del second, other
    assert not any(user() for user in runner._pool.taken)


def test_a_cache_that_is_lost_to_ctrl_c_frees_its_pages():
    pool = PagePool(page_bytes=8, context=64)
    (cache := PagedCache(pool)).make_room(200)
    cache.length = 200
    cache.fork(150).make_room(100)
    pool.take()
    assert [user() is not None for user in pool.taken] == [True] * 4 + [False] * 2


def test_what_an_earlier_sequence_left_in_a_page_is_never_read():
    weights, expected = weights_and_reference(config := config_of(), "F32")
    runner = CpuRunner(config, weights, threads=3)
    runner._pool.memory[...] = 0xFF  # NaN
    assert error(in_steps(runner, IDS, STEPS), expected(IDS)) < 3e-3


def test_a_second_start_traces_nothing_and_takes_new_weights(monkeypatch):
    weights, expected = weights_and_reference(config := config_of(), "F32")
    others = {name: random_tensor("F32", x.shape, np.random.default_rng(5)) for name, x in weights.items()}
    CpuRunner(config, others, threads=3)
    monkeypatch.setattr(cpu_graph, "step_graph", None)
    assert error(in_steps(CpuRunner(config, weights, threads=3), IDS, [9]), expected(IDS[:9])) < 3e-3
    with pytest.raises(TypeError):
        CpuRunner(dataclasses.replace(config, eps=0.5), weights, threads=3)
