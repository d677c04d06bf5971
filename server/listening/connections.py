"""Callers' connections. uvicorn waits for a caller without limit, and accepts callers until no file is left to open.

A connection is either being answered, and then it is left alone, or it waits for its caller: for a request, for the
rest of one, or for a reply to be read. Each such wait is bounded. The wait for a body is bounded in `intake/body.py`.
"""

import asyncio
import errno
import logging
import math
import os
import time
from http import HTTPStatus
from typing import Protocol

from turnout.server.listening.capacity import max_connections
from turnout.server.options import ServerOptions

log = logging.getLogger(__name__)

SHARE_CLOSED_FOR_ROOM = 1 / 16  # Several go at once, so that a flood does not cost a sort for each newcomer.
WARNING_INTERVAL_S = 10
DRAIN_CHECK_INTERVAL_S = 0.1
STALLED_IN_DRAIN_S = 3  # A server that is stopping waits no longer for a caller who has gone quiet.
STOPPING = "The server is stopping. Retry."


class Connection(Protocol):
    """One caller's connection. Its times are from `time.monotonic`."""

    quiet_since: float
    close_at: float  # If it is still waiting for its caller by then.

    @property
    def being_answered(self) -> bool: ...

    def drop(self, status: HTTPStatus, message: str) -> None:
        """Close it now, even if a reply is still unread. A caller who has begun a request is told why."""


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

    async def limit_drain(self) -> None:
        """While the server stops: drop callers who have gone quiet, and all that are left when the time is up."""
        deadline = time.monotonic() + self.options.drain_timeout_s
        while (now := time.monotonic()) < deadline:
            for connection in self.waiting_for_caller():
                if now - connection.quiet_since > STALLED_IN_DRAIN_S:
                    connection.drop(HTTPStatus.SERVICE_UNAVAILABLE, STOPPING)
            await asyncio.sleep(DRAIN_CHECK_INTERVAL_S)
        if unfinished := list(self.open):
            log.warning(
                "Requests still unfinished after --drain-timeout of %g s, and refused with 503: %d.",
                self.options.drain_timeout_s,
                len(unfinished),
            )
        for connection in unfinished:  # A request whose connection is gone is abandoned.
            connection.drop(HTTPStatus.SERVICE_UNAVAILABLE, STOPPING)

    def waiting_for_caller(self) -> list[Connection]:
        return [each for each in self.open if not each.being_answered]

    def _make_room(self, cause: str) -> None:
        quietest_first = sorted(self.waiting_for_caller(), key=lambda each: each.quiet_since)
        for connection in quietest_first[: math.ceil(len(self.open) * SHARE_CLOSED_FOR_ROOM)]:
            connection.drop(HTTPStatus.SERVICE_UNAVAILABLE, "The server has too many connections. Retry.")
        if time.monotonic() - self._warned_at > WARNING_INTERVAL_S:
            self._warned_at = time.monotonic()
            log.warning("%s. Closing those that have been quiet longest. To keep more, raise `ulimit -n`.", cause)
