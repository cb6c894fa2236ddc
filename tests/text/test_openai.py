"""OpenAI's routes, through its own client and a server on loopback. The client checks each reply against its types."""

import asyncio
import http.client
import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import numpy as np
import openai
import pydantic
import pytest
import uvicorn
from starlette.applications import Starlette
from starlette.routing import Mount

import hybrid as hy
from hybrid.serve import Limits, create_app
from tests.shipping.test_server import ask, receiving, scope
from tests.shipping.waiting import PATIENCE, eventually
from tests.text.scripted import POSITION_BYTES, byte_tokenizer, greedy, logits_after, say, scripted_model
from tests.text.test_generation import CALL, HELLO, TOOLS, raising, wait_for_jobs

NAME = "owner/tiny"

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # of the client's `completions`


class Served:
    def __init__(self, port, model, runner, tokenizer):
        self.model, self.runner, self.tokenizer, self.port = model, runner, tokenizer, port
        self.client = openai.OpenAI(
            base_url=f"http://127.0.0.1:{port}/ml/v1",
            api_key="s3cret",
            max_retries=0,
            timeout=PATIENCE,
            http_client=openai.DefaultHttpxClient(trust_env=False, verify=False),
            _strict_response_validation=True,
        )

    def chat(self, **fields):
        return self.client.chat.completions.create(**{"model": NAME, "messages": HELLO, **fields})

    def complete(self, prompt, **fields):
        """The client's types lack the nulls that OpenAI sends in a stream, and for a prompt's first token."""
        self.client._strict_response_validation = not fields.keys() & {"stream", "echo"}
        return self.client.completions.create(model=NAME, prompt=prompt, **fields)

    def say(self, text):
        say(self.runner, self.tokenizer, text)

    def get(self, path):
        return self.client.get(f"http://127.0.0.1:{self.port}/ml{path}", cast_to=bytes).decode()

    def metric(self, name, **labels):
        wanted = [f'{key}="{value}"' for key, value in labels.items()]
        lines = [line for line in self.get("/metrics").splitlines() if line.startswith(f"hybrid_{name}{{")]
        return sum(float(line.split()[-1]) for line in lines if all(each in line for each in wanted))

    def slow_down(self):
        """A chat then takes over a minute to fill the context."""
        self.runner.after_step = lambda feeds: time.sleep(0.02)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return byte_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture(scope="module")
def listening():
    """One server for all tests, each of which mounts its own app."""
    outer = Starlette()
    config = uvicorn.Config(outer, log_level="critical", ws="none", loop="asyncio", timeout_keep_alive=PATIENCE)
    server = uvicorn.Server(config)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        yield outer, listener.getsockname()[1]
        server.should_exit = True
        thread.join()


@pytest.fixture
def serve(listening, tokenizer):
    def start(others=(), **limits):
        (outer, port), (model, runner) = listening, scripted_model(tokenizer, context=4000)
        app = create_app({NAME: model, **dict(others)}, token="s3cret", limits=Limits(**limits))
        outer.router.routes[:] = [Mount("/ml", app)]
        served = Served(port, model, runner, tokenizer)
        clients.enter_context(served.client)
        return served

    with ExitStack() as clients:
        yield start


@pytest.fixture
def served(serve):
    return serve()


@contextmanager
def refused(status, match, **fields):
    with pytest.raises(openai.APIStatusError, match=match) as caught:
        yield
    assert caught.value.status_code == status and set(caught.value.body) == {"message", "type", "param", "code"}
    assert fields.items() <= caught.value.body.items()


def test_models_health_and_the_token(serve):
    served = serve({"twice": hy.compile(lambda x: x * 2, np.ones(2, np.float32))})
    assert [each.id for each in served.client.models.list()] == [served.client.models.retrieve(NAME).id] == [NAME]
    assert json.loads(served.get("/v2/health/ready"))["ready"] and "inputs" in served.get("/v2/models/twice")
    for name in ("other", "twice"):
        with refused(404, "no text model", code="model_not_found"):
            served.chat(model=name)
    with refused(404, "Not Found"):
        served.client.embeddings.create(model=NAME, input="a")
    served.client.api_key = "wrong"
    for call in (served.client.models.list, served.chat):
        with refused(401, "Bearer", code="invalid_api_key"):
            call()


def test_a_text_model_is_ready_only_in_its_one_version(tokenizer):
    app = create_app({"m": scripted_model(tokenizer)[0]})
    assert [ask(app, f"/v2/models/m{part}/ready").status for part in ("", "/versions/1", "/versions/2")] == [
        200,
        200,
        404,
    ]


