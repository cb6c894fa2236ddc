"""Clients that send much, read nothing or leave, and a device that is lost."""

import asyncio
import gzip
import json
import threading

import numpy as np
import pytest

import hybrid as hy
from hybrid.serve import Limits, create_app, json_text
from tests.compiler.guarded import normal
from tests.shipping.test_server import (
    GOOD,
    INFER,
    Held,
    ask,
    call,
    embed,
    leave_after,
    message,
    program_of,
    receiving,
    scope,
)

RAW = {"inference-header-content-length": 0}


async def in_flight(app):
    lines = (await call(app, "/metrics")).body.decode().splitlines()
    return next(float(line.split()[1]) for line in lines if line.startswith("hybrid_requests_in_flight"))


def echo(*shape, dynamic=None):
    return create_app({"m": hy.compile(lambda x: x + 0, normal(*shape), dynamic=[dynamic])})


def test_replies_that_nobody_reads_share_the_budget_until_they_time_out(monkeypatch):
    program = hy.compile(lambda x: x.expand(100_000), normal(1))
    app = create_app({"m": program}, limits=Limits(max_body_bytes=64_000))
    monkeypatch.setattr("hybrid.serve.limits.STALL_SECONDS", 0.05)

    async def never_reading():
        sent = []

        async def send(message):
            sent.append(message)
            if message.get("more_body"):
                await asyncio.Event().wait()

        await app(scope(RAW), receiving(bytes(4)), send)
        return sent[0]["status"]

    async def scenario():
        statuses = await asyncio.gather(*(never_reading() for _ in range(20)))
        return statuses, await in_flight(app), len((await call(app, INFER, bytes(4), RAW)).body) > 400_000

    assert asyncio.run(scenario()) == ([200] * 2 + [503] * 18, 0, True)


def test_the_work_of_clients_that_left_is_dropped():
    server = Held(embed)

    async def meanwhile(tasks):
        await asyncio.gather(*(leave_after(server.app, message([[1, 2, 3]])) for _ in range(20)))
        assert await in_flight(server.app) == 2

    assert [reply.data() for reply in server.replies([[[1, 2]]], meanwhile)] == [[6, 8]]
    assert server.shapes == [(1, 1), (1, 2)]


@pytest.mark.parametrize("nested", [False, True])
def test_large_json_is_read_and_written_in_short_pieces_off_the_event_loop(nested, monkeypatch):
    app, x, calls = echo(2, 3, 7, dynamic={0: "rows"}), normal(3000, 3, 7), []
    x[5, 1, :3] = np.nan, np.inf, -np.inf

    def watched(function, text_of):
        def run(value, **options):
            result = function(value, **options)
            calls.append((len(text_of(value, result)), threading.current_thread() is threading.main_thread()))
            return result

        return run

    monkeypatch.setattr(json_text.orjson, "loads", watched(json_text.orjson.loads, lambda text, _: text))
    monkeypatch.setattr(json_text.orjson, "dumps", watched(json_text.orjson.dumps, lambda _, text: text))
    data = (x if nested else x.ravel()).tolist()
    entry = {"parameters": {"data": ["]"]}, "data": data, 'a"]}': 1, "name": "x", "datatype": "FP32", "shape": x.shape}
    reply = ask(app, INFER, {"id": '"data":[NaN', "inputs": [entry]})
    np.testing.assert_array_equal(np.array(reply.data(), "f"), x.ravel())
    assert reply.json()["id"] == '"data":[NaN'
    assert max(size for size, _ in calls) < 200_000 < len(reply.body) / 3
    assert not any(on_loop for _, on_loop in calls)


def test_large_json_that_is_no_data_is_refused():
    reply = ask(echo(1), INFER, {"parameters": {"junk": [0] * 200_000}, "inputs": []})
    assert (reply.status, "punctuation marks" in reply.json()["error"]) == (413, True)


@pytest.mark.parametrize(
    ("shape", "dynamic", "count", "expected"),
    [
        ((2, 3), None, 6, [2, 3]),
        ((2, 3), {0: "batch"}, 12, [4, 3]),
        ((2, 3), {0: "batch", 1: "length"}, 12, [1, 12]),
        ((2, 3), {0: "batch"}, 7, "has 24 bytes, got 28"),
        ((2, 3, 4), {0: "batch", 1: "height", 2: "width"}, 12, "cannot say which shape"),
    ],
)
def test_a_raw_binary_request(shape, dynamic, count, expected):
    reply = ask(echo(*shape, dynamic=dynamic), INFER, normal(count).tobytes(), RAW)
    if isinstance(expected, str):
        assert (reply.status, expected in reply.json()["error"]) == (400, True)
    else:
        length = int(reply.headers["inference-header-content-length"])
        assert json.loads(reply.body[:length])["outputs"][0]["shape"] == expected
        assert reply.body[length:] == normal(count).tobytes()


def test_a_body_that_the_http_server_dropped_is_no_empty_batch():
    reply = ask(echo(2, dynamic={0: "batch"}), INFER, b"", {**RAW, "content-length": 8})
    assert (reply.status, "Upgrade" in reply.json()["error"]) == (400, True)


def test_gzip_in_several_members():
    app = create_app({"m": program_of(embed)})
    members = [gzip.compress(part) for part in (GOOD[:9], b"", GOOD[9:], b" " * 3_000_000)]
    for chunks in (members, [b"".join(members)], [bytes([each]) for each in b"".join(members[:3])]):
        assert ask(app, INFER, chunks, {"content-encoding": "gzip"}).data() == [6, 8]
    assert "ends early" in ask(app, INFER, b"".join(members)[:-1], {"content-encoding": "gzip"}).json()["error"]


def test_a_lost_device_is_reported_and_the_server_is_not_ready(monkeypatch):
    lost = program_of(embed)
    app = create_app({"m": lost, "other": program_of(embed)})

    def run(inputs):
        monkeypatch.setattr(lost._executable, "fault", lambda: "the GPU was lost")
        raise hy.DeviceError("the GPU was lost")

    monkeypatch.setattr(lost._executable, "run", run)
    monkeypatch.setattr(lost, "_run_directly", lambda *inputs: None)
    assert ask(app, "/v2/health/ready").status == 200
    for path, body in ((INFER, GOOD), (INFER, GOOD), ("/v2/health/ready", None), ("/v2/models/m/ready", None)):
        reply = ask(app, path, body)
        assert (reply.status, "the GPU was lost" in reply.json()["error"]) == (503, True)
    assert [ask(app, path).status for path in ("/v2/health/live", "/v2/models/other/ready")] == [200, 200]
