"""Reading a request's body within the limits of size, time and memory."""

from __future__ import annotations

import asyncio
import reprlib
import zlib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.requests import ClientDisconnect, Request

from hybrid.serve import limits
from hybrid.serve.limits import Refusal

_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_PIECE_BYTES = 1 << 20


class Bodies:
    """Counts the bytes that all requests in progress hold."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes, self._held = max_bytes, 0

    @asynccontextmanager
    async def read(self, request: Request) -> AsyncIterator[bytearray]:
        """The decompressed body, which counts as held until the block ends."""
        body = bytearray()
        try:
            try:
                async with asyncio.timeout(limits.BODY_SECONDS):
                    async for piece in self._pieces(request):
                        self._check_size(len(body) + len(piece))
                        if self._held + len(piece) > limits.BODIES_IN_MEMORY * self._max_bytes:
                            raise Refusal("the server holds too many large requests; try again later", 503)
                        self._held += len(piece)
                        body += piece
            except TimeoutError:
                raise Refusal(f"the body did not arrive within {limits.BODY_SECONDS:g} seconds", 408) from None
            except ClientDisconnect:
                raise Refusal("the client left before its body had arrived") from None
            except zlib.error as error:
                raise Refusal(f"the body cannot be decompressed: {error}") from None
            yield body
        finally:
            self._held -= len(body)

    def _check_size(self, size: int) -> None:
        if size > self._max_bytes:
            raise Refusal(f"the body is larger than the limit of {self._max_bytes:,} bytes", 413)

    def _pieces(self, request: Request) -> AsyncIterator[bytes]:
        self._check_size(header_count(request, "content-length") or 0)
        encoding = request.headers.get("content-encoding", "identity").lower()
        if encoding not in ("identity", "gzip", "deflate"):
            raise Refusal(f"expected the Content-Encoding gzip or deflate, got {reprlib.repr(encoding)}", 415)
        return request.stream() if encoding == "identity" else self._decompressed(request)

    async def _decompressed(self, request: Request) -> AsyncIterator[bytes]:
        inflater, received = zlib.decompressobj(_GZIP_OR_ZLIB), 0
        async for chunk in request.stream():
            received += len(chunk)
            self._check_size(received)
            while piece := inflater.decompress(chunk, _PIECE_BYTES):
                yield piece
                chunk = inflater.unconsumed_tail
                await asyncio.sleep(0)  # a few bytes can stand for many, so other requests get their turn
            if inflater.unused_data:
                raise zlib.error("more bytes follow the compressed data")
        if not inflater.eof:
            raise zlib.error("it ends early")


def header_count(request: Request, name: str) -> int | None:
    text = request.headers.get(name)
    if text is not None and not (text.isascii() and text.isdecimal() and len(text) < 20):
        raise Refusal(f"expected a count of bytes in the header {name}, got {reprlib.repr(text)}")
    return None if text is None else int(text)
