"""An inference reply: written in pieces, and sent no faster than its client reads."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import orjson
from starlette.types import Send

from hybrid.compiler.program import Program
from hybrid.ir.base.dtypes import Array
from hybrid.serve import limits, tensors
from hybrid.serve.json_text import let_others_run
from hybrid.serve.protocol import JSON_LENGTH_HEADER, MODEL_VERSION, Inference

PIECE_BYTES = 256 << 10  # what a connection's own buffer may hold, uncounted

_PIECE_ELEMENTS = 8192


def counted(size: int) -> int:
    """How much of the memory budget a reply of this size takes."""
    return size if size > PIECE_BYTES else 0


class Reply(NamedTuple):
    """The pieces are copies: a view would keep the results of a whole batch alive."""

    pieces: deque[bytes]
    size: int
    json_length: int | None  # if raw bytes follow

    async def send(self, send: Send) -> None:
        """Ends when the client has all but the last few bytes, or has stopped reading."""
        kind = b"application/json" if self.json_length is None else b"application/octet-stream"
        headers = [(b"content-type", kind), (b"content-length", b"%d" % self.size)]
        if self.json_length is not None:
            headers.append((JSON_LENGTH_HEADER.encode(), b"%d" % self.json_length))
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        if self.size <= PIECE_BYTES:
            await send({"type": "http.response.body", "body": self.pieces[0]})
            return
        with suppress(TimeoutError):  # the ASGI server closes the connection of an unfinished reply
            while self.pieces:
                async with asyncio.timeout(limits.STALL_SECONDS):
                    await send({"type": "http.response.body", "body": self.pieces.popleft(), "more_body": True})
            async with asyncio.timeout(limits.STALL_SECONDS):
                await send({"type": "http.response.body", "body": b""})


def reply_to(name: str, program: Program, request: Inference, results: Sequence[Array], sequence: str | None) -> Reply:
    identity: dict[str, Any] = {} if request.id is None else {"id": request.id}
    if sequence:
        identity["parameters"] = {"sequence_id": sequence}
    head = _open({"model_name": name, "model_version": MODEL_VERSION, **identity})
    text: list[bytes | memoryview] = [head, b',"outputs":[']
    raw: list[memoryview] = []
    for number, (position, binary) in enumerate(request.outputs.items()):
        port, array = program.outputs[position], results[position]
        entry = {"name": port.name, "datatype": tensors.DATATYPES[port.dtype], "shape": array.shape}
        text.append((b"," if number else b"") + _open(entry))
        if binary:
            raw.append(tensors.to_bytes(array))
            text.append(b',"parameters":{"binary_data_size":%d}}' % len(raw[-1]))
        else:
            text += [b',"data":[', *_elements(array), b"]}"]
    text.append(b"]}")
    length = sum(map(len, text))
    size = length + sum(map(len, raw))
    pieces = [b"".join(text + raw)] if size <= PIECE_BYTES else _pieces(text + raw)
    return Reply(deque(pieces), size, length if raw else None)


def json_reply(content: Any) -> Reply:
    text = orjson.dumps(content)
    return Reply(deque(_pieces([text])), len(text), None)


def _pieces(parts: Sequence[bytes | memoryview]) -> list[bytes]:
    return [bytes(part[start : start + PIECE_BYTES]) for part in parts for start in range(0, len(part), PIECE_BYTES)]


def _open(entry: dict[str, Any]) -> bytes:
    """An object that more keys may follow."""
    return orjson.dumps(entry)[:-1]


def _elements(array: Array) -> Iterator[bytes | memoryview]:
    flat = array.ravel()
    for start in range(0, flat.size, _PIECE_ELEMENTS):
        text = orjson.dumps(tensors.to_json(flat[start : start + _PIECE_ELEMENTS]), option=orjson.OPT_SERIALIZE_NUMPY)
        if start:
            let_others_run()
            yield b","
        yield memoryview(text)[1:-1]
