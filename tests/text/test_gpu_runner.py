"""Text models on the GPU, against the eager decoder with the same weights."""

import gc
import math
from dataclasses import replace

import numpy as np
import pytest

import hybrid as hy
from hybrid.core.capture import Trace
from hybrid.core.dispatch import value_of
from hybrid.ir.base.errors import OutOfRangeError
from hybrid.ir.ops.gguf_types import RUNNABLE
from hybrid.ir.ops.packing import unpack
from hybrid.runtime.base.backend import Options
from hybrid.runtime.base.profile import launch_time
from hybrid.runtime.gpu.executor import Executor
from hybrid.runtime.pipeline import lowered
from hybrid.text.config import Config, LayerSettings, Rotation
from hybrid.text.decoder import Decoder
from hybrid.text.gpu import runner as gpu_runner
from hybrid.text.gpu import weights as gpu_weights
from hybrid.text.gpu.parts import GpuParts
from hybrid.text.gpu.runner import GpuRunner
from hybrid.text.gpu.weights import PACKINGS, packed_words
from hybrid.text.runner import Feed
from tests.gpu.conftest import needs_a_gpu  # noqa: F401
from tests.gpu.support import assert_close, counting, spoil_idle_memory
from tests.text.random_weights import random_tensor, weights_and_reference
from tests.text.tiny_models import divergence, reference_logits, some_ids, tiny_model, write_folder

slow = pytest.mark.slow

TURNS = Rotation(tuple(0.6**n for n in range(8)))
PLAIN = Config(
    family="test",
    vocabulary=50,
    context=4096,
    width=32,
    heads=4,
    key_heads=2,
    head_size=16,
    layers=(LayerSettings(64, TURNS),),
    attention_scale=0.25,
    eps=1e-5,
    tied=True,
)
IDS = np.random.default_rng(0).integers(0, PLAIN.vocabulary, 200).tolist()


def built(config, kind):
    weights, reference = weights_and_reference(config, kind)
    return GpuRunner(config, weights), reference


def assert_follows(runner, expected, cache, ids, stops):
    """Feeds up to each stop in turn. The cache is float16."""
    for stop in stops:
        start = cache.length
        spoil_idle_memory()
        assert_close(runner.step([Feed(cache, ids[start:stop], stop - start)]), expected[start:stop], 3e-3)
        assert cache.length == stop


@pytest.fixture(scope="module")
def plain():
    return built(PLAIN, "Q4_0")


