"""The app, called as any ASGI server would call it."""

import asyncio
import gzip
import json
import threading
import zlib
from typing import NamedTuple

import numpy as np
import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

import hybrid as hy
from hybrid.serve import Limits, create_app
from tests.shipping.waiting import PATIENCE

TABLE = np.arange(20, dtype="f").reshape(10, 2)
INFER = "/v2/models/m/infer"


class Reply(NamedTuple):
    status: int
    headers: dict
    body: bytes

    def json(self):
        return json.loads(self.body, parse_constant=pytest.fail)

    def data(self):
        return self.json()["outputs"][0]["data"]


def scope(headers=(), path=INFER, method="POST"):
    fields = [(name.encode(), str(value).encode("latin-1")) for name, value in dict(headers).items()]
    return {"type": "http", "method": method, "path": path, "headers": fields, "query_string": b""}


def receiving(body, leaves=False):
    """The messages of a client that sends this body, and then waits or leaves."""
    messages = asyncio.Queue()
    messages.put_nowait({"type": "http.request", "body": body})
    if leaves:
        messages.put_nowait({"type": "http.disconnect"})
    return messages.get


async def leave_after(app, request):
    await app(scope(), receiving(json.dumps(request).encode(), leaves=True), asyncio.Queue().put)


async def call(app, path, body=None, headers=(), complete=True):
    """`body` is bytes, a list of chunks, or a message to send as JSON."""
    chunks = body if isinstance(body, list) else [json.dumps(body).encode() if isinstance(body, dict) else body or b""]
    pending, sent = list(chunks), []

    async def receive():
        if not pending:
            await asyncio.Event().wait()
        return {"type": "http.request", "body": pending.pop(0), "more_body": bool(pending) or not complete}

    async def send(message):
        sent.append(message)

    await app(scope(headers, path, "GET" if body is None else "POST"), receive, send)
    return Reply(
        sent[0]["status"],
        {k.decode(): v.decode() for k, v in sent[0]["headers"]},
        b"".join(each["body"] for each in sent[1:]),
    )


def ask(*args, **options):
    return asyncio.run(call(*args, **options))


def message(data=((1, 2),), **changes):
    return {"inputs": [{"name": "ids", "datatype": "INT64", "shape": np.shape(data), "data": data, **changes}]}


def embed(ids):
    return hy.nn.functional.embedding(ids, hy.tensor(TABLE)).sum(1)


def program_of(function):
    return hy.compile(function, np.ones((2, 2), np.int64), dynamic=[{0: "batch", 1: "length"}])


@pytest.fixture(scope="module")
def program():
    return program_of(embed)


@pytest.fixture
def app(program):
    return create_app({"m": program}, limits=Limits(max_body_bytes=10_000))


def test_health_and_metadata(app):
    assert [ask(app, f"/v2/health/{check}").json() for check in ("live", "ready")] == [{"live": True}, {"ready": True}]
    extensions = ["binary_tensor_data", "model_configuration", "statistics"]
    for path in ("/v2", "/v2/"):
        assert ask(app, path).json() == {"name": "hybrid", "version": hy.__version__, "extensions": extensions}
    for model in ("/v2/models/m", "/v2/models/m/versions/1"):
        assert ask(app, f"{model}/ready").json() == {"name": "m", "ready": True}
        assert ask(app, model).json() == {
            "name": "m",
            "versions": ["1"],
            "platform": "hybrid",
            "inputs": [{"name": "ids", "datatype": "INT64", "shape": [-1, -1]}],
            "outputs": [{"name": "output", "datatype": "FP32", "shape": [-1, 2]}],
        }
    for path, status in (("/v2/models/x", 404), ("/v2/models/m/versions/2/ready", 404), ("/v3", 404), (INFER, 405)):
        assert (ask(app, path).status, list(ask(app, path).json())) == (status, ["error"])


def test_flat_nested_and_empty_data(app):
    assert ask(app, INFER, {**message([[1, 2], [0, 9]]), "id": "é\n", "outputs": None}).json() == {
        "model_name": "m",
        "model_version": "1",
        "id": "é\n",
        "outputs": [{"name": "output", "datatype": "FP32", "shape": [2, 2], "data": [6, 8, 18, 20]}],
    }
    assert ask(app, INFER, message([1, 2, 0, 9], shape=[2, 2])).data() == [6, 8, 18, 20]
    assert ask(app, INFER, message([], shape=[0, 2])).json()["outputs"][0]["shape"] == [0, 2]


