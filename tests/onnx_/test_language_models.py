"""Optimised and quantised language models, against ONNX Runtime on the same file."""

import numpy as np
import pytest

import hybrid as hy
from benchmarks.published import language
from tests.onnx_.support import assert_close, compiled, onnx_runtime
from tests.onnx_.test_models import texts

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("form", "share"), [("optimised", 1e-4), ("q4", 1e-4), ("bnb4", 1e-4), ("q4-int8", 0.03)])
def test_minilm(form, share, models):
    """Where activations are rounded, a difference in the last bit can move one by a whole step."""
    path = language.encoder(form, models)
    ours, theirs = compiled(hy.onnx.load(path)), onnx_runtime(path)
    for arrays in texts(3):
        feed = dict(zip(("input_ids", "attention_mask", "token_type_ids"), arrays, strict=True))
        assert_close(ours(feed), theirs(feed), share)


def test_a_decoder_answers_from_its_cache(models):
    from transformers import AutoTokenizer

    path, tokenizer = language.decoder(models), AutoTokenizer.from_pretrained(language.DECODER)
    ours, theirs = compiled(hy.onnx.load(path)), onnx_runtime(path)
    tokens, caches, answer = np.array([tokenizer.encode("one, two, three, four,")]), language.empty_caches(), []
    for _ in range(6):
        feed = language.decoder_inputs(tokens, caches)
        logits, *caches = ours(feed)
        assert_close([logits, *caches], theirs(feed), 0.1)
        tokens = logits[:, -1:].argmax(-1)
        answer.append(tokens.item())
    assert tokenizer.decode(answer) == " five, six, seven,"
