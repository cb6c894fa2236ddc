"""A load generator that leaves the cores to the server: it writes ready-made bytes to plain sockets."""

from __future__ import annotations

import asyncio
import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import orjson
import uvloop


class Reply(NamedTuple):
    status: int
    json_length: int | None
    body: bytes
    seconds: float

    def message(self) -> Any:
        return orjson.loads(self.body[: self.json_length])

    def array(self) -> np.ndarray:
        """The one float32 output."""
        (output,) = self.message()["outputs"]
        values = output["data"] if self.json_length is None else np.frombuffer(self.body[self.json_length :], "f")
        return np.array(values, "f").reshape(output["shape"])


@contextmanager
def server(module: str, *arguments: object) -> Iterator[int]:
    """Runs a module that prints its URL as JSON, and gives the port."""
    with subprocess.Popen([sys.executable, "-m", module, *map(str, arguments)], stdout=subprocess.PIPE) as process:
        try:
            yield int(json.loads(process.stdout.readline())["url"].rpartition(":")[2])
        finally:
            process.terminate()


def post(model: str, body: bytes, json_length: int | None = None) -> bytes:
    extra = "" if json_length is None else f"Inference-Header-Content-Length: {json_length}\r\n"
    head = f"POST /v2/models/{model}/infer HTTP/1.1\r\nHost: localhost\r\n{extra}Content-Length: {len(body)}\r\n\r\n"
    return head.encode() + body


def inference(model: str, inputs: Mapping[str, np.ndarray], binary: bool, **fields: object) -> bytes:
    """A request with int64 inputs."""
    entries = [
        {"name": name, "datatype": "INT64", "shape": x.shape}
        | ({"parameters": {"binary_data_size": x.nbytes}} if binary else {"data": x.ravel().tolist()})
        for name, x in inputs.items()
    ]
    text = orjson.dumps({"inputs": entries, "parameters": {"binary_data_output": binary}, **fields})
    return (
        post(model, text + b"".join(x.tobytes() for x in inputs.values()), len(text)) if binary else post(model, text)
    )


def drive(
    port: int, clients: int, requests: Iterator[tuple[Any, bytes]], on_reply: Callable[[Any, Reply], None]
) -> None:
    """Each client sends the next request as soon as it has a reply. `on_reply` gets the request's tag with it."""

    async def client() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port, limit=1 << 20)
        for tag, request in requests:
            start = time.perf_counter()
            writer.write(request)
            status, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().lower().split("\r\n")
            headers = dict(line.split(": ", 1) for line in lines)
            body = await reader.readexactly(int(headers["content-length"]))
            json_length = int(headers.get("inference-header-content-length", 0)) or None
            on_reply(tag, Reply(int(status.split()[1]), json_length, body, time.perf_counter() - start))
        writer.close()

    async def all_clients() -> None:
        await asyncio.gather(*(client() for _ in range(clients)))

    uvloop.run(all_clients())
