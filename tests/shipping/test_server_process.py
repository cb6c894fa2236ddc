"""`hybrid serve` as a process, with Triton's own client and with plain sockets."""

import contextlib
import http.client
import json
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest
import tritonclient.http as triton

import hybrid as hy
from benchmarks import load
from benchmarks.soak import soak
from hybrid.serve.limits import MAX_HEADER_BYTES
from tests.compiler.guarded import assert_close, normal
from tests.manual import is_listening
from tests.shipping.test_saved import compiled
from tests.shipping.waiting import PATIENCE, eventually

RAW = "Inference-Header-Content-Length"


def authorized():
    """A new dictionary each time, because the client adds to it."""
    return {"Authorization": "Bearer s3cret"}


def mixed(x, keep, ids):
    return hy.where(keep, x, float("nan")), ids + 1


@pytest.fixture(scope="module")
def classifier():
    return compiled()


@pytest.fixture(scope="module")
def folder(tmp_path_factory, classifier):
    folder = tmp_path_factory.mktemp("served")
    examples = normal(2, 3), np.ones((2, 3), bool), np.ones(2, np.int64)
    hy.compile(mixed, *examples, dynamic=[{0: "batch"}] * 3).save(folder / "mixed model.hyb")
    hy.onnx.save(classifier._graph, folder / "classifier.onnx")
    (folder / "token").write_bytes(b"\xef\xbb\xbfs3cret\r\n")
    return folder


@pytest.fixture(scope="module")
def port(folder):
    files = folder / "mixed model.hyb", folder / "classifier.onnx"
    with load.server("hybrid", "serve", *files, "--port", 0, "--token-file", folder / "token", "--json") as port:
        yield port


@pytest.fixture
def client(port):
    with triton.InferenceServerClient(f"127.0.0.1:{port}") as client:
        yield client


def tensor(name, datatype, array, binary=True):
    return triton.InferInput(name, list(array.shape), datatype).set_data_from_numpy(array, binary)


def test_triton_reads_health_and_metadata(client):
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready("classifier", headers=authorized())
    assert not client.is_model_ready("absent", headers=authorized())
    assert "binary_tensor_data" in client.get_server_metadata(authorized())["extensions"]
    assert client.get_model_metadata("classifier", "1", authorized())["inputs"][0]["shape"] == [-1, 6]


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_triton_infers_with_its_defaults(client, classifier, compression):
    inputs = [tensor(classifier.inputs[0].name, "FP32", normal(5, 6))]
    result = client.infer("classifier", inputs, headers=authorized(), request_compression_algorithm=compression)
    assert_close(result.as_numpy("output"), classifier(normal(5, 6)))


@pytest.mark.parametrize(
    "binary", [(True, True, True), (False, False, False), (True, False, True), (False, True, False)]
)
def test_triton_mixes_json_and_binary_tensors(client, binary):
    x, keep, ids = normal(3, 3), normal(3, 3, seed=1) > 0, np.array([1, 2**62, -5])
    inputs = list(map(tensor, ("keep", "ids", "x"), ("BOOL", "INT64", "FP32"), (keep, ids, x), binary))
    outputs = [triton.InferRequestedOutput("output1", binary[1]), triton.InferRequestedOutput("output0", binary[0])]
    result = client.infer("mixed model", inputs, outputs=outputs, request_id="7", headers=authorized())
    np.testing.assert_array_equal(result.as_numpy("output0"), np.where(keep, x, np.nan))
    np.testing.assert_array_equal(result.as_numpy("output1"), ids + 1)
    assert result.get_response()["id"] == "7"


def test_triton_shows_our_errors(client, classifier):
    inputs = [tensor(classifier.inputs[0].name, "FP32", normal(1, 5))]
    with pytest.raises(triton.InferenceServerException, match=r"\[401\]"):
        client.infer("classifier", inputs)
    with pytest.raises(triton.InferenceServerException, match=r"\[400\].*expected shape \[batch, 6\], got \[1, 5\]"):
        client.infer("classifier", inputs, headers=authorized())


def test_headers_without_end_are_cut_off(port, client):
    with socket.create_connection(("127.0.0.1", port), PATIENCE) as connection:
        connection.sendall(b"GET /v2 HTTP/1.1\r\nFiller: ".ljust(MAX_HEADER_BYTES + 1, b"x"))
        assert b"the headers are larger than" in connection.recv(1000)
    assert client.is_server_live()


