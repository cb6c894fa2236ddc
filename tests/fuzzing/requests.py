"""Mutated inference requests. A reply is a refusal, or what the request says when it is read in the plainest way."""

import asyncio
import gzip
import json
from codecs import BOM_UTF8

import numpy as np

import hybrid as hy
from hybrid.serve import create_app, json_text
from tests.fuzzing.mutations import damaged_bytes, damaged_json, nearby
from tests.shipping.test_server import call

TYPES = {"x": ("FP32", "<f4"), "ids": ("INT16", "<i2"), "keep": ("BOOL", "?")}
LENGTH = "inference-header-content-length"


def request_for(names, rng):
    rows, entries, raw = rng.randrange(4), [], b""
    for name in rng.sample(names, len(names)):
        array = np.arange(rows * 6).reshape(rows, 2, 3).astype(TYPES[name][1])
        entries.append({"name": name, "datatype": TYPES[name][0], "shape": list(array.shape)})
        if rng.random() < 0.6:
            entries[-1]["parameters"], raw = {"binary_data_size": array.nbytes}, raw + array.tobytes()
        else:
            entries[-1]["data"] = rng.choice([array, array.ravel()]).tolist()
    return {"id": "7", "inputs": entries, "outputs": [], "parameters": {"binary_data_output": rng.random() < 0.5}}, raw


def tensors_in(body, length, role):
    document, raw = json.loads(body[:length].removeprefix(BOM_UTF8).decode()), body[length or len(body) :]
    arrays = {}
    for entry in document[role]:
        dtype = dict(TYPES.values())[entry["datatype"]]
        if entry.get("data") is None:
            size = entry["parameters"]["binary_data_size"]
            array, raw = np.frombuffer(raw[:size], "u1" if dtype == "?" else dtype).astype(dtype), raw[size:]
        else:
            with np.errstate(over="ignore"):
                array = np.array(entry["data"], dtype)
        arrays[entry["name"]] = array.reshape(entry["shape"])
    return arrays


def prepare(folder):
    def echo(*names):
        examples = [np.zeros((2, 2, 3), TYPES[name][1]) for name in names]
        dynamic, outputs = [{0: "rows"}] * len(names), [f"{name} again" for name in names]
        graph = hy.trace(lambda *xs: xs, *examples, dynamic=dynamic, input_names=names, output_names=outputs)
        return hy.compile(graph, threads=1)

    app, loop = create_app({"all": echo(*TYPES), "one": echo("x")}), asyncio.new_event_loop()

    def attempt(rng):
        model = rng.choice(["all", "one"])
        request, raw = request_for(list(TYPES) if model == "all" else ["x"], rng)
        text = json.dumps(damaged_json(request, rng) if rng.random() < 0.4 else request).encode()
        text = damaged_bytes(text, rng, b'[],,"\\{}:1 -.e') if rng.random() < 0.3 else text
        raw = damaged_bytes(raw, rng) if rng.random() < 0.2 else raw
        text = b"" if rng.random() < 0.1 else text
        length = nearby(len(text), rng) if rng.random() < 0.1 else len(text)
        body = sent = text + raw
        headers = {LENGTH: length}
        if rng.random() < 0.2:
            cut, headers["content-encoding"] = rng.randrange(len(body) + 1), "gzip"
            sent = gzip.compress(body[:cut], mtime=0) + gzip.compress(body[cut:], mtime=0)
            sent = damaged_bytes(sent, rng) if rng.random() < 0.3 else sent
        replies = []
        for json_text.PIECE_BYTES in (1 << 16, rng.randrange(1, 20)):
            cut = rng.randrange(len(sent) + 1)
            replies.append(
                loop.run_until_complete(call(app, f"/v2/models/{model}/infer", [sent[:cut], sent[cut:]], headers))
            )
        whole, in_pieces = replies
        if whole.status != 200:
            assert {whole.status, in_pieces.status} <= {400, 413} and whole.json()["error"]
            return "refused"
        assert in_pieces == whole, in_pieces
        given = tensors_in(body, length, "inputs") if length else {"x": np.frombuffer(body, "<f4").reshape(-1, 2, 3)}
        for name, array in tensors_in(whole.body, int(whole.headers.get(LENGTH, 0)) or None, "outputs").items():
            np.testing.assert_array_equal(array, given[name.removesuffix(" again")], strict=True)
        return "answered"

    return attempt