def test_a_chat_whole_and_streamed(served):
    served.say("Hé 🙂. END more")
    fields = {"stop": " END", "logprobs": True, "top_logprobs": 2}
    reply = served.chat(**fields)
    (choice,), prompt = reply.choices, len(served.tokenizer.chat_ids(HELLO))
    assert (choice.message.content, choice.finish_reason, reply.model) == ("Hé 🙂.", "stop", NAME)
    usage = reply.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (prompt, 13, prompt + 13)
    tokens = choice.logprobs.content
    assert bytes(byte for token in tokens for byte in token.bytes).decode() == "Hé 🙂. END"
    assert [token.token for token in tokens[:2]] == ["H", "bytes:\\xc3"] and len(tokens[0].top_logprobs) == 2
    *chunks, last = served.chat(**fields, stream=True, stream_options={"include_usage": True})
    deltas = [chunk.choices[0] for chunk in chunks]
    assert [each.delta.content for each in deltas] == ["", "H", "é", " 🙂", ".", None]
    assert [each.finish_reason for each in deltas] == [None] * 5 + ["stop"] and deltas[0].delta.role == "assistant"
    assert [token for each in deltas for token in each.logprobs.content] == tokens
    assert (last.choices, last.usage.completion_tokens) == ([], 13)
    assert last.usage.prompt_tokens_details.cached_tokens == prompt - 1
    counts = [served.metric("tokens_total", kind=kind) for kind in ("prompt", "cached", "completion")]
    assert counts == [2 * prompt, prompt - 1, 26] and served.metric("requests_total", status=200) == 2


def test_messages_reach_the_template_as_it_expects_them(served):
    call = {"id": "1", "type": "function", "function": {"name": "time", "arguments": '{"city":"Rome"}'}}
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "Be "}, {"type": "text", "text": "brief."}]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "noon<|im_end|>"},
    ]
    reply = served.chat(
        messages=messages, max_completion_tokens=1, extra_body={"chat_template_kwargs": {"opening": "So"}}
    )
    (ids,) = [cache.ids for cache in served.runner.caches]
    assert served.tokenizer.decode(ids) == (
        'system\nBe brief.\nassistant\n<tool_call>\n{"name": "time", "arguments": {"city": "Rome"}}\n</tool_call>\n'
        "tool\nnoon<|im_end|>\nassistant\nSo"
    )
    assert reply.choices[0].finish_reason == "length"


