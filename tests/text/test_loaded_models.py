"""`load` and the compiled runners against transformers: tiny models of each family, and a published one."""

import numpy as np
import pytest

import hybrid as hy
from hybrid.text.files.sources import open_model
from tests.text import tiny_models as tiny

pytestmark = pytest.mark.slow

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
STORY = (
    "The ferry leaves at ten past six, except in fog. Then the keeper of the lighthouse rings a bell twice a minute, "
    "and the passengers wait in the small café by the pier, where a cup of tea costs 2.50 and the newspaper is always "
    "a day old. Nobody minds. def wait(minutes):\n    return [minute * 60 for minute in range(minutes)]\n"
)


def fed(model, ids):
    """A prompt that ends just before a page does, single tokens across that end, and the rest."""
    sequence = model.sequence()
    first, single = sequence.feed(ids[:62], all_logits=True), [sequence.feed([id]) for id in ids[62:66]]
    return np.vstack([first, *single, sequence.feed(ids[66:], all_logits=True)])


@pytest.mark.parametrize(
    ("family", "dtype"), list(zip(tiny.FAMILIES, ["float32", "float16", "bfloat16"] * 3, strict=False))
)
def test_each_family(tmp_path, family, dtype):
    import torch
    import transformers

    tiny.write_folder(tiny.tiny_model(family).to(getattr(torch, dtype)), tmp_path, max_shard_size="100KB")
    peer, ids = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype="float32"), tiny.some_ids(150)
    assert tiny.divergence(tiny.reference_logits(peer, ids), fed(hy.text.load(tmp_path), ids)) < 1e-5


def test_a_sequence_that_grows_long_takes_the_long_factors_at_all_positions(tmp_path):
    peer, ids, end = tiny.tiny_model("phi3"), tiny.some_ids(tiny.CONTEXT + 2), tiny.CONTEXT
    model = hy.text.load(tiny.write_folder(peer, tmp_path))
    expected = [tiny.reference_logits(peer, ids[:stop])[-1] for stop in (end, end + 1, end + 2)]
    sequence = model.sequence()
    assert tiny.divergence(expected, [sequence.feed(each) for each in (ids[:end], ids[end:-1], ids[-1:])]) < 1e-5
    for stop in (end + 2, end, end + 1, end):  # neither kind of prompt may reuse the other's cache
        logits = expected[stop - end]
        (token,) = model.generate(ids[:stop], max_tokens=1, logprobs=True).logprobs
        assert token.logprob == pytest.approx(logits.max() - np.logaddexp.reduce(logits), abs=3e-3)


def test_a_published_folder():
    import transformers

    model = hy.text.load(SMOLLM)
    peer, ids = (
        transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype="float32"),
        model.tokenizer.encode(STORY),
    )
    assert tiny.divergence(tiny.reference_logits(peer, ids), fed(model, ids)) < 1e-3
    assert "Paris" in model.chat([{"role": "user", "content": "What is the capital of France?"}], max_tokens=12)


def test_a_published_model_as_a_file_against_its_own_weights(tmp_path):
    hy.text.save_gguf(hy.text.load_decoder(SMOLLM), path := tmp_path / "a.gguf", tokenizer=SMOLLM, quantize="Q4_0")
    assert open_model(path).weights["layers.0.feed.up.weight"].kind == "Q4_0"
    ids = (model := hy.text.load(path)).tokenizer.encode(STORY)
    with hy.no_grad():
        assert tiny.divergence(hy.text.load_decoder(path)(hy.tensor(ids)).numpy(), fed(model, ids)) < 0.01