def test_sigterm_lets_a_request_in_flight_finish(folder):
    command = [sys.executable, "-m", "hybrid", "serve", folder / "mixed model.hyb", "--port", "0", "--trust", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process, contextlib.ExitStack() as stack:
        stack.callback(process.kill)
        announced = json.loads(process.stdout.readline())
        assert announced["models"] == [{"name": "mixed model", "batched": True, "reason": None}]
        host, _, port = announced["url"].removeprefix("http://").partition(":")
        assert host == "127.0.0.1"
        inputs = [
            {"name": "x", "datatype": "FP32", "shape": [1, 3], "data": [1, 2, 3]},
            {"name": "keep", "datatype": "BOOL", "shape": [1, 3], "data": [True] * 3},
            {"name": "ids", "datatype": "INT64", "shape": [1], "data": [41]},
        ]
        head, _, body = load.post("mixed%20model", json.dumps({"inputs": inputs}).encode()).partition(b"\r\n\r\n")
        busy, idle = (stack.enter_context(socket.create_connection((host, port), PATIENCE)) for _ in range(2))
        idle.sendall(b"GET /v2/health/live HTTP/1.1\r\n\r\n")
        assert b"200 OK" in idle.recv(1000)
        busy.sendall(head + b"\r\nExpect: 100-continue\r\n\r\n")
        assert b"100 Continue" in busy.recv(1000)
        process.send_signal(signal.SIGTERM)
        idle.makefile("rb").read()  # which ends when the server closes it
        eventually(lambda: not is_listening(int(port)))
        busy.sendall(body)
        assert b'"data":[42]' in busy.makefile("rb").read()
        assert process.wait(PATIENCE) == 0


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the memory metric needs /proc")
def test_a_hundred_thousand_mixed_requests():
    outcome = soak(100_000)
    assert outcome.wrong[:3] == []
    assert (outcome.statuses.total(), outcome.statuses[200]) == (100_000, 90_000)
    assert outcome.requests_per_run > 1.2
    assert outcome.megabytes[-1] - outcome.megabytes[1] < 5


def test_triton_reads_the_configuration_and_statistics(client, classifier):
    configuration = client.get_model_config("classifier", headers=authorized())
    assert configuration["max_batch_size"] == 0
    assert configuration["output"] == [{"name": "output", "data_type": "TYPE_FP32", "dims": [-1, 3]}]
    (before,) = client.get_inference_statistics("classifier", "1", authorized())["model_stats"]
    client.infer("classifier", [tensor(classifier.inputs[0].name, "FP32", normal(7, 6))], headers=authorized())
    _, after = client.get_inference_statistics(headers=authorized())["model_stats"]
    assert [after[key] - before[key] for key in ("inference_count", "execution_count")] == [7, 1]
    assert after["inference_stats"]["success"]["count"] == before["inference_stats"]["success"]["count"] + 1
    assert [each["compute_infer"]["count"] for each in after["batch_stats"] if each["batch_size"] == 7] == [1]


@pytest.mark.parametrize("rows", [1, 10_000])
def test_triton_sends_numbers_that_json_lacks(client, rows):
    x = np.tile(np.array([np.nan, np.inf, -np.inf], "f"), (rows, 1))
    arrays = x, np.ones(x.shape, bool), np.arange(rows)
    inputs = list(map(tensor, ("x", "keep", "ids"), ("FP32", "BOOL", "INT64"), arrays, [False] * 3))
    np.testing.assert_array_equal(client.infer("mixed model", inputs, headers=authorized()).as_numpy("output0"), x)


@pytest.mark.parametrize("chunked", [False, True])
def test_an_offer_to_upgrade_is_declined_and_the_request_answered(port, classifier, chunked):
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAMAAABk", **authorized()}
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)) as connection:
        for x in (normal(1, 6), normal(9000, 6)):
            body = iter([x.tobytes()]) if chunked else x.tobytes()
            connection.request("POST", "/v2/models/classifier/infer", body, {**offer, RAW: "0"})
            reply = connection.getresponse()
            assert reply.status == 200
            assert_close(np.frombuffer(reply.read()[int(reply.getheader(RAW)) :], "f").reshape(-1, 3), classifier(x))
    with socket.create_connection(("127.0.0.1", port), PATIENCE) as raw:
        request = b"GET /v2/health/live HTTP/1.1\r\nUpgrade: h2c\r\nConnection: Upgrade%s\r\n\r\n"
        raw.sendall(request % b"" * 2 + request % b", close")
        assert raw.makefile("rb").read().count(b'{"live":true}') == 3


def test_files_of_one_name_are_served_under_given_names_and_unread_replies_count(tmp_path):
    for name, function in (("small", lambda x: -x), ("large", lambda x: x.expand(1 << 23))):
        (tmp_path / name).mkdir()
        hy.onnx.save(hy.trace(function, normal(1)), tmp_path / name / "model.onnx")
    models = [f"{name}={tmp_path / name / 'model.onnx'}" for name in ("small", "large")]
    with load.server("hybrid", "serve", *models, "--port", 0, "--max-queue", 2, "--json") as port:

        def post(name):
            connection = http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)
            connection.request("POST", f"/v2/models/{name}/infer", np.float32(3).tobytes(), {RAW: "0"})
            return connection, connection.getresponse()

        unread = [post("large") for _ in range(3)]
        assert [reply.status for _, reply in unread] == [200, 200, 503]
        unread.append(post("small"))
        assert unread[3][1].read().endswith(np.float32(-3).tobytes())
        assert unread[0][1].read().endswith(np.full(1 << 23, 3, "f").tobytes())
        for connection, _ in unread:
            connection.close()


def test_a_client_that_stops_reading_is_cut_off_and_frees_its_place(tmp_path, monkeypatch):
    hy.compile(lambda x: x.expand(1 << 23), normal(1)).save(tmp_path / "m.hyb", targets=[])
    (tmp_path / "impatient.py").write_text(
        "import hybrid.cli, hybrid.serve\nhybrid.serve.limits.STALL_SECONDS = 0.2\nhybrid.cli.main()"
    )
    monkeypatch.chdir(tmp_path)
    with (
        load.server("impatient", "serve", "m.hyb", "--port", 0, "--json") as port,
        socket.create_connection(("127.0.0.1", port), PATIENCE) as connection,
        contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)) as monitor,
    ):
        connection.sendall(load.post("m", bytes(4), 0))
        assert b"200 OK" in connection.recv(100)

        def metrics():
            monitor.request("GET", "/metrics")
            return monitor.getresponse().read()

        eventually(lambda: b'hybrid_requests_in_flight{model="m"} 0' in metrics())
        assert len(connection.makefile("rb").read()) < 1 << 25