def test_a_body_that_a_windows_editor_saved(app):
    assert ask(app, INFER, json.dumps(message(), indent=1).replace("\n", "\r\n").encode("utf-8-sig")).data() == [6, 8]


def test_numbers_that_json_lacks_are_strings_and_stay_themselves_in_binary():
    app = create_app({"m": hy.compile(lambda x: 1 / x, np.ones(5, "f"))})
    request = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [5], "data": ["NaN", 0, -0.0, "Infinity", 4]}]}
    assert ask(app, INFER, request).data() == ["NaN", "Infinity", "-Infinity", 0, 0.25]
    reply = ask(app, INFER, {**request, "parameters": {"binary_data_output": True}})
    raw = reply.body[int(reply.headers["inference-header-content-length"]) :]
    np.testing.assert_array_equal(np.frombuffer(raw, "<f4"), [np.nan, np.inf, -np.inf, 0, 0.25])


@pytest.mark.parametrize(
    ("dtype", "datatype", "data"),
    [
        (hy.bool, "BOOL", [True, False]),
        (hy.uint8, "UINT8", [0, 255]),
        (hy.int64, "INT64", [-(2**63), 2**63 - 1]),
        (hy.float16, "FP16", [0.5, -3]),
        (hy.bfloat16, "BF16", [0.5, -3]),
        (hy.bfloat16, "BF16", [2**63, 1]),
        (hy.float64, "FP64", [0.1, 1e300]),
    ],
    ids=str,
)
def test_values_of_each_type_come_back_exactly(dtype, datatype, data):
    app = create_app({"m": hy.compile(lambda x: (x.flip(0), x[0]), hy.zeros(2, dtype=dtype))})
    outputs = ask(app, INFER, {"inputs": [{"name": "x", "datatype": datatype, "shape": [2], "data": data}]}).json()
    assert [(x["datatype"], x["shape"], np.array(x["data"], dtype.numpy).tolist()) for x in outputs["outputs"]] == [
        (datatype, [2], data[::-1]),
        (datatype, [], data[:1]),
    ]


def binary(size, raw, **changes):
    text = json.dumps(message(**{"data": None, "shape": [1, 2], "parameters": {"binary_data_size": size}, **changes}))
    return text.encode() + raw, {"inference-header-content-length": len(text)}


GOOD = json.dumps(message()).encode()


