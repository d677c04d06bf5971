"""Every use of uvicorn's undocumented API: subclasses of its server and of its httptools protocol.

uvicorn has no setting that limits a wait for a caller, so these report to `Connections`, which does.
tests/server/test_connections.py fails if a method or field that they rely on changes.
"""

import asyncio
import logging
import math
import signal
import socket
import time
from collections.abc import Callable
from functools import partial
from http import HTTPStatus
from typing import Any

import uvicorn
from fastapi import FastAPI
from pydantic_core import to_json
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from turnout.server.listening.connections import Connections
from turnout.server.options import ServerOptions

log = logging.getLogger(__name__)

MAX_HEADER_BYTES = 64 << 10
TICKS_BETWEEN_CHECKS = 10  # uvicorn calls `on_tick` ten times a second.


class HttpServer(uvicorn.Server):
    """uvicorn, with a limit on every wait: for a caller, and for the requests that are in flight when it stops."""

    def __init__(self, app: FastAPI, options: ServerOptions) -> None:
        self.options, self.connections = options, Connections(options)
        self.on_stopping: Callable[[], None] = lambda: None
        protocol: Any = partial(TimedConnection, self.connections)
        idle_s = math.ceil(options.idle_timeout_s)
        super().__init__(
            uvicorn.Config(
                app, http=protocol, ws="none", log_level="warning", access_log=False, timeout_keep_alive=idle_s
            )
        )

    def drain_on_sigterm(self) -> None:
        """uvicorn drains on this signal and then raises it again, which must not cut the rest of the exit short."""
        signal.signal(signal.SIGTERM, self.handle_exit)

    async def on_tick(self, counter: int) -> bool:
        if counter % TICKS_BETWEEN_CHECKS == 0:
            self.connections.close_overdue()
            self.connections.check_open_files()
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """uvicorn closes the port and the idle connections, and then waits for all the others."""
        log.info("Stopping. Requests in flight have %g s to finish.", self.options.drain_timeout_s)
        self.on_stopping()
        limiting = asyncio.create_task(self.connections.limit_drain())
        try:
            await super().shutdown(sockets)
        finally:
            limiting.cancel()


class TimedConnection(HttpToolsProtocol):
    """A `Connection`. It only notes times, which `Connections` acts on: a timer for each request would cost more."""

    def __init__(self, group: Connections, **uvicorn_arguments: Any) -> None:
        super().__init__(**uvicorn_arguments)
        self._group, self._options = group, group.options
        self.quiet_since = time.monotonic()
        self.close_at = self.quiet_since + self._options.read_timeout_s
        self._reading_headers = False
        self._header_bytes = 0

    @property
    def owes_reply(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    @property
    def being_answered(self) -> bool:
        if not self.owes_reply or self.flow.write_paused:  # Writing pauses when the caller does not read.
            return False
        # `cycle` is the newest request. Where others are queued in `pipeline`, an earlier one has arrived whole.
        return not self.cycle.more_body or bool(self.pipeline)

    def drop(self, status: HTTPStatus, message: str) -> None:
        if (self._reading_headers or self.owes_reply) and not self.transport.is_closing():
            self.transport.write(_last_reply(status, message))
        self._group.open.discard(self)
        self.transport.abort()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._group.admit(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._group.open.discard(self)
        super().connection_lost(exc)

    def data_received(self, data: Any) -> None:  # Bytes, or from uvicorn 0.59 on also a memoryview.
        self.quiet_since = time.monotonic()
        self._header_bytes += len(data)  # Back to 0 if the parser finds a body in it, or the end of the headers.
        super().data_received(data)
        if self._header_bytes > MAX_HEADER_BYTES:
            self.drop(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE, f"The headers are over {MAX_HEADER_BYTES:,} bytes.")

    def on_message_begin(self) -> None:
        self._reading_headers = True
        self.close_at = self.quiet_since + self._options.read_timeout_s
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._reading_headers, self._header_bytes = False, 0
        self.close_at = math.inf  # The route takes over.
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_response_complete(self) -> None:
        self._start_idling()
        super().on_response_complete()

    def pause_writing(self) -> None:
        self._start_idling()
        super().pause_writing()

    def _start_idling(self) -> None:
        self.quiet_since = time.monotonic()
        self.close_at = self.quiet_since + self._options.idle_timeout_s


def _last_reply(status: HTTPStatus, message: str) -> bytes:
    """The route, and so the dialect, may be unknown. Every client finds a message in this shape."""
    content = to_json({"error": {"code": status.value, "message": message, "type": status.name.lower()}})
    lines = [
        f"HTTP/1.1 {status.value} {status.phrase}",
        "content-type: application/json",
        f"content-length: {len(content)}",
        "connection: close",
    ]
    return "\r\n".join([*lines, "", ""]).encode() + content
