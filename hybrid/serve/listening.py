"""Runs an app under uvicorn until a signal ends it."""

from __future__ import annotations

import asyncio
import gc
import signal
import socket
from array import array
from collections.abc import Callable

import httptools
import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from hybrid.serve.limits import MAX_HEADER_BYTES, SHUTDOWN_SECONDS, STALL_SECONDS


class _Parser(httptools.HttpRequestParser):
    """Takes an offer to upgrade, as Java's client and `curl --http2` make, for a plain request.

    The parser would skip the body of such a request. So a new one reads it again, without the offer.
    """

    def __init__(self, protocol: _Http) -> None:
        super().__init__(protocol)
        self.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn does
        self._protocol = protocol

    def feed_data(self, data: bytes | bytearray | memoryview | array[int]) -> None:
        protocol = self._protocol
        while True:
            try:
                return httptools.HttpRequestParser.feed_data(protocol.parser, data)
            except httptools.HttpParserUpgrade as upgrade:
                method, version = protocol.parser.get_method(), protocol.parser.get_http_version().encode()
                if method == b"CONNECT":
                    raise httptools.HttpParserError("this is no proxy") from None
                fields = b"".join(b"%s: %s\r\n" % field for field in protocol.headers if field[0] != b"upgrade")
                data = b"%s %s HTTP/%s\r\n%s\r\n%s" % (method, protocol.url, version, fields, data[upgrade.args[0] :])
                protocol.parser = _Parser(protocol)


class _Http(HttpToolsProtocol):
    """uvicorn's fast protocol, which by itself would collect headers, and wait for a client to read, without end."""

    _header_bytes = 0
    _stall: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.parser = _Parser(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self.resume_writing()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._header_bytes += len(data)
        super().data_received(data)
        if self._header_bytes > MAX_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"the headers are larger than the limit of {MAX_HEADER_BYTES:,} bytes")

    def on_headers_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            self._header_bytes = 0
            super().on_message_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._stall = self.loop.call_later(STALL_SECONDS, self.transport.abort)  # closing would wait to flush

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._stall:
            self._stall.cancel()


def listen(app: ASGIApp, host: str, port: int, on_ready: Callable[[str], None]) -> None:
    """`on_ready` gets the URL. SIGTERM and SIGINT stop new connections, and let the requests in flight finish."""
    server = uvicorn.Server(
        uvicorn.Config(
            app,
            http=_Http,
            ws="none",
            log_level="warning",
            access_log=False,
            timeout_graceful_shutdown=SHUTDOWN_SECONDS,
        )
    )
    ipv6 = ":" in host
    with socket.create_server((host, port), family=socket.AF_INET6 if ipv6 else socket.AF_INET) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        # uvicorn raises the signal again when it is done, which would turn a clean stop into a failure.
        signal.signal(signal.SIGTERM, server.handle_exit)
        gc.freeze()  # or each full collection would walk the models' graphs, in the middle of some request
        on_ready(f"http://{f'[{host}]' if ipv6 else host}:{listener.getsockname()[1]}")
        server.run([listener])