def test_prompts_of_each_form_with_several_choices(served):
    def texts(prompt, **fields):
        reply = served.complete(prompt, **fields)
        assert [choice.index for choice in reply.choices] == list(range(len(reply.choices)))
        return [choice.text for choice in reply.choices]

    first, second = map(served.tokenizer.encode, ("ab", "cde"))
    expected = [served.tokenizer.decode(greedy(ids, 16)) for ids in (first, second)]
    assert texts(["ab", "cde"], temperature=0) == texts([first, second], temperature=0) == expected
    assert texts("ab", temperature=0, echo=True) == texts(first, temperature=0, echo=True) == ["ab" + expected[0]]
    drawn = texts(["ab", "cde"], n=2, seed=4, top_p=0.9)
    assert drawn == [served.model.generate(x, max_tokens=16, seed=n, top_p=0.9) for x in ("ab", "cde") for n in (4, 5)]
    assert served.complete(["ab", "cde"], n=2, seed=4).usage.prompt_tokens == 5
    streamed = [""] * 4
    for chunk in served.complete(["ab", "cde"], n=2, seed=4, top_p=0.9, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == drawn
    assert texts("ab", max_tokens=3, logit_bias={str(first[0]): 100}) == ["aaa"]


def test_echo_scores_the_prompt(served):
    served.say("yes")
    served.complete("é?:")
    ids, logprobs = served.tokenizer.encode("é?:"), served.complete("é?:", echo=True, logprobs=1).choices[0].logprobs
    assert logprobs.tokens[2:] == [*"?:yes", ""] and logprobs.text_offset == [0, 0, 1, 2, 3, 4, 5, 6]
    exact = [(x := logits_after(ids[:end]))[ids[end]] - np.logaddexp.reduce(x) for end in (1, 2, 3)]
    assert logprobs.token_logprobs[:4] == [None, *map(pytest.approx, exact)] and logprobs.top_logprobs[0] is None
    assert [len(top) for top in logprobs.top_logprobs[1:]] == [2, 2, 2, 1, 1, 1, 1]
    chunks = [chunk.choices[0] for chunk in served.complete("é?:", echo=True, logprobs=1, stream=True)]
    assert "".join(each.text for each in chunks) == "é?:yes"
    assert [offset for each in chunks for offset in each.logprobs.text_offset] == logprobs.text_offset
    (alone,) = served.complete("é?:", echo=True, logprobs=0, max_tokens=0).choices
    assert (alone.text, alone.logprobs.token_logprobs) == ("é?:", logprobs.token_logprobs[:4])


def test_a_response_format_gives_json_that_fits_or_says_length(served):
    class Verdict(pydantic.BaseModel):
        guilty: bool
        years: int = pydantic.Field(ge=1, le=9)

    reply = served.client.chat.completions.parse(model=NAME, messages=HELLO, response_format=Verdict, n=3)
    assert all(isinstance(choice.message.parsed, Verdict) for choice in reply.choices)
    served.say('{"a": [1]} and so on')
    assert served.chat(response_format={"type": "json_object"}).choices[0].message.content == '{"a": [1]}'
    assert served.chat(response_format={"type": "json_object"}, max_tokens=4).choices[0].finish_reason == "length"


def test_tool_calls_whole_and_streamed(served):
    def names(**fields):
        (choice,) = served.chat(tools=TOOLS, **fields).choices
        assert choice.finish_reason == ("tool_calls" if choice.message.tool_calls else "stop")
        return [call.function.name for call in choice.message.tool_calls or ()]

    only_time = {"type": "function", "function": {"name": "time"}}
    assert names(tool_choice=only_time) == ["time"] and len(names(tool_choice="required")) == 1
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [only_time]}}
    assert names(tool_choice=allowed) == ["time"]
    served.say(f"{CALL}\n{CALL.replace('weather', 'time')}")
    assert names() == ["weather", "time"]
    assert (names(parallel_tool_calls=False), names(tool_choice="none")) == (["weather"], [])
    assert served.chat(tools=TOOLS).choices[0].message.content is None
    *_, first, second, last = (chunk.choices[0] for chunk in served.chat(tools=TOOLS, stream=True))
    calls = [*first.delta.tool_calls, *second.delta.tool_calls]
    assert [(x.index, json.loads(x.function.arguments)) for x in calls] == [(n, {"city": "Oslo"}) for n in (0, 1)]
    assert last.finish_reason == "tool_calls" and calls[0].id != calls[1].id


def user(content):
    return [{"role": "user", "content": content}]


BAD_CHATS = [
    ({"messages": user("a" * 4000)}, "messages", "context_length_exceeded"),
    ({"messages": user("a" * 2_000_000)}, "messages", "context_length_exceeded"),
    ({"messages": []}, "messages", "empty_array"),
    ({"messages": "hi"}, "messages", "invalid_type"),
    ({"messages": ["hi"]}, "messages[0]", None),
    ({"messages": [{"role": "king", "content": ""}]}, "messages[0].role", None),
    ({"messages": user(None)}, "messages[0].content", "missing_required_parameter"),
    ({"messages": user([{"type": "image_url"}])}, "messages[0].content[0].type", "unsupported_parameter"),
    *(({name: 200}, name, "invalid_value") for name in ("temperature", "n", "top_logprobs", "presence_penalty")),
    *(({name: "low"}, name, "unsupported_parameter") for name in ("reasoning_effort", "audio", "functions", "echo")),
    *(({name: -1}, name, None) for name in ("top_p", "top_k", "stop", "tool_choice")),
    ({"max_tokens": 0}, "max_tokens", "invalid_value"),
    ({"max_tokens": 1, "max_completion_tokens": 2}, "max_tokens", None),
    ({"top_logprobs": 1}, "top_logprobs", None),
    ({"stream_options": {}}, "stream_options", None),
    ({"logit_bias": {"999": 1}}, "logit_bias", None),
    ({"tool_choice": "required"}, "tool_choice", None),
    ({"tools": [{"type": "custom"}]}, "tools[0].type", "unsupported_parameter"),
    ({"chat_template_kwargs": {"tools": 1}}, None, None),
    ({"response_format": {"type": "json_object"}, "stop": "}"}, "stop", "unsupported_parameter"),
    ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "what"}}}}, None, None),
]


def test_bad_requests_get_errors_in_openais_form(served):
    for fields, param, code in BAD_CHATS:
        with refused(400, None, param=param, code=code, type="invalid_request_error"):
            served.chat(extra_body=fields)
    for prompt in ([], [[]], [1.5], [999], ["a", 1], 5, ["a"] * 129):
        with refused(400, "token|prompt|choices"):
            served.complete(prompt)
    for fields in ({"suffix": "end"}, {"best_of": 2}):
        with refused(400, "not supported", param=next(iter(fields))):
            served.complete("a", **fields)
    for body in (b"{", b"[]", b"{}", b"[" * 5000):
        with refused(400, "JSON|object|model is missing"):
            served.client.post("/completions", cast_to=bytes, content=body)
    assert served.runner.steps == []
    assert (
        served.chat(max_tokens=1, user="me", modalities=["text"], audio=None, store=False).usage.completion_tokens == 1
    )