@pytest.mark.parametrize("kind", RUNNABLE)
def test_packed_words_hold_the_stored_values(kind):
    length = 3 * RUNNABLE[kind].elements  # an odd number of factors leaves half a word
    tensor = random_tensor(kind, (2, 9, length), np.random.default_rng(0))
    words = packed_words(tensor, range(2, 9))
    assert words.shape[1] == -(-tensor.rows(0, 1).size // 4)
    np.testing.assert_array_equal(unpack(words, PACKINGS[kind], length)[:, :7], tensor.floats()[:, 2:])


@pytest.mark.parametrize("kind", RUNNABLE)
@slow
def test_kernels_decode_each_kind(kind):
    length, rng = 3 * max(RUNNABLE[kind].elements, 11), np.random.default_rng(0)
    tensor, x = random_tensor(kind, (7, length), rng), rng.standard_normal((1, length), np.float32)
    with (trace := Trace()).active():
        table = (parts := GpuParts({"table.weight": tensor}, trace.builder)).embedding("table", 7, length)
        results = table(hy.tensor([6, 0, 3])), parts.tied_head(table, hy.tensor(x))
        graph = trace.builder.finish(list(map(value_of, results)))
    rows, products = Executor(lowered(graph, Options("gpu"))).run_to_host(parts.arrays, {})
    assert_close(rows, tensor.floats()[[6, 0, 3]], 2e-7)
    assert_close(products, x @ tensor.floats().T)


def test_steps_continue_a_sequence(plain):
    runner, reference = plain
    assert_follows(runner, reference(IDS), runner.new_cache(), IDS, (5, 6, 7, 70, 71, 200))


def test_a_fork_is_independent_and_a_truncated_cache_goes_on(plain):
    runner, reference = plain
    other_ids, cache = IDS[:9] + IDS[100:], runner.new_cache()
    runner.step([Feed(cache, IDS)])
    other = cache.fork(9)
    assert_follows(runner, reference(other_ids), other, other_ids, (10, 100))
    cache.truncate(30)
    assert_follows(runner, reference(IDS), cache, IDS, (31, 40))


def test_feeds_give_the_logits_that_they_ask_for(plain, monkeypatch):
    runner, reference = plain
    monkeypatch.setattr(gpu_runner, "_LOGIT_BYTES", 4 * 40 * PLAIN.vocabulary)
    feeds = [Feed(runner.new_cache(), *each) for each in ((IDS[:4], 1), (IDS[:6], 0), (IDS[10:], 150))]
    assert_close(runner.step(feeds), np.concatenate([reference(IDS[:4])[-1:], reference(IDS[10:])[-150:]]), 3e-3)
    assert runner.step([Feed(runner.new_cache(), IDS[:3], 0)]).shape == (0, PLAIN.vocabulary)
    assert_follows(runner, reference(IDS), feeds[1].cache, IDS, (7,))


def test_a_failed_step_leaves_the_cache_as_it_was(plain):
    runner, reference = plain
    runner.step([Feed(cache := runner.new_cache(), IDS[:8])])
    with pytest.raises(OutOfRangeError):
        runner.step([Feed(cache, [1, 1000])])
    assert_follows(runner, reference(IDS), cache, IDS, (9,))


@slow
def test_the_cache_takes_memory_for_what_it_holds_and_is_not_copied(plain):
    (runner, _), before = plain, bytes_in_use()
    runner.step([Feed(cache := runner.new_cache(), IDS)])
    assert 200 <= (bytes_in_use() - before) / runner.position_bytes < 300
    with counting() as grown:
        runner.step([Feed(cache, [1])])
    assert (grown["submissions"], grown["readbacks"]) == (1, 1)
    assert bytes_moved(runner, past=1001) - bytes_moved(runner, past=1000) == runner.position_bytes
    cache.truncate(10)
    assert (bytes_in_use() - before) / runner.position_bytes <= 64
    cache.truncate(0)
    assert bytes_in_use() == before


def bytes_in_use():
    gc.collect()
    return hy.gpu.stats().bytes_in_use


def bytes_moved(runner, past):
    """For one token."""
    dims = {"past": past, "tokens": 1, "wanted": 1}
    return sum(launch_time(step, dims, 0.0).bytes for step in runner._executor.planner.plan.steps)


AWKWARD = {
    "windows": replace(
        PLAIN,
        layers=(LayerSettings(32, Rotation(TURNS.frequencies[:3], 1.2), 5), LayerSettings(64, None, 1)),
        heads=3,
        key_heads=1,
        head_size=10,
        width=34,
        activation="gelu_tanh",
        logit_cap=2.0,
        head_norms=True,
        after_norms=True,
        embedding_scale=3.0,
    ),
    "biases": replace(
        PLAIN,
        layers=(LayerSettings(37),),
        biases=("query", "key", "value", "output", "up", "down"),
        norm="layer",
        gated=False,
        activation="gelu",
        learned_positions=40,
        tied=False,
    ),
}


@slow
@pytest.mark.parametrize("name", AWKWARD)
def test_settings(name):
    runner, reference = built(AWKWARD[name], "F16")
    assert_follows(runner, reference(IDS[:40]), runner.new_cache(), IDS, (3, 4, 5, 6, 7, 18, 19, 22))


@slow
def test_experts_and_embeddings_in_several_pieces_stay_packed(monkeypatch):
    monkeypatch.setattr(gpu_weights, "PIECE_BYTES", 3000)
    config = replace(PLAIN, vocabulary=199, layers=(LayerSettings(32, TURNS, experts=5),), chosen_experts=2)
    before, ids = bytes_in_use(), [each * 4 + 2 for each in IDS]
    runner, reference = built(config, "Q8_0")
    weights = sum(math.prod(each.shape) for each in Decoder(config).parameters())
    assert bytes_in_use() - before < 1.2 * weights
    dims, planner = {"past": 0, "tokens": 1, "wanted": 1}, runner._executor.planner
    assert max(planner.nbytes(node, dims) for node in planner.plan.lifetimes) < 4 * 32 * 16  # a piece of an expert
    assert_follows(runner, reference(ids), runner.new_cache(), ids, (12, 13))
    del runner, planner
    assert bytes_in_use() == before


@slow
@pytest.mark.parametrize("family", ["qwen3_moe", "gemma3_text", "gpt2"])
def test_a_family_agrees_with_transformers(family, tmp_path):
    reference, ids = tiny_model(family), some_ids(15)
    sequence = hy.text.load(write_folder(reference, tmp_path), device="gpu").sequence()
    logits = [sequence.feed(ids[start:stop]) for start, stop in ((0, 6), (6, 13), (13, 14), (14, 15))]
    assert divergence(reference_logits(reference, ids)[[5, 12, 13, 14]], logits) < 1e-5


@slow
def test_a_sequence_that_grows_long_takes_the_long_factors(tmp_path):
    reference, ids = tiny_model("phi3", original_max_position_embeddings=13, num_hidden_layers=1), some_ids(15)
    sequence = hy.text.load(write_folder(reference, tmp_path), device="gpu").sequence()
    for start, stop in ((0, 13), (13, 14), (14, 15)):
        assert divergence(reference_logits(reference, ids[:stop])[-1], sequence.feed(ids[start:stop])) < 1e-5
