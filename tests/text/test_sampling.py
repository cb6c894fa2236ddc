"""The sampler and the stop strings, alone."""

import numpy as np
import pytest

import hybrid as hy
from hybrid.text.generation.options import checked_options
from hybrid.text.generation.sampling import Sampler, largest, scored
from hybrid.text.generation.stops import Stops


def sampler(vocabulary, prompt=(), **options):
    return Sampler(checked_options(options, vocabulary), prompt)


def peaked(size=1300):
    """More than two blocks, with most of the mass on a few dozen tokens."""
    return 4 * np.random.default_rng(0).standard_normal(size, np.float32)


def by_transformers(logits, ids=(0,), **options):
    import torch
    from transformers.generation import logits_process as steps

    kinds = {
        "repetition_penalty": steps.RepetitionPenaltyLogitsProcessor,
        "temperature": steps.TemperatureLogitsWarper,
        "top_k": steps.TopKLogitsWarper,
        "top_p": steps.TopPLogitsWarper,
        "min_p": steps.MinPLogitsWarper,
    }
    chain = steps.LogitsProcessorList(kind(options[name]) for name, kind in kinds.items() if name in options)
    return chain(torch.tensor([ids]), torch.tensor(logits)[None])[0].double().softmax(0).numpy()


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1.0},
        {"temperature": 1.7, "top_k": 7},
        {"temperature": 3.0, "top_k": 60},
        {"temperature": 1.3, "top_p": 0.6},
        {"temperature": 9.0, "top_p": 0.02},
        {"temperature": 1.5, "min_p": 0.1},
        {"temperature": 2.0, "top_k": 30, "top_p": 0.7, "min_p": 0.05},
        {"temperature": 2.0, "top_p": 0.5, "min_p": 0.2},
    ],
    ids=str,
)
def test_draws_follow_the_distribution_of_transformers(options):
    logits, count = peaked(), 4000
    expected, draw = by_transformers(logits, **options) * count, sampler(len(logits), seed=0, **options)
    counts = np.bincount([draw.sample(logits) for _ in range(count)], minlength=len(logits))
    assert not counts[expected == 0].any() and counts[expected > 12].all()
    assert (abs(counts - expected) < 4 * np.sqrt(expected) + 2).all()


@pytest.mark.slow
@pytest.mark.parametrize("sign", [1, -1])
def test_the_repetition_penalty_is_that_of_transformers(sign):
    logits = np.linspace(0.5, 1, 40, dtype=np.float32) * sign
    ids = [int(logits.argmax()), 3, 3]
    draw = sampler(40, ids[:], repetition_penalty=1.3)
    for _ in range(30):
        expected = by_transformers(logits, ids, repetition_penalty=1.3).argmax()
        ids.append(draw.sample(logits))
        assert ids[-1] == expected
    assert len(set(ids)) > 3


def test_presence_and_frequency_count_only_what_was_generated():
    logits, counts = peaked(40), np.zeros(40)
    draw = sampler(40, [int(logits.argmax())] * 5, presence_penalty=1.5, frequency_penalty=0.7, logit_bias={5: 6})
    for _ in range(60):
        expected = (logits + 6 * (np.arange(40) == 5) - 0.7 * counts - 1.5 * (counts > 0)).argmax()
        assert draw.sample(logits) == expected
        counts[expected] += 1
    assert counts[5] and (logits == peaked(40)).all()


def test_top_p_keeps_the_token_that_crosses_it_and_no_more():
    logits = np.log(np.array([0.1, 0.4, 0.05, 0.3, 0.15], np.float32))
    for top_p, kept in [(0, {1}), (0.39, {1}), (0.41, {1, 3}), (0.8, {1, 3, 4}), (1, {0, 1, 2, 3, 4})]:
        draw = sampler(5, top_p=top_p, seed=1)
        assert {draw.sample(logits) for _ in range(150)} == kept


@pytest.mark.parametrize(
    "options", [{}, {"temperature": 1e-39}, {"temperature": 1e-19}, {"top_k": 1}, {"min_p": 1}, {"top_p": 0}], ids=str
)
def test_each_extreme_is_greedy(options):
    assert sampler(1300, **options).sample(peaked()) == peaked().argmax()


def test_a_seed_fixes_the_draws_and_a_ban_holds():
    def draws(**options):
        draw = sampler(1300, temperature=3, **options)
        return [draw.sample(peaked()) for _ in range(20)]

    assert draws(seed=1) == draws(seed=1) != draws(seed=-1) and draws() != draws()
    assert set(draws(logit_bias=dict.fromkeys(range(1298), -np.inf), top_k=5000)) <= {1298, 1299}
    with pytest.raises(hy.ArgumentError, match="leaves no token"):
        draws(logit_bias=dict.fromkeys(range(1300), -np.inf))


@pytest.mark.parametrize("count", [1, 5, 40, 41, 1300, 2000])
def test_the_largest_and_their_log_probabilities(count):
    logits = peaked() + 500
    logits[-1] = logits.max() + 1  # in the tail that fills no group
    order, exact = np.argsort(-logits)[:count], logits - np.logaddexp.reduce(logits.astype(np.float64))
    assert set(largest(logits, count)) == set(order)
    token = scored(logits, 9, count)
    assert (logits[list(token.top)] == logits[order]).all()
    np.testing.assert_allclose([token.logprob, *token.top.values()], exact[[9, *order]], atol=1e-5)


@pytest.mark.parametrize("size", [1, 2, 3, 50])
@pytest.mark.parametrize(
    ("stops", "shown"),
    [(["aab"], "x a"), (["aaab c!", "b"], "x aaa"), (["d", "c d"], "x aaab "), (["d e", "aaaa"], "x aaab c d")],
)
def test_stop_strings_do_not_depend_on_where_pieces_end(stops, shown, size):
    finder, text, seen = Stops(stops), "x aaab c d", ""
    for start in range(0, len(text), size):
        seen += "" if finder.found else finder.push(text[start : start + size])
    assert (seen + finder.finish(), finder.found) == (shown, shown != text)


@pytest.mark.parametrize(
    "options",
    [
        *({"temperature": each} for each in (-1, float("nan"), "1", True)),
        *({"top_p": 1.5}, {"top_k": 1.0}, {"max_tokens": -1}, {"repetition_penalty": 0}, {"seed": 1 << 64}),
        *({"stop": ""}, {"stop": [1]}, {"stop": ["a"] * 65}, {"schema": "{}"}, {"max_new_tokens": 3}),
        *({"logit_bias": each} for each in ([1], {10: 1}, {"1": 1}, {1: float("inf")})),
    ],
    ids=lambda options: str(options)[:30],
)
def test_a_bad_option_is_named(options):
    with pytest.raises(hy.ArgumentError, match=next(iter(options))):
        checked_options(options, 10)