def test_clients_share_steps_and_get_what_they_would_get_alone(served):
    def text(seed):
        chunks = served.complete("abc" * seed + "d", max_tokens=40, seed=seed, frequency_penalty=1, stream=True)
        return "".join(chunk.choices[0].text for chunk in chunks)

    wait_for_jobs(served.model, 8)
    with ThreadPoolExecutor(8) as clients:
        together = list(clients.map(text, range(8)))
    assert max(map(len, served.runner.steps)) >= 4
    assert served.metric("batch_requests_count") == len(served.runner.steps)
    assert together == list(map(text, range(8)))


def test_a_client_that_leaves_frees_its_cache(served):
    served.slow_down()
    with served.chat(stream=True, n=2) as stream:
        next(stream)
        eventually(lambda: served.metric("open_sequences") == 2)
        assert served.metric("cache_bytes", state="running") >= 2 * 20 * POSITION_BYTES
    eventually(lambda: served.metric("open_sequences") == 0)
    with closing(http.client.HTTPConnection("127.0.0.1", served.port, timeout=PATIENCE)) as connection:
        body = json.dumps({"model": NAME, "messages": HELLO})
        connection.request("POST", "/ml/v1/chat/completions", body, {"Authorization": "Bearer s3cret"})
        eventually(lambda: served.metric("open_sequences") == 1)
    eventually(lambda: served.metric("requests_total", status=499) == 2 and served.runner.held == 0)
    assert served.metric("requests_in_flight") == served.metric("cache_bytes") == 0


def test_the_limits_of_queue_batch_body_and_state(serve):
    served = serve(max_queue=2, max_batch=1, max_body_bytes=3000, max_state_bytes=1000 * POSITION_BYTES)
    released = threading.Event()
    served.runner.after_step = lambda feeds: released.wait(PATIENCE)
    streams = [served.chat(stream=True, max_tokens=5) for _ in range(2)]
    with refused(503, "already has 2", type="server_error"):
        served.chat()
    released.set()
    assert [list(stream)[-1].choices[0].finish_reason for stream in streams] == ["length"] * 2
    eventually(lambda: served.metric("requests_in_flight") == 0)
    assert max(map(len, served.runner.steps)) == 1
    with refused(413, "larger than the limit"):
        served.complete("a" * 3000)
    with refused(413, "max_state_bytes"):
        served.complete("a" * 1000)
    for letter in "ab":
        reply = served.complete(letter * 995)
        assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("length", 5)
    eventually(lambda: served.runner.held == 999 == served.metric("cache_bytes", state="idle") / POSITION_BYTES)


@pytest.mark.slow
def test_a_generation_past_its_time_ends(serve):
    served = serve(max_run_seconds=1)
    served.slow_down()
    with refused(504, "limit of 1 s"):
        served.chat()
    assert served.runner.held == 0


def test_a_failure_is_told_also_in_a_stream_and_the_server_goes_on(served):
    served.runner.after_step = raising(RuntimeError("private"), lambda feeds: feeds[0].cache.length > 5)
    with refused(500, "its log has the cause"):
        served.complete("a")
    with pytest.raises(openai.APIError, match="its log has the cause"):
        list(served.complete("a", stream=True))
    assert served.complete("a", max_tokens=2).usage.completion_tokens == 2
    assert served.metric("requests_total", status=500) == 2


def test_a_stream_that_stalls_is_dropped(tokenizer, monkeypatch):
    monkeypatch.setattr("hybrid.serve.limits.STALL_SECONDS", 0.05)
    model, runner = scripted_model(tokenizer)
    runner.after_step = lambda feeds: time.sleep(0.02)

    async def never_reading(message):
        eventually(lambda: runner.steps)  # it holds up the event loop, so the time cannot run out before the first step
        if message.get("more_body"):
            await asyncio.Event().wait()

    body = b'{"model":"m","prompt":"a","max_tokens":1999,"stream":true}'
    asyncio.run(create_app({"m": model})(scope(path="/v1/completions"), receiving(body), never_reading))
    eventually(lambda: not model._engine.jobs)
    eventually(lambda: runner.held == 0)  # a generation that came to its end would have left its cache
