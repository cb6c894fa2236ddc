"""Reading a request's body within the limits of size, time and memory."""

from __future__ import annotations

import asyncio
import reprlib
import zlib
from collections.abc import AsyncIterator

from starlette.requests import ClientDisconnect, Request

from hybrid.serve import limits
from hybrid.serve.budget import Share
from hybrid.serve.refusals import Refusal

_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_GZIP_START = b"\x1f"
_PIECE_BYTES = 1 << 20
_COMPRESSED_PIECE_BYTES = 16 << 10


async def read_body(request: Request, max_bytes: int, share: Share) -> bytearray:
    """The decompressed body, whose bytes are claimed as they arrive."""
    encoding = request.headers.get("content-encoding", "identity").lower()
    if encoding not in ("identity", "gzip", "x-gzip", "deflate"):
        raise Refusal(f"expected the Content-Encoding gzip or deflate, got {reprlib.repr(encoding)}", 415)
    body, chunks = bytearray(), _received(request, max_bytes)
    try:
        async with asyncio.timeout(limits.BODY_SECONDS):
            async for piece in chunks if encoding == "identity" else _decompressed(chunks):
                _check_size(len(body) + len(piece), max_bytes)
                share.claim(len(piece))
                body += piece
    except TimeoutError:
        raise Refusal(f"the body did not arrive within {limits.BODY_SECONDS:g} seconds", 408) from None
    except ClientDisconnect:
        raise Refusal("the client left before its body had arrived") from None
    except zlib.error as error:
        raise Refusal(f"the body cannot be decompressed: {error}") from None
    return body


def _check_size(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise Refusal(f"the body is larger than the limit of {max_bytes:,} bytes", 413)


async def _received(request: Request, max_bytes: int) -> AsyncIterator[bytes]:
    announced, received = header_count(request, "content-length") or 0, 0
    _check_size(announced, max_bytes)
    async for chunk in request.stream():
        if chunk:
            received += len(chunk)
            _check_size(received, max_bytes)
            yield chunk
    if announced and not received:  # a raw request would pass for one of no rows
        raise Refusal("the HTTP server dropped the body, as uvicorn's httptools does after an Upgrade header")


async def _decompressed(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """A gzip file may have several members, which follow one another."""
    inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
    async for chunk in chunks:
        for start in range(0, len(chunk), _COMPRESSED_PIECE_BYTES):
            rest, piece = chunk[start : start + _COMPRESSED_PIECE_BYTES], b""
            while rest or (piece and not inflater.eof):
                if inflater.eof:
                    if not rest.startswith(_GZIP_START):
                        raise zlib.error("more bytes follow the compressed data")
                    inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
                yield (piece := inflater.decompress(rest, _PIECE_BYTES))
                rest = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
                await asyncio.sleep(0)  # a few bytes can stand for many, so other requests get their turn
    if not inflater.eof:
        raise zlib.error("it ends early")


def header_count(request: Request, name: str) -> int | None:
    text = request.headers.get(name)
    if text is not None and not (text.isascii() and text.isdecimal() and len(text) < 20):
        raise Refusal(f"expected a count of bytes in the header {name}, got {reprlib.repr(text)}")
    return None if text is None else int(text)
