"""Callers' connections. uvicorn waits for a caller without limit, and accepts callers until no file is left to open.

A connection is either being answered, and then it is left alone, or it waits for its caller: for a request, for the
rest of one, or for a reply to be read. Each such wait is bounded. The wait for a body is bounded in `body.py`.
"""

import asyncio
import errno
import logging
import math
import os
import time
from http import HTTPStatus
from typing import Any

from pydantic_core import to_json
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from turnout.server.listening.capacity import max_connections
from turnout.server.options import ServerOptions

log = logging.getLogger(__name__)

MAX_HEADER_BYTES = 64 << 10
SHARE_CLOSED_FOR_ROOM = 1 / 16  # Several go at once, so that a flood does not cost a sort for each newcomer.
WARNING_INTERVAL_S = 10


class Connection(HttpToolsProtocol):
    """It only notes times, since a timer for each request would cost more. `Connections` acts on them."""

    def __init__(self, group: "Connections", **uvicorn_arguments: Any) -> None:
        super().__init__(**uvicorn_arguments)
        self._group, self._options = group, group.options
        self.quiet_since = time.monotonic()
        self.close_at = self.quiet_since + self._options.read_timeout_s  # If it is waiting for its caller by then.
        self._reading_headers = False
        self._header_bytes = 0

    @property
    def owes_reply(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    @property
    def being_answered(self) -> bool:
        has_whole_request = self.owes_reply and (not self.cycle.more_body or bool(self.pipeline))
        return has_whole_request and not self.flow.write_paused

    def drop(self, status: HTTPStatus, message: str) -> None:
        """Close it now, even if a reply is still unread. A caller who has begun a request is told why."""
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

    def data_received(self, data: bytes) -> None:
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


class Connections:
    """All that are open on one server. Its methods run on that server's event loop."""

    def __init__(self, options: ServerOptions) -> None:
        self.options = options
        self.limit = max_connections(options)
        self.open: set[Connection] = set()
        self._warned_at = -math.inf

    def admit(self, newcomer: Connection) -> None:
        """A newcomer is never turned away, since it may be the one that asks for /health."""
        if len(self.open) >= self.limit:
            self._make_room(f"{len(self.open):,} connections are open, the most that the limit on open files allows")
        self.open.add(newcomer)

    def close_overdue(self) -> None:
        now = time.monotonic()
        overdue = [each for each in self.open if each.close_at < now and not each.being_answered]
        for connection in overdue:
            connection.drop(HTTPStatus.REQUEST_TIMEOUT, "The request took too long to arrive.")

    def check_open_files(self) -> None:
        """The event loop turns callers away without a word when it cannot open a file for them."""
        try:
            os.close(os.open(os.devnull, os.O_RDONLY))
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                self._make_room(f"No file is left to open, with {len(self.open):,} connections")

    def waiting_for_caller(self) -> list[Connection]:
        return [each for each in self.open if not each.being_answered]

    def _make_room(self, cause: str) -> None:
        quietest_first = sorted(self.waiting_for_caller(), key=lambda each: each.quiet_since)
        for connection in quietest_first[: math.ceil(len(self.open) * SHARE_CLOSED_FOR_ROOM)]:
            connection.drop(HTTPStatus.SERVICE_UNAVAILABLE, "The server has too many connections. Retry.")
        if time.monotonic() - self._warned_at > WARNING_INTERVAL_S:
            self._warned_at = time.monotonic()
            log.warning("%s. Closing those that have been quiet longest. To keep more, raise `ulimit -n`.", cause)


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
