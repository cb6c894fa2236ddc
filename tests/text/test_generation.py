"""Sequences, generations and the engine under them, with a scripted runner."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import hybrid as hy
from hybrid.text.generation.caches import Pool
from hybrid.text.generation.jobs import Generation
from hybrid.text.generation.options import Options
from tests.shipping.waiting import eventually
from tests.text.scripted import END, VOCABULARY, byte_tokenizer, greedy, logits_after, say, scripted_model

CITIES = ["Oslo", "Rome"]
WEATHER = {"type": "object", "properties": {"city": {"enum": CITIES}}, "required": ["city"]}
WEATHER["additionalProperties"] = False
TOOLS = [{"type": "function", "function": {"name": name, "parameters": WEATHER}} for name in ("weather", "time")]
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return byte_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture
def model(tokenizer):
    return scripted_model(tokenizer)[0]


@pytest.fixture
def runner(model):
    return model._engine.runner


def some(count, seed=0):
    return np.random.default_rng(seed).integers(3, VOCABULARY, count).tolist()


def raising(error, when=lambda feeds: True):
    def after_step(feeds):
        if when(feeds):
            raise error

    return after_step


def wait_for_jobs(model, count):
    """The model's first step lasts until so many jobs have come."""
    engine = model._engine
    engine.runner.after_step = lambda feeds: eventually(lambda: engine.runner.steps[1:] or len(engine.jobs) == count)


def test_a_sequence_gives_logits_in_steps_that_fit(model, runner):
    ids, sequence = some(1340), model.sequence()
    first = sequence.feed(np.array(ids[:1200]))
    rows = sequence.feed(hy.tensor(ids[1200:]), all_logits=True)
    assert first.dtype == np.float32 and np.array_equal(first, logits_after(ids[:1200]))
    assert np.array_equal(rows, [logits_after(ids[:end]) for end in range(1201, 1341)])
    assert (runner.steps[:3], sequence.length, runner.computed) == ([[512], [512], [176]], 1340, 1340)
    del sequence
    assert runner.held == 0


@pytest.mark.parametrize(
    ("ids", "cause"),
    [
        *[([], "at least one"), ([3, VOCABULARY], "outside the vocabulary"), ([-1], "outside the vocabulary")],
        *[([1.0], "whole number"), ([[1]], "whole number"), ([True], "whole number"), ("hi", "list"), (3, "list")],
        ([3] * 1999, "2 tokens and 1,999 more are past the context of 2,000"),
    ],
    ids=lambda each: str(each)[:20],
)
def test_bad_ids_leave_a_sequence_as_it_was(model, ids, cause):
    sequence = model.sequence()
    sequence.feed([5, 6])
    with pytest.raises(hy.Error, match=cause):
        sequence.feed(ids)
    assert np.array_equal(sequence.feed([7]), logits_after([5, 6, 7]))


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
def test_a_broken_step_leaves_a_sequence_as_it_was_and_the_model_usable(model, runner, error):
    sequence = model.sequence()
    sequence.feed([5, 6])
    runner.after_step = raising(error, lambda feeds: len(feeds[0].ids) < 512)
    for work in (sequence.feed, model.generate):
        with pytest.raises(error):
            work(some(600))
        assert runner.held == 2
    runner.after_step = lambda feeds: None
    assert np.array_equal(sequence.feed([7]), logits_after([5, 6, 7]))
    assert model.generate([9], max_tokens=5).ids == greedy([9], 5)


def test_a_sequence_that_is_collected_during_a_step_is_freed_after_it(model, runner):
    circle = [model.sequence()]
    circle[0].feed(some(50))
    runner.after_step = lambda feeds: circle.clear()
    sequence = model.sequence()
    sequence.feed([3])
    assert runner.held == 1


def test_a_completion_has_its_ids_usage_and_log_probabilities(model, tokenizer):
    ids, text = tokenizer.encode("Once"), model.generate("Once", max_tokens=6, logprobs=2)
    assert (text.ids, text.finish_reason, text.usage[:3]) == (greedy(ids, 6), "length", (4, 0, 6))
    assert text == tokenizer.decode(text.ids) and min(text.usage[3:]) > 0
    logits = logits_after(ids + text.ids[:5])
    assert text.logprobs[5].logprob == pytest.approx(logits.max() - np.logaddexp.reduce(logits), abs=1e-5)
    assert list(text.logprobs[5].top) == np.argsort(-logits)[:2].tolist()
    assert model.generate("Once", max_tokens=0) == ""


