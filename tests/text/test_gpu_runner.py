"""Text models on the GPU, against the eager decoder with the same weights."""

from dataclasses import replace

import gguf
import numpy as np
import pytest

import hybrid as hy
from hybrid.ir.base.errors import OutOfRangeError, UnsupportedError
from hybrid.ir.ops.packing import unpack
from hybrid.text import gpu_runner, gpu_weights
from hybrid.text.config import Config, LayerSettings, Rotation
from hybrid.text.decoder import Decoder
from hybrid.text.gpu_runner import GpuRunner
from hybrid.text.gpu_weights import KINDS, packed_words
from hybrid.text.runner import Feed
from hybrid.text.stored import StoredTensor, decoded
from tests.gpu.conftest import needs_a_gpu  # noqa: F401
from tests.gpu.support import assert_close, counting, spoil_idle_memory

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
# Where the float16 factors of a block are, if not at its start. All other bytes may be anything.
FACTORS = {"Q2_K": slice(80, 84), "Q3_K": slice(108, 110), "Q6_K": slice(208, 210)}
FACTORS |= dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), slice(0, 4))


def random_tensor(kind, shape, rng):
    """With rows whose length is about 1."""
    count, length = int(np.prod(shape[:-1])), shape[-1]
    if kind in ("F32", "F16", "BF16"):
        values = rng.standard_normal((count, length), np.float32) * length**-0.5 + (len(shape) == 1)
        rows = gguf.quantize(values, gguf.GGMLQuantizationType[kind]).view(np.uint8)
    else:
        block, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
        blocks = rng.integers(0, 256, (count, length // block, size), np.uint8)
        rows, factors = blocks.reshape(count, -1), blocks[..., FACTORS.get(kind, slice(0, 2))].view(np.float16)
        factors[...] = rng.standard_normal(factors.shape)
        factors /= decoded(rows, kind).std() * length**0.5
    return StoredTensor(kind, shape, lambda start, stop: rows[start:stop])


def built(config, kind="F32"):
    """A runner, and a function that gives the eager logits of all positions."""
    decoder, rng = Decoder(config), np.random.default_rng(1)
    shapes = {name: tuple(value.shape) for name, value in decoder.state_dict().items()}
    weights = {name: random_tensor(kind if len(each) > 1 else "F32", each, rng) for name, each in shapes.items()}
    decoder.load_state_dict({name: hy.tensor(each.floats()) for name, each in weights.items()})
    return GpuRunner(config, weights), lambda ids: decoder(hy.tensor(ids)).detach().numpy()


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


@pytest.mark.parametrize("kind", KINDS)
def test_packed_words_hold_the_stored_values(kind):
    length = 3 * KINDS[kind].packing.block  # an odd number of factors leaves half a word
    tensor = random_tensor(kind, (2, 9, length), np.random.default_rng(0))
    words = packed_words(tensor, range(2, 9))
    assert words.shape[1] == -(-tensor.rows(0, 1).size // 4)
    np.testing.assert_array_equal(unpack(words, KINDS[kind].packing, length)[:, :7], tensor.floats()[:, 2:])


def test_steps_continue_a_sequence(plain):
    runner, reference = plain
    assert_follows(runner, reference(IDS), runner.new_cache(), IDS, (5, 6, 7, 70, 71, 200))