@pytest.mark.parametrize(
    ("body", "headers", "status", "cause"),
    [
        (b"", {}, 400, "no valid JSON"),
        (b"\xff\xfe{", {}, 400, "no valid JSON"),
        (b"[" * 1025 + b"]" * 1025, {}, 400, "no valid JSON"),
        (b"[" * 1024 + b"]" * 1024, {}, 400, "to be an object"),
        ({}, {}, 400, '"inputs" to be a list'),
        ({"inputs": []}, {}, 400, "lacks the inputs ['ids']"),
        ({"inputs": [3]}, {}, 400, "each input to be an object"),
        ({"inputs": message()["inputs"] * 2}, {}, 400, "named twice"),
        ({**message(), "id": 7}, {}, 400, '"id" to be a string'),
        ({**message(), "outputs": [{"name": "y"}]}, {}, 400, "no output 'y'"),
        ({**message(), "outputs": [{"name": "output", "parameters": {"classification": 3}}]}, {}, 400, "not supported"),
        (message(name="x"), {}, 400, "no input 'x'; its inputs are ['ids']"),
        (message(datatype="INT32"), {}, 400, "expected the datatype INT64"),
        (message(shape=[2]), {}, 400, "expected shape [batch, length]"),
        (message(shape=[-1, 2]), {}, 400, "expected shape"),
        (message(shape=[True, 2]), {}, 400, "expected shape"),
        (message(shape=[2, 1]), {}, 400, "nested data does not have the shape"),
        (message([1, 2, 3], shape=[1, 2]), {}, 400, "its data has 3"),
        (message([1, {}], shape=[1, 2]), {}, 400, "expected INT64 data"),
        (message([[1.5, 2]]), {}, 400, "expected INT64 data, got 1.5"),
        (message([["1", "2"]]), {}, 400, "expected INT64 data"),
        (message([[True, None]]), {}, 400, "expected INT64 data"),
        (message([[2**63, 0]]), {}, 400, "do not fit in INT64"),
        (message([[10**9, 0]]), {}, 400, "index 1000000000 is out of range for a size of 10"),
        (message([], shape=[0, 2**60]), {}, 413, "past the limit"),
        (message(None, shape=[1, 2]), {}, 400, "expected either"),
        (*binary(16, bytes(16), data=[1, 2]), 400, "expected either"),
        (*binary(16, bytes(15)), 400, "15 bytes are left"),
        (*binary(-16, bytes(16)), 400, "binary_data_size is -16"),
        (*binary(8, bytes(8)), 400, "has 16 bytes, got 8"),
        (*binary(16, bytes(17)), 400, "belong to no input"),
        (GOOD, {"inference-header-content-length": 999}, 400, "but the body has"),
        (GOOD, {"inference-header-content-length": "²"}, 400, "expected a count of bytes"),
        (GOOD, {"content-length": 10_001}, 413, "limit of 10,000 bytes"),
        ([b" " * 4000] * 3, {}, 413, "limit of 10,000 bytes"),
        (gzip.compress(b" " * 5_000_000), {"content-encoding": "gzip"}, 413, "limit of 10,000 bytes"),
        (gzip.compress(GOOD)[:-4], {"content-encoding": "gzip"}, 400, "ends early"),
        (gzip.compress(GOOD) + b"x", {"content-encoding": "gzip"}, 400, "more bytes follow"),
        (GOOD, {"content-encoding": "gzip"}, 400, "cannot be decompressed"),
        (GOOD, {"content-encoding": "br"}, 415, "gzip or deflate"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_gets_its_cause(app, body, headers, status, cause):
    reply = ask(app, INFER, body, headers)
    assert (reply.status, list(reply.json())) == (status, ["error"])
    assert cause in reply.json()["error"]
    assert __file__ not in reply.json()["error"]
    assert ask(app, INFER, message()).data() == [6, 8]


def test_compressed_bodies_in_pieces(program):
    app, padded = create_app({"m": program}), GOOD + b" " * 3_000_000
    for encoding, body in (("gzip", gzip.compress(padded)), ("deflate", zlib.compress(padded))):
        assert ask(app, INFER, [body[:7], body[7:-1], body[-1:]], {"content-encoding": encoding}).data() == [6, 8]


def test_a_small_request_cannot_ask_for_a_huge_tensor():
    app = create_app({"m": program_of(lambda ids: ids[:, None] * ids[:, :, None])})
    reply = ask(app, INFER, message([[0] * 20_000]))
    assert (reply.status, "3,200,000,000 bytes" in reply.json()["error"]) == (413, True)


def test_stalled_bodies_are_dropped_and_share_one_budget(app, monkeypatch):
    monkeypatch.setattr("hybrid.serve.limits.BODY_SECONDS", 0.05)

    async def scenario():
        return await asyncio.gather(*(call(app, INFER, b" " * 10_000, complete=False) for _ in range(18)))

    assert [reply.status for reply in asyncio.run(scenario())] == [408] * 16 + [503] * 2
    assert ask(app, INFER, message()).status == 200


def test_the_token_guards_all_but_health(program):
    app = create_app({"m": program}, token="s3cret")
    pages = ("/v2", "/v2/", "/metrics", "/v2/models/stats", "/v2/models/m/stats", "/v2/models/m/config")
    for path, body in ((INFER, GOOD), ("/v2/models/x/infer", GOOD), *((page, None) for page in pages)):
        for given in ("", "Bearer", "Bearer s3cre", "Bearer s3cret2", "Basic s3cret", "Bearer é"):
            reply = ask(app, path, body, {"authorization": given})
            assert (reply.status, reply.headers["www-authenticate"]) == (401, "Bearer")
    assert ask(app, INFER, GOOD, {"authorization": "bearer s3cret"}).status == 200
    assert ask(app, "/v2/health/ready").status == 200


def test_it_can_be_mounted(app):
    outer = Starlette(routes=[Mount("/ml", app)])
    assert ask(outer, f"/ml{INFER}", message()).data() == [6, 8]
    assert "no input" in ask(outer, f"/ml{INFER}", message(name="x")).json()["error"]


def test_wrong_settings(program):
    for wrong in (
        lambda: create_app({}),
        lambda: create_app({"m": "model.hyb"}),
        lambda: create_app({"a/b": program}),
        lambda: create_app({"m": program}, token=""),
        lambda: create_app({"m": program}, limits={"max_batch": 1}),
        lambda: Limits(max_queue=0),
    ):
        with pytest.raises(hy.ArgumentError):
            wrong()


def test_metrics(app):
    for path, body in ((INFER, message()), (INFER, message()), (INFER, b""), ('/v2/models/"}\n/infer', b"")):
        ask(app, path, body)
    lines = ask(app, "/metrics").body.decode().splitlines()
    assert [line for line in lines if line.startswith("hybrid_requests_total")] == [
        'hybrid_requests_total{model="m",status="200"} 2.0',
        'hybrid_requests_total{model="m",status="400"} 1.0',
        'hybrid_requests_total{model="",status="404"} 1.0',
    ]
    assert {'hybrid_request_seconds_count{model="m"} 2.0', 'hybrid_requests_in_flight{model="m"} 0.0'} <= set(lines)


class Held:
    """Keeps a program's first run waiting, so that the requests after it queue up."""

    def __init__(self, function, **limits):
        self.shapes, self.started, self.released = [], threading.Event(), threading.Event()
        program = program_of(function)
        run = type(program).__call__

        def held(program, ids):
            self.shapes.append(ids.shape)
            self.started.set()
            assert self.released.wait(PATIENCE)
            return run(program, ids)

        program.__class__ = type("HeldProgram", (type(program),), {"__call__": held})
        self.app = create_app({"m": program}, limits=Limits(**limits))

    def replies(self, requests, meanwhile=None):
        async def scenario():
            first = asyncio.create_task(call(self.app, INFER, message([[0]])))
            assert await asyncio.to_thread(self.started.wait, PATIENCE)
            tasks = [asyncio.create_task(call(self.app, INFER, message(each))) for each in requests]
            await asyncio.sleep(0.02)
            try:
                if meanwhile:
                    await meanwhile(tasks)
            finally:
                self.released.set()
            await first
            return await asyncio.gather(*tasks, return_exceptions=True)

        return asyncio.run(scenario())


def expected(ids):
    return TABLE[np.array(ids)].sum(1).ravel().tolist()


def test_a_lone_request_runs_at_once_and_waiting_ones_of_equal_length_are_joined():
    server = Held(embed, max_batch=4)
    requests = [[[1, 2]], [[3, 4, 5]], [[6, 7], [8, 9]], [[1, 1], [2, 2]], [[0, 5]], [[9, 9, 9]], [[4]] * 5]
    assert [reply.data() for reply in server.replies(requests)] == list(map(expected, requests))
    assert server.shapes == [(1, 1), (4, 2), (2, 3), (2, 2), (5, 1)]


def test_a_bad_token_fails_its_own_request_alone():
    server, requests = Held(embed), [[[n]] for n in (1, 2, 77, 3, 4, -5, 6)]
    replies = server.replies(requests)
    assert server.shapes[1] == (7, 1)
    for ((token,),), reply in zip(requests, replies, strict=True):
        if 0 <= token < 10:
            assert reply.data() == expected([[token]])
        else:
            assert (reply.status, reply.json()["error"].startswith(f"index {token} ")) == (400, True)


def test_rows_that_depend_on_each_other_are_not_joined():
    server = Held(lambda ids: embed(ids) - embed(ids).mean(0))
    assert [reply.data() for reply in server.replies([[[1], [3]], [[5]], [[9]]])] == [[-2, -2, 2, 2], [0, 0], [0, 0]]
    assert server.shapes == [(1, 1), (2, 1), (1, 1), (1, 1)]
    assert "may depend on other rows" in server.app.state.unbatched["m"]


def test_a_batch_stays_within_the_tensor_limit():
    server = Held(embed, max_tensor_bytes=16)
    assert [reply.data() for reply in server.replies([[[n]] for n in range(4)])] == TABLE[:4].tolist()
    assert server.shapes == [(1, 1), (2, 1), (2, 1)]


def test_overload_is_refused_at_once_while_health_checks_answer():
    server = Held(embed, max_queue=3)

    async def meanwhile(tasks):
        assert [task.done() for task in tasks] == [False, False, True, True]
        assert (await call(server.app, "/v2/health/ready")).status == 200

    replies = server.replies([[[1]]] * 4, meanwhile)
    assert [reply.status for reply in replies] == [200, 200, 503, 503]
    assert replies[-1].headers["retry-after"] == "1"
    assert ask(server.app, INFER, message()).status == 200


def test_a_cancelled_request_leaves_its_batch_alone():
    async def meanwhile(tasks):
        tasks[0].cancel()

    cancelled, other = Held(embed).replies([[[1]], [[2]]], meanwhile)
    assert (type(cancelled), other.data()) == (asyncio.CancelledError, expected([[2]]))