def test_a_stream_keeps_characters_whole_and_holds_back_a_stop_string(model, runner, tokenizer):
    say(runner, tokenizer, "é🙂 ab abc d")
    stream = model.generate("?:", stream=True, stop="abc")
    assert stream.completion is None and list(stream) == ["é", "🙂", " ", "ab "]
    assert (stream.completion, stream.completion.finish_reason, list(stream)) == ("é🙂 ab ", "stop", [])
    whole = model.chat(HELLO, stop=["d!"])
    assert (whole, whole.finish_reason, whole.ids[-1]) == ("é🙂 ab abc d", "stop", END)
    assert model.generate("?:", max_tokens=3) == "é\ufffd"


def test_the_context_ends_a_generation_and_refuses_a_prompt(tokenizer):
    model, _ = scripted_model(tokenizer, context=10)
    text = model.generate(some(7), max_tokens=100)
    assert (len(text.ids), text.finish_reason) == (3, "length")
    for length, cause in [(10, "leaves no room in"), (11, "is past")]:
        with pytest.raises(hy.ArgumentError, match=f"prompt of {length} tokens {cause} the context of 10"):
            model.generate(some(length), stream=True)
    with pytest.raises(hy.ArgumentError, match="2,000,000 characters"):
        model.generate("a" * 2_000_000)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_logits_that_are_not_finite_are_an_error(model, runner, bad):
    runner.logits_after = lambda ids: np.where(np.arange(VOCABULARY) == 9, bad, 0)
    with pytest.raises(hy.Error, match="not finite"):
        model.generate([3])
    assert runner.held == 0


def test_a_shared_prefix_is_not_computed_again(model, runner):
    system = some(100)
    first = model.generate([*system, 5], max_tokens=4)
    other = model.generate([*system, 6], max_tokens=4)
    turn = [*system, 5, *first.ids, 7]
    second = model.generate(turn, max_tokens=4)
    assert (other.ids, second.ids) == (greedy([*system, 6], 4), greedy(turn, 4))
    assert [each.usage.cached_tokens for each in (first, other, second)] == [0, 100, 104]
    assert (runner.computed, runner.held) == (104 + 4 + 5, 104 + 109)


def test_a_generation_that_grows_long_is_computed_again_and_shares_only_with_long_ones(model, runner):
    model._engine._long_after, ids = 600, some(598)
    text = model.generate(ids, max_tokens=6)
    assert (text.ids, runner.computed) == (greedy(ids, 6), 600 + 603)
    assert [model.generate(x, max_tokens=1).usage.cached_tokens for x in (ids, ids + text.ids)] == [0, 603]


def test_idle_caches_are_bounded_and_go_with_the_model(tokenizer):
    model, runner = scripted_model(tokenizer)
    for id in range(3, 40):
        model.generate([id] * 10, max_tokens=1)
    assert runner.held == 8 * 10
    model._pool.max_idle_positions = 25
    model.generate(some(30), max_tokens=1)
    assert runner.held == 30
    del model
    assert runner.held == 0


def test_a_stream_that_nobody_reads_waits_and_one_that_is_dropped_is_freed(model, runner):
    kept, dropped = (model.generate([id], stream=True, max_tokens=90) for id in (5, 6))
    pieces = [next(kept)]
    next(dropped)
    del dropped
    assert runner.held == len(kept._generation.ids) - 1
    assert model.generate([7], max_tokens=200).ids == greedy([7], 200)
    assert kept._generation.drawn < 60
    assert "".join([*pieces, *kept]) == kept.completion and kept.completion.ids == greedy([5], 90)


