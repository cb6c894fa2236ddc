"""A served program with state: each sequence has its own, and no client can reach another's."""

import asyncio
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException

import hybrid as hy
from benchmarks import load
from hybrid.serve import Limits, create_app, sequences
from tests.compiler.test_state import holder
from tests.shipping.test_server import INFER, ask, call, leave_after, message
from tests.shipping.waiting import PATIENCE


@pytest.fixture(scope="module")
def program():
    """Adds up its inputs, which must be below 10, in 8 bytes of state. It has been called once."""
    module = holder("m.at += hy.arange(10)[x].sum(); m.at + 0 * x")
    program = hy.compile(hy.trace(module, np.ones(1, np.int64), dynamic=[{0: "batch"}], input_names=["ids"]))
    program([9])
    return program


def request(number, id=None, **flags):
    return {
        **message([number]),
        "parameters": {"sequence_id": id, **{f"sequence_{name}": flag for name, flag in flags.items()}},
    }


def send(app, *args, **flags):
    return ask(app, INFER, request(*args, **flags))


def start(app, number=1):
    reply = send(app, number, 7, start=True)
    assert reply.data() == [number]
    return reply.json()["parameters"]["sequence_id"]


def open_count(app):
    return float(ask(app, "/metrics").body.split(b'hybrid_open_sequences{model="m"} ')[1].split()[0])


def test_clients_that_choose_the_same_id_share_nothing(program):
    app = create_app({"m": program})
    first, second = start(app, 1), start(app, 5)
    assert first != second and len(first) >= 32
    assert [send(app, 2, id).data() for id in (first, second, first)] == [[3], [7], [5]]
    for guess in (7, "7", 1, first[:-1], first.swapcase()):
        reply = send(app, 1, guess, end=True)
        assert reply.status == 404 and "parameters of the server's reply" in reply.json()["error"]
    assert send(app, 1, first, end=True).data() == [6] and send(app, 1, first).status == 404
    assert send(app, 4, second, start=True).data() == [4] and send(app, 1, second).data() == [5]
    assert send(create_app({"m": program}), 1, second).status == 404
    assert open_count(app) == 1 and second.encode() not in ask(app, "/metrics").body


def test_a_request_without_a_sequence_starts_afresh_and_leaves_nothing(program):
    app = create_app({"m": program})
    replies = [ask(app, INFER, message([2])), send(app, 2, 0), send(app, 2, ""), send(app, 2, 7, start=True, end=True)]
    assert [reply.data() for reply in replies] == [[2]] * 4
    assert open_count(app) == 0 and program.state["at"] == 9
    assert app.state.unbatched == {"m": "it keeps state"}
    assert ask(app, "/v2/models/m/config").json()["sequence_batching"] == {"max_sequence_idle_microseconds": 60_000_000}


def test_requests_do_not_repeat_their_random_numbers():
    app = create_app({"m": hy.compile(lambda ids: ids + hy.rand(4), np.ones(1, np.int64))})
    assert ask(app, INFER, message([0])).data() != ask(app, INFER, message([0])).data()


@pytest.mark.parametrize(
    "body", [request(1, start=True), request(1, 1.5), request(1, True), request(1, [1]), request(1, 7, start=1)]
)
def test_bad_parameters(program, body):
    reply = ask(create_app({"m": program}), INFER, body)
    assert reply.status == 400 and "sequence_" in reply.json()["error"]


def test_a_request_that_fails_changes_nothing(program):
    app = create_app({"m": program})
    assert send(app, 10, 7, start=True).status == 400 and open_count(app) == 0
    id = start(app, 3)
    assert [send(app, 10, id, **flags).status for flags in ({}, {"start": True}, {"end": True})] == [400] * 3
    assert send(app, 1, id).data() == [4]


@pytest.mark.parametrize(
    ("limits", "cause"), [({"max_sequences": 2}, "2 open sequences"), ({"max_state_bytes": 23}, "within 23 bytes")]
)
def test_limits(program, limits, cause):
    app = create_app({"m": program}, limits=Limits(**limits))
    first, _, refused = start(app), start(app), send(app, 1, 7, start=True)
    assert refused.status == 503 and cause in refused.json()["error"]
    assert send(app, 1).data() == [1] and send(app, 1, first, end=True).data() == [2] and start(app)
    assert send(create_app({"m": program}, limits=Limits(max_state_bytes=7)), 1, 7, start=True).status == 413


def test_an_idle_sequence_ends(program, monkeypatch):
    app, now = create_app({"m": program}, limits=Limits(max_sequences=2)), [time.monotonic()]
    monkeypatch.setattr(sequences, "time", SimpleNamespace(monotonic=lambda: now[0]))
    busy, idle = start(app), start(app)
    for total in (2, 3):
        now[0] += 40
        assert send(app, 1, busy).data() == [total]
    assert start(app) and send(app, 1, idle).status == 404


def test_requests_at_once_run_alone_and_in_order(program):
    app = create_app({"m": program})
    ids = [start(app, 0) for _ in range(3)]

    async def scenario():
        return await asyncio.gather(*(call(app, INFER, request(1 + n % 3, ids[n % 3])) for n in range(30)))

    assert [reply.data()[0] for reply in asyncio.run(scenario())] == [(1 + n % 3) * (1 + n // 3) for n in range(30)]
    assert ask(app, "/v2/models/m/stats").json()["model_stats"][0]["execution_count"] == 33


def test_a_client_that_leaves_ends_its_sequence(program, monkeypatch):
    app, released, run = create_app({"m": program}), threading.Event(), sequences.Turn.__call__
    id = start(app)
    monkeypatch.setattr(sequences.Turn, "__call__", lambda *given: released.wait(PATIENCE) and run(*given))

    for body in (request(1, id), request(1, 7, start=True)):
        asyncio.run(leave_after(app, body))
    released.set()
    assert open_count(app) == 0 and send(app, 1, id).status == 404


@pytest.mark.slow
def test_tritons_client(program, tmp_path):
    program.save(tmp_path / "m.hyb")

    def infer(client, number, **sequence):
        ids = triton.InferInput("ids", [1], "INT64").set_data_from_numpy(np.array([number]))
        result = client.infer("m", [ids], **sequence)
        return result.as_numpy("output").item(), result.get_response()["parameters"]["sequence_id"]

    with (
        load.server("hybrid", "serve", tmp_path / "m.hyb", "--port", 0, "--max-sequences", 2, "--json") as port,
        triton.InferenceServerClient(f"127.0.0.1:{port}") as one,
        triton.InferenceServerClient(f"127.0.0.1:{port}") as other,
    ):
        (_, first), (_, second) = (infer(x, n, sequence_id=1, sequence_start=True) for x, n in ((one, 1), (other, 5)))
        with pytest.raises(InferenceServerException, match="no open sequence"):
            infer(other, 1, sequence_id=1)
        with pytest.raises(InferenceServerException, match="2 open sequences"):
            infer(other, 1, sequence_id=1, sequence_start=True)
        assert infer(one, 2, sequence_id=first) == (3, first)
        assert infer(other, 2, sequence_id=second, sequence_end=True) == (7, second)
