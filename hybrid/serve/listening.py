"""Runs an app under uvicorn until a signal ends it."""

from __future__ import annotations

import gc
import signal
import socket
from collections.abc import Callable

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from hybrid.serve.limits import MAX_HEADER_BYTES, SHUTDOWN_SECONDS


class _Http(HttpToolsProtocol):
    """uvicorn's fast parser, which by itself would collect headers without end."""

    _header_bytes = 0

    def data_received(self, data: bytes) -> None:
        self._header_bytes += len(data)
        super().data_received(data)
        if self._header_bytes > MAX_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"the headers are larger than the limit of {MAX_HEADER_BYTES:,} bytes")

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._header_bytes = 0
        super().on_message_complete()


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