def test_ctrl_c_in_a_shared_step_spares_the_other_generation(model, runner):
    other = model.generate([5], stream=True, max_tokens=30)
    next(other)
    runner.after_step = raising(KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        model.generate([6])
    runner.after_step = lambda feeds: None
    list(other)
    assert other.completion.ids == greedy([5], 30)


def test_threads_share_steps_and_get_what_they_would_get_alone(model, runner, tokenizer):
    def work(model, seed):
        if seed % 4 == 0:
            return model.sequence().feed(some(200, seed)).tolist()
        return model.generate(some(20) + some(seed * 30, seed), max_tokens=25, top_p=0.9, seed=seed).ids

    wait_for_jobs(model, 8)
    with ThreadPoolExecutor(8) as threads:
        together = list(threads.map(work, [model] * 12, range(12)))
    assert together == [work(scripted_model(tokenizer)[0], seed) for seed in range(12)]
    assert max(map(len, runner.steps)) >= 4


def test_steps_run_on_the_callers_thread(model, runner):
    threads = set()
    runner.after_step = lambda feeds: threads.add(threading.current_thread())
    model.generate([3], max_tokens=3)
    assert threads == {threading.current_thread()}


def run_together(model, prompts, count, pool=None):
    tasks = [model._task(ids, Options(max_tokens=count)) for ids in prompts]
    jobs = [Generation(task, model.tokenizer, pool or model._pool) for task in tasks]
    for job in jobs:
        model._engine.submit(job)
    model._engine.run_until(lambda: all(job.ended for job in jobs))
    return jobs


def test_one_failure_does_not_touch_the_rest_of_the_batch(model, runner):
    runner.after_step = raising(
        hy.DeviceError("no"), lambda feeds: any(x.cache.ids[0] == 6 < x.cache.length for x in feeds)
    )
    first, failed, last = run_together(model, [[5], [6], [7]], 12)
    assert (first.completion.ids, last.completion.ids) == (greedy([5], 12), greedy([7], 12))
    assert isinstance(failed.error, hy.DeviceError) and runner.held == 24


def test_a_long_prompt_goes_in_chunks_beside_a_running_stream(model, runner):
    stream = model.generate([5], stream=True)
    next(stream)
    runner.steps.clear()
    assert model.generate(some(300), max_tokens=1).ids == greedy(some(300), 1)
    assert runner.steps == [[1, 128], [1, 128], [1, 44]]


def test_prompts_that_arrive_together_share_their_prefix(model, runner):
    prompts = [[*some(600), id] for id in range(3, 7)]
    jobs = run_together(model, prompts, 3)
    assert [job.completion.ids for job in jobs] == [greedy(ids, 3) for ids in prompts]
    assert runner.computed == 600 + 4 * 3


def test_the_youngest_gives_way_when_memory_runs_out_and_gets_the_same_answer(model, runner):
    most, prompts = [], [some(10, seed) for seed in range(5)]
    runner.after_step = lambda feeds: most.append(runner.held)
    jobs = run_together(model, prompts, 30, Pool(max_running=3, max_positions=70, max_idle=4))
    assert [job.completion.ids for job in jobs] == [greedy(ids, 30) for ids in prompts]
    assert max(most) <= 70 and max(map(len, runner.steps)) == 3 and runner.computed > 5 * 39


def test_a_schema_gives_json_that_fits(model):
    for seed in range(4):
        text = model.generate("Where?", schema=WEATHER, seed=seed)
        assert text.finish_reason == "stop" and json.loads(text) in ({"city": "Oslo"}, {"city": "Rome"})
    with pytest.raises(hy.UnsupportedError, match="stop: it cannot be joined"):
        model.generate("Where?", schema=WEATHER, stop="}")


def test_a_chat_reads_or_forces_calls_of_tools(model, runner, tokenizer):
    forced = model.chat(HELLO, tools=TOOLS, tool_choice="time")
    assert (forced, forced.finish_reason, forced.tool_calls[0].name) == ("", "tool_calls", "time")
    say(runner, tokenizer, f"Wait.{CALL}")
    text = model.chat(HELLO, tools=TOOLS)
    assert (text, [(name, json.loads(x)) for name, x in text.tool_calls]) == ("Wait.", [("weather", {"city": "Oslo"})])
    assert model.chat(HELLO, tools=TOOLS, tool_choice="none").tool_calls == []
    with pytest.raises(hy.ArgumentError, match="no such tool"):
        model.chat(HELLO, tools=TOOLS, tool_choice="date")


@pytest.mark.parametrize("is_llama", [False, True])
def test_a_strict_tool_may_be_left_out_but_not_be_called_wrongly(tokenizer, tmp_path, is_llama):
    call = CALL
    if is_llama:
        template = '<|start_header_id|>{{ tools }}"parameters": {{ messages[0].content }}?:'
        tokenizer, call = byte_tokenizer(tmp_path, template), '{"name": "weather", "parameters": {"city": "Oslo"}}'
    model, runner = scripted_model(tokenizer)
    strict = [{"type": "function", "function": {"name": "weather", "parameters": WEATHER, "strict": True}}]

    def answer(text, tools, **options):
        say(runner, tokenizer, text)
        reply = model.chat(HELLO, tools=tools, max_tokens=200, **options)
        return reply, [json.loads(each.arguments) for each in reply.tool_calls]

    assert answer("No <tool> {today}.", strict) == ("No <tool> {today}.", [])
    assert answer(call.replace("Oslo", "Orly"), TOOLS) == ("", [{"city": "Orly"}])
    assert answer(call.replace("Oslo", "Orly"), strict) == ("", [{"city": "Oslo"}])
    if not is_llama:
        assert answer(f"So:{call}\n{call.replace('Oslo', 'Riga')}", strict) == ("So:", [{"city": x} for x in CITIES])
    assert answer(call, TOOLS, schema={"const": 7}) == ("", [{"city": "Oslo"}])
    assert answer("7 dwarfs", TOOLS, schema={"const": 7}) == ("7", [])
